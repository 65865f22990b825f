"""The packages whose classes are torch's modules or hold its tensors. This imports torch."""

import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from mldevices.adaptors.torch.modules import ModuleNode
from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.graph import Graph
from mldevices.adaptors.walk.kinds import NO_STEP, Constraint, Kind, Parts


class MetricNode(ModuleNode):
    """A metric of torchmetrics, whose state is sums and counts."""

    def constraints(self, obj: Any) -> Iterator[tuple[object, Constraint]]:
        # The state is in attributes, and their defaults in a dict.
        state = obj.metric_state
        defaults = [x for x in vars(obj).values() if type(x) is dict and x.keys() == state.keys()]
        for x in (obj, *(leaf.obj for leaf in Graph([state, defaults]).leaves)):
            yield x, Constraint(is_sum=True)


# What describes the old tensors' memory, or the old parents.
_STALE = (
    "_cache",
    "_last_op",
    "_consolidated",
    "_locked_schema",
    "__lock_parents_weakrefs",
    "_is_shared",
    "_is_memmap",
    "_memmap_prefix",
)


def _devices(content: object) -> set[object]:
    values = content.values() if isinstance(content, dict) else ()
    placed = sys.modules["torch"].Tensor, sys.modules["tensordict"].TensorDictBase
    return {v.device for v in values if isinstance(v, placed)}


class TensorDictNode(Structure):
    """A TensorDict or a tensorclass. It records its device, and has caches that a copy drops."""

    library = "torch"

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.copies_itself = False  # Its `__copy__` drops the lock.

    def static(self, obj: object) -> Collection[str]:
        return (*_STALE, "_device")

    def _step(self, name: object, value: object) -> object:
        return NO_STEP if name in ("_tensordict", "tensordicts") else super()._step(name, value)

    def fill(self, new: Any, obj: object, parts: Parts, children: Sequence[object]) -> None:
        super().fill(new, obj, parts, children)
        state = vars(new)
        for name in _STALE:
            state.pop(name, None)
        if "_non_tensordict" in state:  # Or setting a field would set the input's too.
            state["_non_tensordict"] = dict(state["_non_tensordict"])
        devices = _devices(state.get("_tensordict"))
        if "_device" in state and devices != _devices(vars(obj).get("_tensordict")):
            state["_device"] = devices.pop() if len(devices) == 1 else None
        if state.get("_is_locked"):
            # Locking claims the nested ones, so those that the input shares are copied first.
            content = state.get("_tensordict")
            if isinstance(content, dict):
                old, is_nested = (
                    vars(obj)["_tensordict"],
                    sys.modules["tensordict"].is_tensor_collection,
                )
                state["_tensordict"] = {
                    key: x.copy() if x is old[key] and is_nested(x) else x
                    for key, x in content.items()
                }
            state["_is_locked"] = False
            new.lock_()


def node_for(cls: type, builtin: type | None) -> Kind | None:
    # `tensordict.is_tensorclass` would keep each class that it is asked about alive.
    return TensorDictNode(cls) if builtin and getattr(cls, "_is_tensorclass", False) else None


KINDS = {
    "tensordict.TensorDictBase": lambda cls: (
        ModuleNode() if issubclass(cls, sys.modules["torch"].nn.Module) else TensorDictNode(cls)
    ),
    "torchmetrics.Metric": MetricNode(),
}
