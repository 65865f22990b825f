"""A move, from start to end: collect, transfer, rebuild."""

from __future__ import annotations

import traceback
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mldevices.adaptors import quick
from mldevices.adaptors.collect import ATOMS, TEXT, Graph, Visit
from mldevices.adaptors.kinds import NO_RULE, Custom, Inert, Leaf, Request, Result
from mldevices.adaptors.mover import mover_for
from mldevices.adaptors.paths import LeafError, Path
from mldevices.adaptors.plan import Plan, variant
from mldevices.adaptors.policy import destination, needs_paths
from mldevices.adaptors.rebuild import above, commit, rebuild
from mldevices.devices import detection
from mldevices.devices.dtypes import parse_dtype, spell
from mldevices.devices.named import xla_device
from mldevices.devices.options import options_of
from mldevices.devices.values import Device, UnknownDevice
from mldevices.errors import DeviceError, quote, summarize

_STAY = Request(UnknownDevice())
_MAX_RECALLED = 100_000
_REFILLABLE = (dict, list, tuple, set, deque, OrderedDict, defaultdict)


class _Choice(NamedTuple):
    """What the user's functions said of one leaf. A `dev` of None skips it."""

    dev: Device | None
    dtype: str | None = None


def move(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `x` on `dev`."""
    moved = quick.move(x, dev, snapshot)
    return move_generally(x, dev, snapshot) if moved is quick.DECLINED else moved


def move_generally(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Move anything. A `snapshot` also copies what didn't change, for a source that is reused."""
    policy = dev.adaptor
    asks = needs_paths(dev)
    graph = Graph(
        x,
        keep=partial(_is_wanted_scalar, policy.scalars) if policy.scalars else None,
        choose=_chooser(dev) if asks else None,
        bulk=TEXT if policy.scalars else ATOMS,
    )
    usual = _Choice(dev, None if callable(policy.dtype) else policy.dtype)
    plan, made, results = Plan(), {}, {}
    try:
        owned = graph.owned()
        if asks:
            _recall_choices(graph, owned, dev)
        for visit in graph.leaves:
            request = _request(graph, visit, usual, snapshot, visit in owned)
            if request and (result := _plan_leaf(plan, visit, request)):
                results[visit] = result
        plan.run()
        for visit, result in results.items():
            if (new := _finish_leaf(visit, result)) is not visit.obj:
                made[visit] = new
        if not (made or plan.edits or snapshot):
            return x
        root = rebuild(graph, made, plan.edits, _refillable(graph) if snapshot else ())
        commit(graph, plan.edits + plan.last_edits)
        return root
    except BaseException:
        # The traceback keeps this frame, which must not keep the device's memory.
        plan.release()
        made.clear()
        new = root = None
        raise


def _is_wanted_scalar(wanted: Any, obj: Any, kind: Inert, parent: Visit | None) -> bool:
    if not kind.number or (parent and parent.home):
        return False
    return bool(
        wanted is True or (bool in wanted if type(obj) is bool else isinstance(obj, wanted))
    )


def _chooser(dev: Device) -> Callable[[Path, Any], _Choice]:
    skip, dtype, rule = dev.adaptor.skip, dev.adaptor.dtype, dev._place.detail
    targets: dict[Any, Device] = {}

    def choose(path: Path, leaf: Any) -> _Choice:
        if getattr(getattr(leaf, "dtype", None), "hasobject", False) or (skip and skip(path, leaf)):
            return _Choice(None)
        target, wanted = dev, dtype
        if callable(rule):
            sharding = rule(path, leaf)
            if sharding is None or callable(sharding):
                raise LeafError(f"got {quote(sharding)} from the function, not a Sharding.")
            if sharding not in targets:
                targets[sharding] = xla_device(sharding, **options_of(dev.adaptor))
            target = targets[sharding]
        if callable(dtype) and (wanted := dtype(path, leaf)) is not None:
            # A function may give an integer leaf's own dtype back, to mean "no cast".
            own = spell(wanted) == spell(getattr(leaf, "dtype", ""))
            wanted = None if own and "float" not in spell(wanted) else parse_dtype(wanted)
        return _Choice(target, wanted)

    return choose


def _recall_choices(graph: Graph, owned: set[Visit], dev: Device) -> None:
    """Let an optimizer, which has no names for its parameters, follow its model's last move."""
    earlier, named = dev._memo.get("choices", {}), {}
    for visit in filter(owned.__contains__, graph.leaves):
        if visit.parent and visit.parent.kind.late:  # type: ignore[attr-defined]
            visit.choice = earlier.get(id(visit.obj), visit.choice)
        elif visit.choice and isinstance(visit.kind, Leaf):
            if visit.kind.keeps_identity(visit.obj):
                named[id(visit.obj)] = visit.choice
    if named:
        dev._memo["choices"] = named if len(earlier) > _MAX_RECALLED else earlier | named


def _request(
    graph: Graph, visit: Visit, usual: _Choice, snapshot: bool, owned: bool
) -> Request | None:
    rule = graph.rules.get(id(visit.obj), NO_RULE)
    leader = visit if rule.leader is None else graph.visits.get(id(rule.leader), visit)
    dev, dtype = leader.choice or usual
    copy = snapshot and not owned
    if dev is None or rule.stay:
        return _STAY._replace(copy=True) if copy and isinstance(visit.kind, Leaf) else None
    return Request(dev, None if rule.exact else dtype, copy, owned, rule.flows)


def _plan_leaf(plan: Plan, visit: Visit, request: Request) -> Result | None:
    x, kind = visit.obj, visit.kind
    if isinstance(kind, Custom):
        return partial(kind.move, x, request.dev)
    plan.visit = visit
    try:
        if isinstance(kind, Inert):
            return plan.add(_scalar_array(x), request)
        assert isinstance(kind, Leaf)
        kind = kind.refine(x, request.owned)
        if not isinstance(kind, Leaf):
            return plan.add_dense(mover_for("numpy"), x, request) if request.copy else None
        if visit.home:
            request = _at_home(visit.home, kind, x, request)
        return kind.plan(x, request, plan)
    except Exception as error:
        raise _blame(visit, error)


def _scalar_array(number: Any) -> Any:
    array = np.array(number)
    if array.dtype.hasobject:
        raise LeafError("is too large for a 64-bit integer. Leave it out with skip=.")
    return array


def _at_home(home: str, kind: Leaf, x: Any, request: Request) -> Request:
    """Keep the arrays of a model or a distribution in the one library that it works with."""
    src, dev = kind.carrier(x)[0], request.dev
    if src.name != home:
        usable = dev._bridge and not detection.why_not(home, dev._place)
        return request._replace(dev=variant(dev, bridge=home)) if usable else request
    if (dst := destination(src, dev)) is not src:
        raise LeafError(
            f"belongs to an object that only works with {home} arrays, so it can't become a "
            f"{dst.name} array. Move its arrays on their own, such as model.state_dict()."
        )
    return request


def _finish_leaf(visit: Visit, result: Result) -> Any:
    try:
        return result()
    except Exception as error:
        raise visit.blame(error) if isinstance(visit.kind, Custom) else _blame(visit, error)


def _blame(visit: Visit, error: Exception) -> BaseException:
    if isinstance(error, DeviceError):
        return visit.blame(error)
    traceback.clear_frames(error.__traceback__)
    return visit.fault(f"could not be moved: {summarize(error)}. Leave it out with skip=.", error)


def _refillable(graph: Graph) -> set[Visit]:
    """Return the built-in containers that a loader might refill, such as a list of labels."""
    holders = above(graph, graph.leaves, ())
    found = {graph.top}
    for visit in reversed(graph.nodes):
        if visit.parent in found and (type(visit.obj) in _REFILLABLE or visit in holders):
            found.add(visit)
    return found - {graph.top}
