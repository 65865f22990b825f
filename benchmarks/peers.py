"""What users write with optree and `.to`."""

import functools
from typing import Any

import optree
import torch

from benchmarks import workloads

CPU, Tensor = torch.device("cpu"), torch.Tensor
optree.register_pytree_node(
    workloads.Record,
    lambda r: ((r.position, r.velocity, r.features), None),
    lambda _, children: workloads.Record(*children),
    namespace="bench",
)
tree_map = functools.partial(optree.tree_map, namespace="bench")


def to_cpu(x: Any) -> Any:
    return x.to(CPU) if isinstance(x, Tensor) else x


def to_half(x: Any) -> Any:
    return x.to(CPU, torch.float16) if isinstance(x, Tensor) and x.is_floating_point() else x


def devices(x: Any) -> Any:
    return {t.device for t in optree.tree_leaves(x, namespace="bench") if isinstance(t, Tensor)}


def named(found: Any) -> str:
    return str(found.pop() if isinstance(found, set) else found)
