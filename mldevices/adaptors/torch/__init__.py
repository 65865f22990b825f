"""torch: tensors, and the objects that hold them."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributions import Transform
from torch.nn import Parameter

from mldevices.adaptors.torch import modules, optimizers, private, programs
from mldevices.adaptors.torch.parameters import DENSE
from mldevices.adaptors.torch.tensors import MOVER
from mldevices.adaptors.walk.containers import Structure, structure_for
from mldevices.adaptors.walk.kinds import (
    A_DEVICE,
    GENERATOR,
    LOADER,
    RUNTIME,
    Constraint,
    Inert,
    Node,
    Parts,
)
from mldevices.adaptors.walk.registry import Registered

_DATA_SET = Inert("a data set; pipe it on its own, or pipe its loader", may_hold_arrays=True)


class PackedSequenceNode(Structure):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, tuple)

    def constraints(self, obj: Any) -> Iterable[tuple[object, Constraint]]:
        return [(obj.batch_sizes, Constraint(why_on_host="torch needs batch_sizes on the host"))]


class DistributionNode(Structure):
    """A distribution or a transform."""

    library = "torch"

    def constraints(self, obj: Any) -> Iterable[tuple[object, Constraint]]:
        return [
            (x, Constraint(keeps_graph=True))
            for x in vars(obj).values()
            if isinstance(x, Parameter)
        ]

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[Any]) -> None:
        super().fill(new, obj, parts, children)
        for name, value in vars(new).items():
            if isinstance(value, weakref.ref) and isinstance(value(), Transform):
                vars(new)[name] = None  # It is the cached inverse of the old transform.


class DatasetNode(Structure):
    """A data set moves when it is asked to, but not as part of a model or another object."""

    is_guess = True

    def why_left(self, obj: Any, in_object: bool) -> Inert | None:
        if hasattr(obj, "__del__"):
            return _DATA_SET
        return _DATA_SET if in_object else super().why_left(obj, in_object)


def node_for(cls: type, builtin: type | None) -> Node | None:
    entry = private.pytree_entry(cls)
    if entry is None:
        return None
    if builtin is not None:  # Its attributes are enough, and no `__init__` runs again.
        return structure_for(cls, builtin, declared=True)
    return Registered(entry.flatten_fn, lambda aux, children: entry.unflatten_fn(children, aux))


__all__ = ["KINDS", "MOVER"]

KINDS = {
    torch.Tensor: DENSE,
    torch.nn.Module: modules.ModuleNode(),
    torch.nn.RNNBase: modules.RNNNode(),
    torch.jit.ScriptModule: programs.ScriptNode(),
    "torch.ExportedProgram": programs.Exported(),
    torch.fx.GraphModule: programs.GraphModuleNode(),
    torch.fx.Graph: RUNTIME,
    torch.utils.data.Dataset: DatasetNode,
    torch.device: A_DEVICE,
    torch.optim.Optimizer: optimizers.OptimizerNode(),
    torch.optim.lr_scheduler.LRScheduler: optimizers.SchedulerNode(),
    torch.amp.GradScaler: optimizers.ScalerNode(),
    torch.nn.utils.rnn.PackedSequence: PackedSequenceNode,
    torch.distributions.Distribution: DistributionNode,
    torch.distributions.Transform: DistributionNode,
    torch.utils.data.DataLoader: LOADER,
    torch.utils.data.IterableDataset: LOADER,
    private.LOADER_ITERATOR: LOADER,
    torch.utils.data.Sampler: Inert("a sampler, which works on the host"),
    type(torch.default_generator): GENERATOR,
    **dict.fromkeys((torch.Size, torch.dtype), Inert("not an array")),
}
