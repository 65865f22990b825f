"""Arrays that a move would leave behind, in objects that it can't enter."""

import gc
import logging
import math
from collections import deque
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.planner import Planner
from mldevices.adaptors.transfer.routes import find_route
from mldevices.adaptors.walk.graph import Graph, Visit
from mldevices.adaptors.walk.kinds import ATOMS, Inert
from mldevices.devices.places import NOWHERE
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, LeafError, warn

# Through these, all of the program can be reached.
_ENDS = (type, ModuleType, FrameType, logging.Logger, logging.Handler)
# Without `strict`, so many objects are looked at in each.
_MOST = 200


def check(planner: Planner) -> None:
    """Refuse what ``strict=True`` forbids, and warn of the first thing that is left."""
    if planner.dev.adaptor.strict:
        _check_nothing_is_left(planner)
    if planner.graph.advised or planner.graph.unopened:
        _warn_of_the_first(planner)


def _check_nothing_is_left(planner: Planner) -> None:
    graph, dev = planner.graph, planner.dev
    seen: dict[int, Any] = {}
    for visit in graph.leaves:
        kind = visit.kind.refine(visit.obj) if isinstance(visit.kind, Array) else visit.kind
        if not (isinstance(kind, Inert) and kind.may_hold_arrays) or visit.constraint.why_on_host:
            continue
        if planner.is_skipped(visit):
            continue
        for array_kind, x in _arrays_in(visit.obj, graph, seen, math.inf):
            policy = None if visit.constraint.keep_dtype else planner.dtype_for(visit, x)
            if _would_change(array_kind, x, dev, policy):
                raise visit.blame(LeafError(_message(visit, kind, "an array that would be")))


def _warn_of_the_first(planner: Planner) -> None:
    """Warn of an open file, or of a tensor that stays behind in a change of place."""
    graph, dev = planner.graph, planner.dev
    for visit in graph.advised:
        if isinstance(visit.kind, Inert) and not planner.is_skipped(visit):
            return warn(f"{visit.name()} ({type(visit.obj).__name__}) {visit.kind.advice}")
    seen: dict[int, Any] = {}
    for visit in graph.unopened if dev._place != NOWHERE else ():
        assert isinstance(visit.kind, Inert)
        found = _arrays_in(visit.obj, graph, seen, len(seen) + _MOST)
        if any(_is_elsewhere(kind, x, dev) for kind, x in found) and not _is_excused(
            visit, planner
        ):
            return warn(f"{visit.name()} {_message(visit, visit.kind, 'a tensor that is')}")


def _message(visit: Visit, kind: Inert, what: str) -> str:
    return (
        f"({type(visit.obj).__name__}) holds {what} left behind, as it is {kind.reason}. "
        "Leave it out with skip=, or say how it moves with register_node or register_leaf."
    )


def _is_excused(visit: Visit, planner: Planner) -> bool:
    return bool(visit.parent and visit.parent.constraint.why_on_host) or planner.is_skipped(visit)


def _is_elsewhere(kind: Array, x: object, dev: Device) -> bool:
    """NumPy's arrays don't count: an object that we can't enter uses those on the host."""
    try:
        library, place, _ = kind.locate(x)
    except DeviceError:
        return False
    return library != "numpy" and place not in (dev._place, NOWHERE)


def _would_change(kind: Array, x: object, dev: Device, policy: str | None) -> bool:
    try:
        return not find_route(*kind.dense_part(x), dev._target, policy).idle
    except DeviceError:
        return True


def _arrays_in(
    root: object, graph: Graph, seen: dict[int, Any], limit: float
) -> Iterator[tuple[Array, Any]]:
    """Search as the garbage collector does, which sees into most hidden state, nearest first."""
    pending = deque([root])
    while pending and len(seen) < limit:
        x = pending.popleft()
        if type(x) in ATOMS or id(x) in seen or issubclass(type(x), _ENDS):
            continue
        if x is not root and id(x) in graph.visits:
            continue
        seen[id(x)] = x
        kind = graph.kinds[type(x)]
        if type(x) is FunctionType:  # Not its globals.
            pending += (x.__closure__, x.__defaults__, x.__kwdefaults__)
        elif not isinstance(kind, Array):
            pending += gc.get_referents(x)
        elif isinstance(refined := kind.refine(x), Array):
            yield refined, x
        else:  # An array of Python objects.
            pending += list(getattr(x, "flat", ()))
