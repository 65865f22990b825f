"""torch's containers that need more care than their attributes show."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn import Parameter

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import Parts, Rule


class PackedSequenceNode(Structure):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, tuple)

    def rules(self, obj: Any) -> Iterable[tuple[Any, Rule]]:
        return [(obj.batch_sizes, Rule(stay="torch needs batch_sizes on the host"))]


class DistributionNode(Structure):
    """A distribution or a transform."""

    library = "torch"

    def rules(self, obj: Any) -> Iterable[tuple[Any, Rule]]:
        return [(x, Rule(keeps_graph=True)) for x in vars(obj).values() if isinstance(x, Parameter)]

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[Any]) -> None:
        super().fill(new, obj, parts, children)
        if isinstance(vars(new).get("_inv"), weakref.ref):
            new._inv = None  # It leads to the inverse of the old transform.
