"""``strict=True``: arrays that a move would leave behind, in objects that it can't enter."""

import gc
import logging
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.transfer.routes import find_route
from mldevices.adaptors.walk.collect import Graph
from mldevices.adaptors.walk.kinds import Inert
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, LeafError

# Through these, all of the program can be reached.
_ENDS = (type, ModuleType, FunctionType, FrameType, logging.Logger, logging.Handler)


def check_nothing_is_left(graph: Graph, dev: Device) -> None:
    skip, policy = dev.adaptor.skip, None if callable(dev.adaptor.dtype) else dev.adaptor.dtype
    seen: dict[int, Any] = {}
    for visit in graph.leaves:
        kind = visit.kind.refine(visit.obj) if isinstance(visit.kind, Array) else visit.kind
        if not (isinstance(kind, Inert) and kind.may_hold_arrays) or visit.constraint.why_on_host:
            continue
        if skip and skip(visit.path(), visit.obj):
            continue
        for array_kind, x in _arrays_in(visit.obj, graph, seen):
            if _would_change(array_kind, x, dev, None if visit.constraint.keep_dtype else policy):
                raise visit.blame(
                    LeafError(
                        f"({type(visit.obj).__name__}) holds an array that would be left behind, "
                        f"as it is {kind.reason}. Leave it out with skip=, or say how it moves "
                        "with register_node or register_leaf."
                    )
                )


def _would_change(kind: Array, x: Any, dev: Device, policy: str | None) -> bool:
    try:
        return not find_route(*kind.dense_part(x), dev._target, policy).idle
    except DeviceError:
        return True


def _arrays_in(root: Any, graph: Graph, seen: dict[int, Any]) -> Iterator[tuple[Array, Any]]:
    """Search as the garbage collector does, which sees into most hidden state."""
    pending = [root]
    while pending:
        x = pending.pop()
        if id(x) in seen or issubclass(type(x), _ENDS) or (x is not root and id(x) in graph.visits):
            continue
        seen[id(x)] = x
        kind = graph.kinds[type(x)]
        if not isinstance(kind, Array):
            pending += gc.get_referents(x)
        elif isinstance(refined := kind.refine(x), Array):
            yield refined, x
        else:  # An array of Python objects.
            pending += list(x.flat)
