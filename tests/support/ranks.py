"""Two real ranks on loopback."""

import socket
import sys

from support import succeed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*script, before=(), timeout=600):
    """Return what both ranks printed. `before` is a command that starts torchrun."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return succeed(*before, *launcher, *address, *script, env=LOOPBACK, timeout=timeout)
