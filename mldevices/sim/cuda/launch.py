"""``mldevices sim -- COMMAND``: checking that CUDA can be simulated, and running the command."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from mldevices.errors import DeviceError, printable
from mldevices.sim.cuda import Settings, read_reports, start

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_SELF_TEST = """
import torch
layer = torch.nn.Linear(2, 1).cuda()
with torch.autocast("cuda"):
    layer(torch.rand(3, 2, device="cuda")).sum().backward()
assert layer.bias.grad.is_cuda and layer.bias.grad.item() == 3 and torch.cuda.memory_allocated()
"""


def run(command: list[str], gpus: int, memory: int, wants_report: bool) -> int:
    """Return the command's exit code, or minus the number of the signal that ended it."""
    if sys.platform != "linux":
        raise DeviceError("Simulated CUDA works only on Linux. The `sim` device works here too.")
    cache = platformdirs.user_cache_dir("mldevices", appauthor=False)
    with tempfile.TemporaryDirectory(prefix="mldevices-", ignore_cleanup_errors=True) as results:
        _prepare(cache)
        code = _wait_for(
            command, _environment(Settings(gpus, memory, wants_report, cache, results))
        )
        if not os.listdir(results):
            print("mldevices: nothing was put on a simulated GPU in this run.", file=sys.stderr)
        elif wants_report:
            print(read_reports(results), file=sys.stderr)
    return code


def _environment(settings: Settings) -> dict[str, str]:
    paths = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(paths), **settings.variables()}
    return {**os.environ, **dict.fromkeys(_MASKS, ""), **own}


def _prepare(cache: str) -> None:
    """Compile for this environment's torch and try it, unless that has been done."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise DeviceError("Simulated CUDA is torch's, and torch is not installed here.")
    passed = start.library_for(os.path.dirname(spec.origin), cache).with_suffix(".passed")
    if passed.exists():
        return
    environment = _environment(Settings(1, 1 << 30, False, cache, ""))
    command = [sys.executable, "-P", "-c", _SELF_TEST]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        reason = (done.stderr.splitlines() or [f"it ended with the code {done.returncode}"])[-1]
        raise DeviceError(
            f"Simulated CUDA fails its self-test with this torch: {printable(reason[:400])}. "
            "The manual's page on support lists the versions that work."
        )
    passed.touch()


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    watched = {signal.SIGCHLD, *(getattr(signal, name) for name in _PASSED_ON)}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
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
            # A terminal's signal has no sender, and has reached the command too.
            if got and got.si_signo != signal.SIGCHLD and got.si_pid:
                os.kill(child, got.si_signo)
    finally:
        while signal.sigtimedwait(watched, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
