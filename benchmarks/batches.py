"""Plain containers of arrays, beside what users write with optree and JAX."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import optree
import torch

from benchmarks import harness, workloads
from benchmarks.harness import Race, Row
from benchmarks.workloads import Record, digest, each
from mldevices import cpu_device, xla_device

CPU, Tensor = torch.device("cpu"), torch.Tensor
optree.register_pytree_node(
    Record,
    lambda r: ((r.position, r.velocity, r.features), None),
    lambda _, children: Record(*children),
    namespace="bench",
)
tree_map = partial(optree.tree_map, namespace="bench")


def _to_cpu(x: Any) -> Any:
    return x.to(CPU) if isinstance(x, Tensor) else x


def _to_half(x: Any) -> Any:
    return x.to(CPU, torch.float16) if isinstance(x, Tensor) and x.is_floating_point() else x


def _in_torch(name: str, arrays: Any, target_when_there: float) -> Iterator[Race]:
    dev, half, data = cpu_device(), cpu_device(dtype="float16"), each(torch.tensor, arrays)
    race = partial(Race, data=lambda: data, digest=digest)
    stay, cast = partial(tree_map, _to_cpu), partial(tree_map, _to_half)
    yield race(f"{name}, already there", "optree", target_when_there, lambda x: x | dev, stay)
    yield race(f"{name}, cast", "optree", 0.9, lambda x: x | half, cast)


def _in_jax() -> Race:
    second, state = jax.devices()[-1], workloads.state()
    dev = xla_device(second)
    return Race(
        "STATE to a second JAX device",
        "jax.device_put",
        2,
        lambda x: jax.block_until_ready(x | dev),
        lambda x: jax.block_until_ready(jax.device_put(x, second)),
        lambda: state,
        digest,
        once=True,
        rounds=21,
    )


def rows() -> Iterator[Row]:
    yield from map(harness.run, _in_torch("BATCH", workloads.batch(), 2))
    yield from map(harness.run, _in_torch("STATE", workloads.state(), 5))
    yield from map(harness.run, _in_torch("RECORDS", workloads.records(), 5))
    yield harness.run(_in_jax())
