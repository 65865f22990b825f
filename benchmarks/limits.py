"""Figures that are held against a ceiling: import time, scaling, memory and prefetching."""

from __future__ import annotations

import compileall
import os
import statistics
import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch

import mldevices
from benchmarks import big, simulated, sparse, workloads
from benchmarks.harness import Figure, figure
from mldevices import DeviceIterator, as_device, cpu_device, gpu_device, like, use_device


def _timed(script: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", script]))


def _imports() -> Iterator[Figure]:
    compileall.compile_dir(os.path.dirname(mldevices.__file__), quiet=1)  # As pip does.
    statements = ("import mldevices", "import optree", "from mldevices import gpu_device")
    script = "import time; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    rounds = [[_timed(script.format(s)) for s in statements] for _ in range(11)]
    ours, _, first_name = (1e3 * statistics.median(times) for times in zip(*rounds))
    yield figure("`import mldevices`", ours, "ms", 15)
    share = statistics.median(a / b for a, b, _ in rounds)
    yield figure("`import mldevices`, against `import optree`", share, "x", 0.5)
    yield figure("`from mldevices import gpu_device`", first_name, "ms", None)
    firsts = (
        "from mldevices import cpu_device; tree | cpu_device(dtype='float16')",
        "import optree; optree.tree_map(lambda x: x.astype('float16'), tree)",
    )
    script = f"import numpy; tree = dict(x=numpy.ones(2)); {script}"
    pairs = [[_timed(script.format(first)) for first in firsts] for _ in range(15)]
    what = "Import and first move, with NumPy loaded"
    yield figure(what, 1e3 * statistics.median(a for a, _ in pairs), "ms", None)
    yield figure(f"{what}, against optree's", statistics.median(a / b for a, b in pairs), "x", None)
    with use_device("cpu"):
        seconds = statistics.median(timeit.repeat(gpu_device, number=10_000, repeat=9))
    yield figure("A repeated `gpu_device()`", seconds * 100, "µs", 20)
    signal, window = torch.ones(256), np.hanning(256)
    seconds = statistics.median(timeit.repeat(lambda: window | like(signal), number=1000, repeat=9))
    yield figure("A window, to `like(signal)`", seconds * 1000, "µs", 35)


def _peak(work: Callable[[], Any]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _tree(depth: int) -> Any:
    return {k: _tree(depth - 1) for k in "abcdefghij"} if depth else np.ones(4, "float32")


def _scaling() -> Iterator[Figure]:
    half = cpu_device(dtype="float16")
    trees = [_tree(depth) for depth in range(3, 7)]
    walks = {"fast": half, "general": half.with_options(dtype=lambda path, leaf: "float16")}
    for name, dev in walks.items():
        # The sizes take turns, and each sample covers at least 100,000 leaves.
        rounds = [
            [
                timeit.timeit(lambda t=tree, d=dev: t | d, "gc.enable()", number=calls) / calls
                for tree, calls in zip(trees, (100, 10, 1, 1))
            ]
            for _ in range(9 if name == "fast" else 5)
        ]
        memory = [_peak(lambda t=tree, d=dev: t | d) for tree in trees]
        for label, samples in (("time", rounds), ("memory", [memory])):
            paired = [[b / a for a, b in pairwise(costs)] for costs in samples]
            steps = [statistics.median(ratios) for ratios in zip(*paired)]
            what = f"Ten times the leaves, {name} path: {label}, worst step"
            yield figure(what, max(steps), "x", 12) | {"steps": steps}


def _memory() -> Iterator[Figure]:
    dev, array = as_device("opencl", dtype="float32"), workloads.big("float64")
    np.ones(1 << 20) | dev
    extra = _peak(lambda: array | dev) / 2**20
    yield figure("BIG float64 to OpenCL as float32: extra host memory", extra, "MiB", 4)


def _prefetching() -> Iterator[Figure]:
    dev = as_device("opencl")
    batches = {"BATCH": workloads.batch(), "one array": workloads.floats(32, 16)}

    def load(batch: Any) -> Iterator[Any]:
        for _ in range(200):
            time.sleep(0.01)
            yield batch

    def compute(batches: Any) -> float:
        start = time.perf_counter()
        for _ in batches:
            time.sleep(0.01)
        return time.perf_counter() - start

    runs = (("BATCH", 2, 1.05, 5), ("one array", 2, 1.05, 5), ("BATCH", 0, None, 1))
    for name, prefetch, ceiling, rounds in runs:
        ratios = [
            compute(DeviceIterator(dev, load(batches[name]), prefetch)) / compute(range(200))
            for _ in range(rounds)
        ]
        what = f"200 batches ({name}) to OpenCL with prefetch={prefetch}, against computing alone"
        yield figure(what, statistics.median(ratios), "x", ceiling)


def _filling() -> Iterator[Figure]:
    from benchmarks import filling  # It imports transformers, which takes seconds.

    return filling.figures()


GROUPS = {
    "import": _imports,
    "scaling": _scaling,
    "memory": _memory,
    "prefetch": _prefetching,
    "sparse": sparse.figures,
    "big": big.figures,
    "into": _filling,
    "sim-cuda": simulated.start_figures,
}
