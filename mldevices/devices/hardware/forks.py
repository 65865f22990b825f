"""A forked process has none of its parent's threads, and hangs if it waits for one.

The user may start a library, and fork, before mldevices is imported. So Linux is asked.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from mldevices.errors import DeviceError

_FORKED_WITHOUT_EXEC = 0x40


def is_forked() -> bool:
    return _is_forked(os.getpid())


@cache
def _is_forked(pid: int) -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def has_thread(prefix: bytes) -> bool:
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            if (task / "comm").read_bytes().startswith(prefix):
                return True
    return False


def refusal(library: str) -> DeviceError:
    return DeviceError(
        f"{library} was started before this process forked, and can't work in the child. Start "
        "workers with multiprocessing.get_context('spawn'), or let them return host data and "
        "move it in the parent."
    )
