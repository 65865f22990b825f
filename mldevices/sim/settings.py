"""What passes between ``mldevices sim`` and the command's processes: settings, and reports."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from ctypes import PyDLL
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple, NoReturn

from mldevices.devices.places import MASKS
from mldevices.errors import format_bytes
from mldevices.sim import recorder
from mldevices.sim.profiles import PROFILES, Profile

VARIABLE = "_MLDEVICES_SIM"
# A driver sees no GPU under this mask. site/sitecustomize.py hides it from Python's code.
NO_REAL_GPU = "GPU-00000000-mldevices"
_LOADED = "loaded"


class Settings(NamedTuple):
    like: str
    gpus: int
    # The bytes of each GPU.
    memory: int
    report: bool
    # The folder for compiled code, and the one in which each process leaves its figures.
    cache: str
    results: str

    @property
    def profile(self) -> Profile:
        return PROFILES[self.like]

    def visible_gpus(self) -> list[int]:
        """Return the GPUs that this process's masks, such as `CUDA_VISIBLE_DEVICES`, leave."""
        gpus = list(range(self.gpus))
        for names in reversed(MASKS.get(self.profile.backend, [])):
            masks = [os.environ.get(name, NO_REAL_GPU) for name in names]
            listed = next((mask for mask in masks if mask != NO_REAL_GPU), None)
            if listed is not None:
                gpus = [gpus[index] for index in _indices(listed, len(gpus))]
        return gpus


def _indices(mask: str, count: int) -> list[int]:
    """A driver stops at the first entry that names no further GPU."""
    found: list[int] = []
    for index in mask.replace(" ", "").split(","):
        if not index.isdecimal() or int(index) >= count or int(index) in found:
            break
        found.append(int(index))
    return found


def is_under_the_command() -> bool:
    return VARIABLE in os.environ


def settings() -> Settings:
    return Settings(*json.loads(os.environ[VARIABLE]))


def lacking(what: str) -> Callable[..., NoReturn]:
    """Return what stands in for a function of the real GPU's that is not simulated."""
    problem = f"Simulated {settings().profile.title} has no {what}."

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(problem)

    return refuse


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


def read_reports(given: Settings) -> str:
    costs, peaks, killed = recorder.Costs(), dict[int, int](), 0
    for path in reports_in(given.results):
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
    for gpu, peak in peaks.items():
        lines.append(f"Peak memory on {given.profile.type}:{gpu}: {format_bytes(peak)}")
    if killed:
        lines.append(f"The figures of {killed} processes are missing, as they didn't end normally.")
    return "\n".join(lines)
