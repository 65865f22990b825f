"""``mldevices sim -- COMMAND``: checking that the GPU can be simulated, and running the command."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from mldevices.errors import DeviceError, printable
from mldevices.sim import start
from mldevices.sim.settings import (
    NO_REAL_GPU,
    VARIABLE,
    Settings,
    read_reports,
    reports_in,
    was_loaded,
)

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# As in site/sitecustomize.py.
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NOT_LOADED = (
    "mldevices: no process of this command loaded the simulator, so it has tested nothing on a "
    "GPU. Either none imported torch, or PYTHONPATH was replaced or ignored, as by "
    "`env PYTHONPATH=src`, `python -I` or tox. Set PYTHONPATH before `mldevices sim`, and pass "
    "it and _MLDEVICES_SIM on."
)
_SELF_TEST = """
import torch
gpu = torch.accelerator.current_accelerator()
layer = torch.nn.Linear(2, 1).to(gpu)
with torch.autocast(gpu.type):
    layer(torch.rand(3, 2, device=gpu)).sum().backward()
grad = layer.bias.grad
assert grad.device.type == gpu.type and grad.item() == 3 and torch.accelerator.memory_allocated()
"""


def run(command: list[str], like: str, gpus: int, memory: int, wants_report: bool) -> int:
    """Return the command's exit code, or minus the number of the signal that ended it."""
    if sys.platform != "linux":
        raise DeviceError("`mldevices sim` works only on Linux. The `sim` device works here too.")
    cache = platformdirs.user_cache_dir("mldevices", appauthor=False)
    with tempfile.TemporaryDirectory(prefix="mldevices-", ignore_cleanup_errors=True) as results:
        settings = Settings(like, gpus, memory, wants_report, cache, results)
        _prepare(Settings(like, 1, 1 << 30, False, cache, ""))
        code = _wait_for(command, _environment(settings))
        if code == 0 and not was_loaded(results):
            _say(_NOT_LOADED)
            return 3
        if not reports_in(results):
            _say("mldevices: nothing was put on a simulated GPU in this run.")
        elif wants_report:
            _say(read_reports(settings))
    return code


def _say(text: str) -> None:
    with suppress(OSError):  # A closed stderr must not change the command's exit code.
        os.write(2, f"{text}\n".encode(errors="replace"))


def _environment(settings: Settings) -> dict[str, str]:
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(paths), VARIABLE: json.dumps(settings)}
    return {**os.environ, **dict.fromkeys(_MASKS, NO_REAL_GPU), **own}


def _prepare(settings: Settings) -> None:
    """Compile for this environment's torch and try it, unless that has been done."""
    spec, title = importlib.util.find_spec("torch"), settings.profile.title
    if spec is None or spec.origin is None:
        raise DeviceError(f"Simulated {title} is torch's, and torch is not installed here.")
    library = start.library_for(os.path.dirname(spec.origin), settings.cache)
    passed = library.with_suffix(f".{settings.profile.backend}-passed")
    if passed.exists():
        return
    environment = _environment(settings)
    command = [sys.executable, "-P", "-c", _SELF_TEST]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        reason = (done.stderr.splitlines() or [f"it ended with the code {done.returncode}"])[-1]
        raise DeviceError(
            f"Simulated {title} fails its self-test with this torch: {printable(reason[:400])}. "
            "The manual's page on support lists the versions that work."
        )
    passed.touch()


class _Witness:
    """A process in our group. A signal that it gets too has reached the command as well.

    It inherits the signals that are blocked, so that each stays pending until it is asked about.
    """

    _CODE = (
        "import os, signal\n"
        "while number := os.read(0, 1):\n"
        "    os.write(1, b'y' if signal.sigtimedwait(list(number), 0.05) else b'n')"
    )

    def __init__(self) -> None:
        command, pipe = [sys.executable, "-I", "-S", "-c", self._CODE], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)

    def has_got(self, number: int) -> bool:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.write(bytes([number]))
            return self._process.stdout.read(1) == b"y"
        return False

    def close(self) -> None:
        self._process.communicate()


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    watched = {signal.SIGCHLD, *(getattr(signal, name) for name in _PASSED_ON)}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    witness = _Witness()
    try:
        try:
            # Python ignores these two, and the command must not inherit that.
            usual = (signal.SIGPIPE, signal.SIGXFSZ)
            child = os.posix_spawnp(
                command[0], command, environment, setsigmask=before, setsigdef=usual
            )
        except OSError as error:
            raise DeviceError(
                f"{printable(command[0])} cannot be run: {error.strerror}."
            ) from error
        while True:
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            got = signal.sigtimedwait(watched, 1)
            if got and got.si_signo != signal.SIGCHLD:
                went_to_the_group = witness.has_got(got.si_signo)
                if not (went_to_the_group and os.getpgid(child) == os.getpgrp()):
                    os.kill(child, got.si_signo)
    finally:
        witness.close()
        while signal.sigtimedwait(watched, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
