"""The races that need no GPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pyopencl as cl
import torch
from accelerate.utils import send_to_device
from lightning_fabric.utilities import move_data_to_device
from pyopencl.array import Array, to_device
from tensordict import TensorDict

from benchmarks import models, simulated, sparse, workloads
from benchmarks.harness import Race
from benchmarks.peers import CPU, devices, named, to_cpu, to_half, tree_map
from benchmarks.workloads import digest, each
from mldevices import as_device, cpu_device, get_device, xla_device


def _tensor_races(name: str, data: Any, targets: tuple[float | None, ...]) -> Iterator[Race]:
    dev, half = cpu_device(), cpu_device(dtype="float16")
    race = functools.partial(Race, data=lambda: data, digest=digest)
    stay, cast = f"{name}, already there", f"{name}, cast"
    ours, ours_half = (lambda x: x | dev), (lambda x: x | half)
    yield race(stay, "optree", targets[0], ours, lambda x: tree_map(to_cpu, x))
    yield race(stay, "Lightning", None, ours, lambda x: move_data_to_device(x, CPU))
    if name != "RECORDS":  # accelerate doesn't enter dataclasses, and TensorDict can't hold them.
        yield race(stay, "accelerate", None, ours, lambda x: send_to_device(x, CPU))
    yield race(cast, "optree", targets[1], ours_half, lambda x: tree_map(to_half, x))
    if name == "STATE":  # It would cast BATCH's integers too.
        ready = TensorDict(data)
        yield race(stay, "TensorDict", None, ours, lambda _: ready.to(CPU))
        yield race(cast, "TensorDict", None, ours_half, lambda _: ready.to(torch.float16))
    yield race(
        f"{name}, get_device",
        "optree",
        targets[2],
        get_device,
        devices,
        digest=named,
    )


def _torch() -> Iterator[Race]:
    for name, make, targets in (
        ("BATCH", workloads.batch, (2, 0.9, 1)),
        ("STATE", workloads.state, (5, 0.9, 1)),
        ("RECORDS", workloads.records, (5, 0.9, 1)),
    ):
        yield from _tensor_races(name, each(torch.tensor, make()), targets)
    dev, wordy = cpu_device(), {"x": torch.ones(4), "words": list(map(str, range(100_000)))}
    yield Race(
        "A tensor and 100,000 strings, already there",
        "accelerate",
        None,
        lambda x: x | dev,
        lambda x: send_to_device(x, CPU),
        lambda: wordy,
        digest,
        rounds=15,
    )


def _opencl() -> Iterator[Race]:
    dev, home = as_device("opencl"), cpu_device()
    queue = dev.native("pyopencl")
    race = functools.partial(Race, digest=digest, once=True, rounds=21)
    ours, upload = (lambda x: x | dev), functools.partial(to_device, queue)
    state = workloads.state()
    there = state | dev
    yield race("STATE to OpenCL", "to_device", 12, ours, lambda x: each(upload, x), lambda: state)
    yield race(
        "STATE from OpenCL",
        ".get()",
        2.5,
        lambda x: x | home,
        lambda x: each(Array.get, x),
        lambda: there,
    )

    def raw_copy(x: Any) -> Any:
        data = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, x.nbytes)
        cl.enqueue_copy(queue, data, x)
        return Array(queue, x.shape, x.dtype, data=data)

    big, narrow = workloads.big(), dev.with_options(dtype="float32")

    def with_no_pool() -> Any:
        dev.empty_cache()
        return big

    yield race("BIG to OpenCL", "one raw copy", 0.95, ours, raw_copy, with_no_pool)
    yield race("BIG to OpenCL, repeated", "one raw copy", 5, ours, raw_copy, lambda: big)
    big = workloads.big("float64")
    yield race(
        "BIG float64 to OpenCL as float32",
        "astype, to_device",
        1.2,
        lambda x: x | narrow,
        lambda x: upload(x.astype(np.float32)),
        with_no_pool,
    )
    dev.empty_cache()


def _jax() -> Iterator[Race]:
    second, state, wait = jax.devices()[-1], workloads.state(), jax.block_until_ready
    dev, home = xla_device(second), cpu_device(library="numpy")
    race = functools.partial(Race, digest=digest, once=True, rounds=21)
    yield race(
        "STATE to a second JAX device",
        "jax.device_put",
        2,
        lambda x: wait(x | dev),
        lambda x: wait(jax.device_put(x, second)),
        lambda: state,
    )
    yield race(
        "STATE from JAX",
        "jax.device_get",
        3,
        lambda x: x | home,
        jax.device_get,
        lambda: wait(jax.device_put(state, second)),
    )


GROUPS = {
    "torch": _torch,
    "opencl": _opencl,
    "jax": _jax,
    "model": models.races,
    "sparse": sparse.races,
    "sim": simulated.races,
}
