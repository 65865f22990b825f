"""``make gpu-check``: the tests that use a GPU, then the GPU races, within five minutes.

It installs nothing and needs no network. It prints as it goes, and the same text goes to
``gpu-report/report.md``.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TextIO

from benchmarks.report import machine
from mldevices.sim.settings import is_under_the_command

ROOT = Path(__file__).parents[1]
SECONDS = 290
_ENV = {**os.environ, "PYTHONUNBUFFERED": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_TESTS = ["pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-rfE", "-m", "not model"]
_TESTS += ["--gpu-only", "tests/contract", "tests/training", "tests/loaders"]
_FIND_GPU = "import mldevices; dev = mldevices.gpu_device(force=True); print(dev.backend, dev.name)"


def _say(text: str, report: TextIO) -> None:
    for stream in (sys.stdout, report):
        print(text, end="", file=stream, flush=True)


def run_step(title: str, arguments: list[str], seconds: float, report: TextIO) -> bool:
    """Run Python for at most `seconds`, passing on each line. Return whether it succeeded."""
    _say(f"\n## {title}\n\n```\n", report)
    start = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=_ENV,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            for line in process.stdout or ():
                _say(line, report)
        finally:
            timer.cancel()
    took = time.monotonic() - start
    outcome = "Ran" if process.returncode == 0 else "OUT OF TIME" if took >= seconds else "FAILED"
    _say(f"```\n\n{outcome}, in {took:.0f} s.\n", report)
    return process.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report", help="the report's folder")
    parser.add_argument("--only", choices=["tests", "races"], help="run one half")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when to stop")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    command = [sys.executable, "-c", _FIND_GPU]
    found = subprocess.run(command, cwd=ROOT, env=_ENV, capture_output=True, text=True, check=False)
    if found.returncode:
        reason = found.stderr.rpartition("DeviceError: ")[2]
        print(f"gpu-check needs a GPU, and could not get one. {reason}", file=sys.stderr)
        return 2

    steps = {"Devices": ["mldevices"]}
    if args.only != "races":
        workers = ["-n", "auto", "--maxprocesses=4"] if importlib.util.find_spec("xdist") else []
        # These watch work that is queued on CUDA's streams, and a simulated GPU queues none.
        has_streams = found.stdout.startswith("cuda ") and not is_under_the_command()
        steps["Tests"] = [*_TESTS, *["tests/cuda"] * has_streams, *workers]
    if args.only != "tests":
        steps["Races"] = ["benchmarks.gpu_races"]
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "report.md"
    with path.open("w", encoding="utf-8") as report:
        packages = ["numpy", "torch", "jax", "cupy-cuda13x"]
        gpu = found.stdout.strip() + (", simulated" if is_under_the_command() else "")
        _say(f"# GPU check of {gpu}\n\n{machine(packages)}\n", report)
        passed = [
            run_step(title, ["-m", *command], deadline - time.monotonic(), report)
            for title, command in steps.items()
        ]
    print(f"\n{'Passed' if all(passed) else 'FAILED'}. The report is {path}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
