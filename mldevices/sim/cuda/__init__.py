"""Simulated CUDA for unchanged code, which is what ``mldevices sim -- COMMAND`` runs on.

`launch` starts the command with `site` on its path. When a process there imports torch, `start`
loads `runtime.cpp`, puts `bindings` in `torch._C`, and registers `kernels` on CUDA's own keys.
This module has what passes between the launcher and those processes: settings, and reports.
"""

import json
import os
import tempfile
from contextlib import suppress
from ctypes import PyDLL
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple

from mldevices.errors import format_bytes
from mldevices.sim import recorder

MOST_GPUS = 16  # As in runtime.cpp.
# A driver sees no GPU under this mask. site/sitecustomize.py hides it from Python's code.
NO_REAL_GPU = "GPU-00000000-mldevices"
_LOADED = "loaded"


class Settings(NamedTuple):
    gpus: int
    # The bytes of each GPU.
    memory: int
    report: bool
    # The folder for compiled code, and the one in which each process leaves its figures.
    cache: str
    results: str

    def variables(self) -> dict[str, str]:
        return {recorder.CUDA_VARIABLE: json.dumps(self)}

    def visible_gpus(self) -> list[int]:
        """Return the GPUs that `CUDA_VISIBLE_DEVICES` lists before any that doesn't exist."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", NO_REAL_GPU)
        if listed == NO_REAL_GPU:
            return list(range(self.gpus))
        found: list[int] = []
        for index in listed.replace(" ", "").split(","):
            if not index.isdecimal() or int(index) >= self.gpus or int(index) in found:
                break
            found.append(int(index))
        return found


def settings() -> Settings:
    return Settings(*json.loads(os.environ[recorder.CUDA_VARIABLE]))


def note_loaded() -> None:
    with suppress(FileNotFoundError):  # It has outlived the command.
        if folder := settings().results:
            Path(folder, _LOADED).touch()


def was_loaded(folder: str) -> bool:
    return Path(folder, _LOADED).exists()


def reports_in(folder: str) -> list[Path]:
    return [path for path in Path(folder).iterdir() if path.name != _LOADED]


def start_report(runtime: PyDLL) -> None:
    """Note that this process has put something on a GPU, and write its figures when it ends."""
    given = settings()
    if not os.path.isdir(given.results):  # It has outlived the command.
        return
    descriptor, _ = tempfile.mkstemp(dir=given.results)

    def write() -> None:
        costs = recorder.process.costs or recorder.Costs()
        peaks = [runtime.highest_use(gpu) for gpu in range(len(given.visible_gpus()))]
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump({"peaks": peaks, "costs": list(costs.sums.items())}, file)

    if given.report:
        recorder.process.costs = recorder.Costs()
    Finalize(None, write, exitpriority=0)  # Unlike `atexit`, this runs in multiprocessing's too.


def read_reports(folder: str) -> str:
    costs, peaks, killed = recorder.Costs(), dict[int, int](), 0
    for path in reports_in(folder):
        try:
            figures = json.loads(path.read_text(encoding="utf-8"))
        except ValueError:
            killed += 1
            continue
        for gpu, peak in enumerate(figures["peaks"]):
            peaks[gpu] = max(peak, peaks.get(gpu, 0))
        for (file, line, what), (times, size) in figures["costs"]:
            costs.add(recorder.Event(file, line, what, size), times)
    lines = [str(costs)]
    lines += [f"Peak memory on cuda:{gpu}: {format_bytes(peak)}" for gpu, peak in peaks.items()]
    if killed:
        lines.append(f"The figures of {killed} processes are missing, as they didn't end normally.")
    return "\n".join(lines)
