"""The extra memory that a big model's cast takes. Each side runs in a new process."""

from __future__ import annotations

import gc
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

import psutil
import torch
from torch import nn

from benchmarks.harness import Row, memory_row
from mldevices import cpu_device

_LAYERS = 40
_CASTS = {
    "ours": cpu_device(dtype="bfloat16"),
    "Module.to": lambda model: model.to(torch.bfloat16),
}


def peak_of(run: Callable[[], object]) -> float:
    """Return the MiB that `run` adds at its peak, with mapped pages aside."""
    process, samples, done = psutil.Process(), [], threading.Event()

    def sample() -> None:
        info = process.memory_info()
        samples.append(info.rss - info.shared)

    def watch() -> None:
        while not done.wait(0.005):
            sample()

    gc.collect(), sample()
    (watcher := threading.Thread(target=watch)).start()
    result = run()
    done.set(), watcher.join(), sample()
    del result
    return (max(samples) - samples[0]) / 2**20


def _model(layers: int) -> nn.Module:
    """Return a model whose layers have 16 MiB each."""
    return nn.ParameterList(torch.full((2048, 2048), 0.5) for _ in range(layers))


def _measure(side: str) -> float:
    cast = _CASTS[side]
    cast(_model(1))  # A first cast imports modules, whose memory is not the cast's.
    model = _model(_LAYERS)
    return peak_of(lambda: cast(model))


def rows() -> Iterator[Row]:
    command = [sys.executable, "-m", "benchmarks.memory"]
    ours, theirs = (float(subprocess.check_output([*command, side])) for side in _CASTS)
    work = f"A model of {_LAYERS * 16} MiB, cast to bfloat16"
    yield memory_row(work, "Module.to", ours, theirs, ceiling=64)


if __name__ == "__main__":
    print(_measure(sys.argv[1]))
