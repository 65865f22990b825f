"""Updating attributes such as `self.device` and `self.dtype` when an object's arrays change."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from mldevices.adaptors import history
from mldevices.adaptors.plan import Job, Plan, by_route
from mldevices.adaptors.planner import Planner
from mldevices.adaptors.transfer.mover import Mover, mover_for
from mldevices.adaptors.transfer.routes import Route, cast_dtype
from mldevices.adaptors.walk.containers import BUILT_IN, DEVICE_ATTRIBUTES, Structure
from mldevices.adaptors.walk.graph import Branch, Graph, Visit, is_numpy
from mldevices.adaptors.walk.kinds import A_DEVICE, NO_FIELDS, Attr, Inert, InPlace, Kind
from mldevices.devices import detection
from mldevices.devices.drivers import driver_for, words
from mldevices.devices.dtypes import FLOATS, spell
from mldevices.devices.named import parse_target
from mldevices.devices.options import options_of
from mldevices.devices.places import HOST, NOWHERE, Place, Target
from mldevices.devices.values import Device, device_at
from mldevices.errors import DeviceError, LeafError, warn

# A device with one of these words in its name, such as `storage_device`, is not where the object's
# arrays are meant to be.
_ELSEWHERE = {"cpu", "host", "offload", "offloaded", "offloading", "storage", "store", "storing"}


class Change(NamedTuple):
    """What happens to some arrays."""

    place: Place
    dtype: str
    mover: Mover
    target: Target
    result: str
    is_copy: bool = False


# Each change, with the arrays that it is made to, or their modules.
Changes = list[tuple[Change, list[Visit]]]
# For each container: what happens to the arrays below it.
Below = dict[Visit, list[Change]]


def _change_by(route: Route, x: object) -> Change:
    place = route.src.place(x)
    target = Target(place) if route.target.place == NOWHERE else route.target
    is_copy = route.src is route.dst and not (route.leaving or route.cast)
    return Change(place, route.dtype, route.dst, target, route.result or route.dtype, is_copy)


def changes_of(jobs: list[Job]) -> Changes:
    return [
        (_change_by(route, alike[0].source), [job.visit for job in alike])
        for route, alike in by_route(jobs).items()
    ]


def add_to(plan: Plan, planner: Planner, changes: Changes) -> list[Branch]:
    """Plan the attributes' new values, and return the containers that heed a change in them.

    `changes` are those that modules have made themselves.
    """
    graph, earlier = planner.graph, _made_earlier(planner)
    if not (changes or plan.jobs or earlier or graph.kinds.fields):
        return []
    heeding = _heeding(graph)
    if not heeding:
        return []
    changes = [*changes, *changes_of(plan.jobs), *earlier]
    below = _changes_below(graph, changes)
    is_leaving = any(change.place != change.target.place for change, _ in changes)
    helpers = _of_helpers(planner, below) if is_leaving else {}
    for visit, value in _updates(planner, heeding, below, helpers):
        plan.replace(visit, value)
    if is_leaving and not plan.dry:
        _warn_of_leaving(below)
    return [branch for branch in heeding if branch in below]


def _heeding(graph: Graph) -> list[Branch]:
    """Return the containers for which a change of their arrays may mean more than that."""
    telling = {
        cls
        for cls, kind in graph.kinds.items()
        if kind is A_DEVICE or (isinstance(kind, Inert) and kind.why_immovable)
    }
    return [
        branch
        for branch in graph.branches
        if type(branch.obj) not in BUILT_IN or branch.attached
        if branch.kind.heeds_changes
        or not DEVICE_ATTRIBUTES.isdisjoint(branch.parts.keys)
        or (telling and not telling.isdisjoint(map(type, branch.parts.children)))
    ]


def _made_earlier(planner: Planner) -> Changes:
    """Return what has happened to a model's parameters, by their optimizer's move or by `load`."""
    earlier: dict[Change, list[Visit]] = {}
    for visit, before in history.moved_early(planner.graph):
        if visit.library:
            now, (dev, dtype) = history.form_of(visit), planner.target_of(visit)
            target = dev._target if dev and dev._place != NOWHERE else Target(now.place)
            change = Change(*before, mover_for(visit.library), target, cast_dtype(now.dtype, dtype))
            earlier.setdefault(change, []).append(visit)
            if before.place == NOWHERE:  # A model that was built empty may also name the host.
                earlier.setdefault(change._replace(place=HOST), []).append(visit)
    return list(earlier.items())


def _warn_of_leaving(below: Below) -> None:
    for branch, changes in below.items():
        if isinstance(branch, Branch) and any(c.place != c.target.place for c in changes):
            problem = branch.kind.warning_on_leaving(branch.obj)
            if problem:
                return warn(f"{branch.name()} {problem}")


def _changes_below(graph: Graph, changes: Changes) -> Below:
    found: Below = {}
    for change, visits in changes:
        branches = graph.above(visits, Branch.holds_strongly)
        branches.update(visit for visit in visits if type(visit) is Branch)
        for branch in branches:
            found.setdefault(branch, []).append(change)
    return found


def _of_helpers(planner: Planner, below: Below) -> Below:
    """Return the changes that each container with no tensors takes from its owner.

    The owner is the nearest object above it that has tensors. A tuple or a dict owns nothing.
    """
    graph = planner.graph
    found: Below = {}
    if not below or planner.dev._place == NOWHERE:
        return found
    has_tensors: set[Branch] | None = None
    of_owner: dict[Visit | None, list[Change]] = {}
    for branch in reversed(graph.branches):
        inherited = of_owner.get(branch.parent, [])
        if branch in below:
            kind = branch.kind
            owns = isinstance(kind, InPlace) or (isinstance(kind, Structure) and kind.is_object)
            of_owner[branch] = below[branch] if owns else inherited
        elif any(c.place != c.target.place for c in inherited):
            if branch.constraint.why_on_host:
                continue
            if has_tensors is None:
                arrays = (v for v in graph.leaves if not is_numpy(v) and type(v.kind) is not Inert)
                has_tensors = graph.above(arrays, Branch.holds_strongly)
            if branch not in has_tensors:
                of_owner[branch] = found[branch] = inherited
    return found


def is_updated(name: str, kind: Kind) -> bool:
    """Return whether an attribute records its object's place or dtype."""
    if name in DEVICE_ATTRIBUTES:
        return True
    return kind is A_DEVICE and _ELSEWHERE.isdisjoint(words(name))


def _updates(
    planner: Planner, branches: list[Branch], below: Below, helpers: Below
) -> Iterator[tuple[Visit, Any]]:
    """Add each attribute that changes to the graph, and yield it with its new value.

    Raise for an object that is tied to its place.
    """
    graph, dev = planner.graph, planner.dev
    for branch in branches:
        changes = below.get(branch, [])
        always = graph.kinds.fields.get(type(branch.obj), NO_FIELDS).always_updated
        if not (changes or always or branch in helpers):
            continue
        leaving = any(change.place != change.target.place for change in changes)
        if leaving and (reason := branch.kind.why_immovable(branch.obj)):
            raise branch.blame(LeafError(reason))
        for position, value in enumerate(branch.parts.children):
            kind = graph.kinds[type(value)]
            if type(kind) is not Inert or not isinstance(key := branch.parts.keys[position], Attr):
                continue
            if leaving and kind.why_immovable:
                raise branch.blame(LeafError(kind.why_immovable))
            if is_updated(key, kind):
                seen = _forced(branch, value, changes, dev) if key in always else changes
                if "dtype" in key:
                    new = _new_dtype(value, seen)
                else:
                    new = _new_place(value, seen or helpers.get(branch, []))
                if new is not None and not (branch in helpers and planner.is_skipped(branch)):
                    yield graph.add(branch, position), new


def _forced(branch: Branch, value: object, changes: list[Change], dev: Device) -> list[Change]:
    """Return a change that starts at the place and dtype of `value`, so that it is updated."""
    library, policy = branch.library, dev.adaptor.dtype
    if library is None or callable(policy) or detection.why_not(library, dev._place):
        return changes
    place, dtype = _place_of(value) or NOWHERE, spell(value)
    target = Target(place) if dev._place == NOWHERE else dev._target
    return [Change(place, dtype, mover_for(library), target, policy if policy in FLOATS else dtype)]


def _place_of(value: object) -> Place | None:
    if isinstance(value, Device):
        return value._place
    with suppress(DeviceError):
        place, handle, library = parse_target(value)
        if library:
            return driver_for(library).identify(place, handle)
        return place._replace(index=max(place.index, 0))
    return None


def _new_place(value: object, changes: list[Change]) -> Any:
    place = _place_of(value)
    places: tuple[Place | None, ...] = (place,)
    if isinstance(value, str) and place and place.backend == "cuda":
        places = place, place._replace(backend="rocm")  # torch's text is "cuda" for both.
    ends = {c.target.place: c for c in changes if c.place in places and c.place != c.target.place}
    if len(ends) != 1:
        return None
    (change,) = ends.values()
    mover, target = change.mover, change.target
    if isinstance(value, Device):
        options = options_of(value.adaptor) | {"library": value.adaptor.library and mover.name}
        return device_at(target.place, options, _default_library=mover.name, _handle=target.handle)
    return mover.driver.spell(target.place) if isinstance(value, str) else mover.native(target)


def _new_dtype(value: object, changes: list[Change]) -> Any:
    name = spell(value)
    ends = {(c.mover, c.result) for c in changes if c.dtype == name and not c.is_copy}
    # An array that keeps its dtype says as little when it changes place as when it doesn't.
    ends = {(mover, result) for mover, result in ends if result != name} or ends
    if len(ends) != 1:
        return None
    ((mover, result),) = ends
    new = result if isinstance(value, str) else mover.native_dtype(result)
    return (
        None
        if result == name and type(new).__module__ in (type(value).__module__, "numpy.dtypes")
        else new
    )
