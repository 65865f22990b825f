"""The races that need no GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optree
import pyopencl as cl
import torch
from accelerate.utils import send_to_device
from lightning_fabric.utilities import move_data_to_device
from pyopencl.array import Array, to_device
from tensordict import TensorDict

from benchmarks import simulated, sparse, workloads
from benchmarks.harness import Race
from benchmarks.workloads import digest, each
from mldevices import as_device, cpu_device, get_device, xla_device

CPU, Tensor = torch.device("cpu"), torch.Tensor
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
optree.register_pytree_node(
    workloads.Record,
    lambda r: ((r.position, r.velocity, r.features), None),
    lambda _, children: workloads.Record(*children),
    namespace="bench",
)
tree_map = functools.partial(optree.tree_map, namespace="bench")


def _to(x: Any) -> Any:
    return x.to(CPU) if isinstance(x, Tensor) else x


def _to_half(x: Any) -> Any:
    return x.to(CPU, torch.float16) if isinstance(x, Tensor) and x.is_floating_point() else x


def _devices(x: Any) -> Any:
    return {t.device for t in optree.tree_leaves(x, namespace="bench") if isinstance(t, Tensor)}


def _tensor_races(name: str, data: Any, targets: tuple[float | None, ...]) -> Iterator[Race]:
    dev, half = cpu_device(), cpu_device(dtype="float16")
    race = functools.partial(Race, data=lambda: data, digest=digest)
    stay, cast = f"torch, in place: {name}", f"torch, to float16: {name}"
    ours, ours_half = (lambda x: x | dev), (lambda x: x | half)
    yield race(stay, "optree", targets[0], ours, lambda x: tree_map(_to, x))
    yield race(stay, "Lightning", targets[1], ours, lambda x: move_data_to_device(x, CPU))
    if name != "RECORDS":  # accelerate doesn't enter dataclasses, and TensorDict can't hold them.
        yield race(stay, "accelerate", None, ours, lambda x: send_to_device(x, CPU))
    yield race(cast, "optree", targets[2], ours_half, lambda x: tree_map(_to_half, x))
    if name == "STATE":  # It would cast BATCH's integers too.
        ready = TensorDict(data)
        yield race(stay, "TensorDict", None, ours, lambda _: ready.to(CPU))
        yield race(cast, "TensorDict", None, ours_half, lambda _: ready.to(torch.float16))
    yield race(
        f"get_device: {name}",
        "optree",
        targets[3],
        get_device,
        _devices,
        digest=lambda found: str(found.pop() if isinstance(found, set) else found),
    )


def _torch() -> Iterator[Race]:
    for name, make, targets in (
        ("BATCH", workloads.batch, (6, 25, 2, 4)),
        ("STATE", workloads.state, (4, 14, 1.15, 2)),
        ("RECORDS", workloads.records, (3, 20, 1.1, 1.5)),
    ):
        yield from _tensor_races(name, each(torch.tensor, make()), targets)
    dev, wordy = cpu_device(), {"x": torch.ones(4), "words": list(map(str, range(100_000)))}
    yield Race(
        "torch, in place: a tensor and 100,000 strings",
        "accelerate",
        20,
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


def _model() -> Iterator[Race]:
    from transformers import AutoModel

    try:
        weights = AutoModel.from_pretrained(MODEL).state_dict()
    except OSError:
        print(f"Skipping {MODEL}, which could not be downloaded.", file=sys.stderr)
        return
    yield from _tensor_races("MiniLM", weights, (None,) * 4)
    dev = as_device("opencl", library="pyopencl")
    queue = dev.native()
    yield Race(
        "MiniLM to OpenCL",
        "to_device",
        None,
        lambda x: x | dev,
        lambda x: each(lambda tensor: to_device(queue, tensor.numpy()), x),
        lambda: weights,
        digest,
        once=True,
        rounds=21,
    )


GROUPS = {
    "torch": _torch,
    "opencl": _opencl,
    "jax": _jax,
    "model": _model,
    "sparse": sparse.races,
    "sim": simulated.races,
}
