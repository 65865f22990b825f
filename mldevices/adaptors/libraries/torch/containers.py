"""torch's containers that need more care than their attributes show, and those in its pytrees."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch.distributions import Transform
from torch.nn import Parameter

from mldevices.adaptors.walk.containers import Structure, structure_for
from mldevices.adaptors.walk.kinds import Constraint, Inert, Node, Parts
from mldevices.adaptors.walk.registry import Registered
from mldevices.devices.libraries.torch import private

_DATA_SET = Inert("a data set; pipe it on its own, or pipe its loader", may_hold_arrays=True)


class PackedSequenceNode(Structure):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, tuple)

    def constraints(self, obj: Any) -> Iterable[tuple[Any, Constraint]]:
        return [(obj.batch_sizes, Constraint(why_on_host="torch needs batch_sizes on the host"))]


class DistributionNode(Structure):
    """A distribution or a transform."""

    library = "torch"

    def constraints(self, obj: Any) -> Iterable[tuple[Any, Constraint]]:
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
