"""What a move would do to each leaf, worked out without doing it."""

from typing import Any, NamedTuple

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.arrays.plan import Plan
from mldevices.adaptors.move import device_attributes, overrides
from mldevices.adaptors.move.planning import Planner
from mldevices.adaptors.transfer import views
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.collect import Visit, below
from mldevices.adaptors.walk.kinds import NUMBER, Custom
from mldevices.devices.hardware.places import HOST
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, quote


class Step(NamedTuple):
    """What a move would do to one leaf, and the bytes that it would need on the device."""

    path: str
    action: str
    bytes: int


def steps(x: Any, dev: Device) -> list[Step]:
    planner, plan = Planner(x, dev), Plan(dry=True)
    graph, actions = planner.graph, {}
    remade: set[Visit] = set()
    for visit in graph.leaves:
        if isinstance(visit.kind, Custom):
            actions[visit] = "moved by its registered function"
        elif isinstance(visit.kind, Array) or visit.kind is NUMBER:
            try:
                if planner.plan_leaf(plan, visit):
                    remade.add(visit)
            except DeviceError as error:
                actions[visit] = f"fails: {str(error).removeprefix(visit.name()).lstrip(': ')}"
            else:
                actions[visit] = (
                    ""
                    if planner.target_of(visit).dev
                    else visit.constraint.why_on_host or "skipped"
                )
    sizes: dict[Visit, int] = {}
    theirs, changes = below(overrides.find(graph)), device_attributes.changes_of(plan.jobs)
    for route, jobs in plan.jobs.all():
        sources = [job.source for job in jobs]
        shared = views.derived(sources, route.src, route.dst)
        for i, job in enumerate(jobs):
            size = 0 if i in shared else _bytes(route, job.source)
            sizes[job.leaf] = sizes.get(job.leaf, 0) + size
            if not actions[job.leaf]:
                caveat = ", unless its module decides otherwise" if job.leaf in theirs else ""
                actions[job.leaf] = (_action(route) or "copy") + caveat
    actions.update((visit, "make anew") for visit in remade if not actions[visit])
    found = []
    for visit, action in actions.items():
        pattern = planner.pattern_for(visit)
        reason = "" if pattern is None else f", by the pattern {quote(pattern)}"
        found.append(Step(visit.name(), (action or "nothing") + reason, sizes.get(visit, 0)))
    found += [Step(visit.name(), "pipe its batches", 0) for visit in planner.loaders()]
    try:
        list(device_attributes.update(planner, device_attributes.changes_below(graph, changes)))
    except DeviceError as error:
        found.append(Step("x", f"fails: {error}", 0))
    return found


def _action(route: Route) -> str:
    parts = (
        route.leaving and f"move to {route.target.place}",
        route.src is not route.dst and f"convert to {route.dst.name}",
        route.cast and f"cast to {route.cast}",
        route.changes_layout
        and route.target.memory_format
        and f"make {route.target.memory_format}",
    )
    return ", ".join(part for part in parts if part)


def _bytes(route: Route, x: Any) -> int:
    shares = route.target.place == HOST and route.src.wraps_numpy and route.dst.wraps_numpy
    changes = route.cast or route.leaving or route.copy or route.changes_layout
    return 0 if shares and not changes else route.size(x)
