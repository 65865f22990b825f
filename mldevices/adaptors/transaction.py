"""A move as one transaction: walk, plan, divide into batches, execute; on any error, undo."""

from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace
from typing import Any

from mldevices.adaptors import attributes, batches, copies, left_behind, overrides
from mldevices.adaptors.batches import Progress
from mldevices.adaptors.executor import AfterMove, Edits, Rebuild, execute
from mldevices.adaptors.journal import Journal
from mldevices.adaptors.plan import Batch, Plan
from mldevices.adaptors.planner import Decide, Inputs, Planner
from mldevices.adaptors.walk.containers import PlainObject
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.rebuild import to_copy
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice

__all__ = ["UNWATCHED", "Progress", "move", "run", "unshare"]

UNWATCHED: Progress = lambda size: None  # noqa: E731
_REFILLABLE = {dict, list, tuple, set, deque, OrderedDict, defaultdict}


def move(
    x: object,
    dev: Device,
    snapshot: bool = False,
    *,
    decide: Decide | None = None,
    loading: Progress | None = None,
) -> Any:
    """Return `x` on `dev`. `Inputs` explains the other arguments."""
    if dev.adaptor.copy and not loading:
        x = copies.clone(x)
    with Journal() as journal:
        moved = run(x, Inputs(dev, snapshot, decide, loading), journal)
    return moved if dev.adaptor.share else unshare(moved)


def run(x: object, inputs: Inputs, journal: Journal) -> Any:
    """Move `x`, and enter each change in `journal`."""
    with overrides.Pause() as outer:
        planner = Planner(x, inputs._replace(limit=outer.limit) if outer else inputs)
        left_behind.check(planner)
        planner.check_names()
        planner, changes = overrides.run_all(planner, journal, outer)
        plan = planner.plan()
        changed = attributes.add_to(plan, planner, changes)
        rebuild = Rebuild(planner.graph, plan.results, _refillable(planner))
        execute(_divide(plan, planner, rebuild, changed), journal)
        planner.remember(plan)
        return rebuild.root()


def _divide(plan: Plan, planner: Planner, rebuild: Rebuild, changed: list[Branch]) -> list[Batch]:
    """Each `take` leaves the rest of the plan, which is the batch in the middle."""
    graph, loading = planner.graph, planner.inputs.loading
    may_free = plan.jobs and graph.has_models and not planner.dev.adaptor.copy
    last = batches.take_freeing(graph, plan) if may_free else []
    first = []
    if loading and (loading is not UNWATCHED or any(job.route.stages for job in plan.jobs)):
        first = batches.take_in_transit(graph, plan, loading)
    middle = Batch(plan.jobs, [rebuild, Edits(graph, plan)])
    return [*first, middle, *last, Batch([], [AfterMove(changed)])]


def unshare(x: object) -> Any:
    """Do the last step of ``share=False``."""
    return copies.unshare(x, partial(move, dev=UnknownDevice(adaptor=Adaptor(copy=True))))


def _refillable(planner: Planner) -> set[Visit]:
    """Return the containers that a loader might refill, such as a list of labels."""
    if not planner.inputs.snapshot:
        return set()
    graph = planner.graph
    holders = to_copy(graph, graph.leaves, ())
    found: set[Visit] = {graph.top}
    for visit in reversed(graph.branches):
        if visit.parent in found and (visit in holders or _may_be_refilled(graph, visit)):
            found.add(visit)
    return found - {graph.top}


def _may_be_refilled(graph: Graph, branch: Branch) -> bool:
    if type(branch.kind) is PlainObject or type(branch.obj) is SimpleNamespace:
        return any(type(child.obj) in _REFILLABLE - {tuple} for child in graph.held(branch))
    return type(branch.obj) in _REFILLABLE
