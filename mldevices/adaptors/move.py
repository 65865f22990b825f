"""A move, from start to end: collect, transfer, rebuild."""

import traceback
from collections import OrderedDict, defaultdict, deque
from functools import partial
from typing import Any

import numpy as np

from mldevices.adaptors import quick
from mldevices.adaptors.arrays.plan import Array, Plan, Request, Result
from mldevices.adaptors.choices import Choice, chooser, functions_of, name_followers
from mldevices.adaptors.transfer.mover import mover_for
from mldevices.adaptors.transfer.policy import destination
from mldevices.adaptors.walk.collect import ATOMS, TEXT, Graph, Visit
from mldevices.adaptors.walk.commit import commit
from mldevices.adaptors.walk.kinds import NO_RULE, NUMBER, Custom, Inert
from mldevices.adaptors.walk.rebuild import above, rebuild
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.places import NOWHERE, Target
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, LeafError, raise_if_interrupt, summarize

_COPY_ONLY = Request(Target(NOWHERE), copy=True)
_REFILLABLE = (dict, list, tuple, set, deque, OrderedDict, defaultdict)


def move(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `x` on `dev`."""
    moved = quick.move(x, dev, snapshot)
    return move_generally(x, dev, snapshot) if moved is quick.DECLINED else moved


def move_generally(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Move anything. A `snapshot` also copies what didn't change, for a source that is reused."""
    policy, functions = dev.adaptor, functions_of(dev)
    graph = Graph(
        x,
        keep=partial(_is_wanted_scalar, policy.scalars) if policy.scalars else None,
        choose=chooser(dev) if functions else None,
        bulk=TEXT if policy.scalars else ATOMS,
    )
    usual = Choice(dev, None if callable(policy.dtype) else policy.dtype)
    plan, made, results = Plan(), {}, {}
    try:
        owned = graph.owned()
        if functions:
            name_followers(graph, functions)
        for visit in graph.leaves:
            if result := _plan_leaf(plan, graph, visit, usual, snapshot, visit in owned):
                results[visit] = result
        plan.jobs.run()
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


def _is_wanted_scalar(wanted: Any, obj: Any, kind: Inert, parent: Visit) -> bool:
    if kind is not NUMBER or parent.library:
        return False
    return bool(
        wanted is True or (bool in wanted if type(obj) is bool else isinstance(obj, wanted))
    )


def _plan_leaf(
    plan: Plan, graph: Graph, visit: Visit, usual: Choice, snapshot: bool, owned: bool
) -> Result | None:
    x, kind = visit.obj, visit.kind
    rule = graph.rules.get(id(x), NO_RULE)
    leader = visit if rule.leader is None else graph.visits.get(id(rule.leader), visit)
    dev, dtype = leader.choice or usual
    copy = snapshot and not owned
    if dev is not None and not rule.stay:
        if isinstance(kind, Custom):
            return partial(kind.move, x, dev)
        request = Request(dev._target, None if rule.exact else dtype, copy, owned, rule.keeps_graph)
    elif copy and isinstance(kind, Array):
        request = _COPY_ONLY
    else:
        return None
    plan.visit = visit
    try:
        if not isinstance(kind, Array):
            return plan.add(_scalar_array(x), request)
        kind = kind.refine(x, request.owned)
        if not isinstance(kind, Array):
            return plan.add_dense(mover_for("numpy"), x, request) if request.copy else None
        if visit.library:
            request = _tied_to(visit.library, kind, x, request)
        return kind.plan(x, request, plan)
    except Exception as error:
        raise _blame(visit, error)


def _scalar_array(number: Any) -> Any:
    array = np.array(number)
    if array.dtype.hasobject:
        raise LeafError("is too large for a 64-bit integer. Leave it out with skip=.")
    return array


def _tied_to(library: str, kind: Array, x: Any, request: Request) -> Request:
    """Keep the arrays of a model or a distribution in the one library that it works with."""
    src, target = kind.carrier(x)[0], request.target
    if src.name != library:
        usable = target.bridge and not detection.why_not(library, target.place)
        return request._replace(target=target._replace(bridge=library)) if usable else request
    if (dst := destination(src, target)) is not src:
        raise LeafError(
            f"belongs to an object that only works with {library} arrays, so it can't become "
            f"a {dst.name} array. Move its arrays on their own, such as model.state_dict()."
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
    raise_if_interrupt(error)
    traceback.clear_frames(error.__traceback__)
    return visit.fault(f"could not be moved: {summarize(error)}. Leave it out with skip=.", error)


def _refillable(graph: Graph) -> set[Visit]:
    """Return the built-in containers that a loader might refill, such as a list of labels."""
    holders = above(graph, graph.leaves, ())
    found: set[Visit] = {graph.top}
    for visit in reversed(graph.branches):
        if visit.parent in found and (type(visit.obj) in _REFILLABLE or visit in holders):
            found.add(visit)
    return found - {graph.top}
