"""The host's time for small moves, on the stand-in for CUDA, whose own calls are nearly free.

`make bench` runs this in the environment of `make test-cuda`. No kernel is replaced, so both sides
use torch's own ``copy_``. It prints each row as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import cuda_standin
import torch

from benchmarks import harness, workloads
from benchmarks.harness import Race
from benchmarks.helper import to_each
from benchmarks.workloads import digest
from mldevices import as_device, cpu_device

GPU = torch.device("cuda:0")
_STEPS = 200


def _waits(log: list[Any]) -> int:
    return sum(entry.action == "wait" for entry in log)


def _up_as_half(x: torch.Tensor) -> torch.Tensor:
    return x.to(GPU, torch.float16) if x.is_floating_point() else x.to(GPU)


def _epoch(batches: Any) -> Any:
    for batch in batches:
        last = batch
    return last


def _pairs() -> list[Any]:
    cuda_standin.catch_up(0)  # The copies so far, which are the GPU's time.
    return [[torch.ones(64, 784).pin_memory(), torch.arange(64).pin_memory()]] * _STEPS


def races() -> Iterator[Race]:
    dev, host = as_device("cuda:0"), workloads.each(torch.tensor, workloads.batch())
    there = host | dev
    name = "CUDA stand-in, host time alone"
    up = partial(to_each, lambda x: x.to(GPU))
    yield Race(f"{name}: BATCH, up", "a helper's `.to`", 0.95, dev, up, lambda: host, digest)
    half, cast = dev.with_options(dtype="float16"), partial(to_each, _up_as_half)
    work, peer = f"{name}: BATCH, up with a `dtype`", "a helper's `.to`, casting floats"
    yield Race(work, peer, 0.8, half, cast, lambda: host, digest)
    down, home = partial(to_each, torch.Tensor.cpu), cpu_device()
    yield Race(
        f"{name}: BATCH, down", "a helper's `.cpu()`", 0.9, home, down, lambda: there, digest
    )

    eager, send = (
        dev.with_options(non_blocking=True),
        partial(to_each, lambda x: x.to(GPU, non_blocking=True)),
    )
    cuda_standin.take_log()
    _epoch(iter(_pairs()) | eager)
    if _waits(cuda_standin.take_log()):
        raise AssertionError("a loader waited with non_blocking=True")
    yield Race(
        f"{name}: {_STEPS} batches of two tensors, `non_blocking=True`",
        "a helper's `.to`, likewise",
        0.6,
        lambda batches: _epoch(iter(batches) | eager),
        lambda batches: _epoch(map(send, batches)),
        _pairs,
        digest,
        once=True,
    )


if __name__ == "__main__":
    for race in races():
        print(json.dumps(harness.run(race)), flush=True)
