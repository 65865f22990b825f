"""What each process did on the GPUs, and the sum that the launcher prints."""

import json
import os
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from mldevices.errors import format_bytes
from mldevices.sim import recorder
from mldevices.sim.cuda import settings


def begin(runtime: Any) -> None:
    """Note that this process has put something on a GPU, and write its figures when it ends."""
    given = settings.current()
    if not os.path.isdir(given.results):  # It has outlived the command.
        return
    descriptor, _ = tempfile.mkstemp(dir=given.results)

    def write() -> None:
        costs = recorder.process.costs or recorder.Costs()
        peaks = [runtime.highest_use(gpu) for gpu in range(given.visible_gpus())]
        with open(descriptor, "w", encoding="utf-8") as file:
            json.dump({"peaks": peaks, "costs": list(costs.sums.items())}, file)

    if given.report:
        recorder.process.costs = recorder.Costs()
    Finalize(None, write, exitpriority=0)  # Unlike `atexit`, this runs in multiprocessing's too.


def summary(folder: str) -> str:
    costs, peaks, killed = recorder.Costs(), dict[int, int](), 0
    for path in Path(folder).iterdir():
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
