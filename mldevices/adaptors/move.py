"""A move, from start to end: collect, transfer, rebuild, commit."""

from collections import OrderedDict, defaultdict, deque
from contextlib import ExitStack
from typing import Any

from mldevices.adaptors import own_ways, quick, records
from mldevices.adaptors.arrays.plan import Plan, Result
from mldevices.adaptors.choices import functions_of, remember_models
from mldevices.adaptors.requests import Requests, blame
from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.commit import commit
from mldevices.adaptors.walk.kinds import Custom
from mldevices.adaptors.walk.rebuild import above, rebuild
from mldevices.devices.values import Device
from mldevices.errors import warn

_REFILLABLE = (dict, list, tuple, set, deque, OrderedDict, defaultdict)


def move(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `x` on `dev`."""
    moved = quick.move(x, dev, snapshot)
    return move_generally(x, dev, snapshot) if moved is quick.DECLINED else moved


def move_generally(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Move anything. A `snapshot` also copies what didn't change, for a source that is reused."""
    requests = Requests(x, dev, snapshot)
    if dev.adaptor.strict:
        from mldevices.adaptors.strict import check_nothing_is_left

        check_nothing_is_left(requests.graph, dev)
    _warn_of_loaders(requests.graph, dev)
    if not (branches := own_ways.find(requests.graph)):
        return _move(x, requests, snapshot, {}, [])
    with ExitStack() as undoing:
        turn = own_ways.run(requests, branches, undoing)
        requests = Requests(x, dev, snapshot)
        visits = requests.graph.visits
        changes = [(c, [visits[i] for i in ids if i in visits]) for c, ids in turn.changes.items()]
        undoing.callback(turn.converted.clear)
        moved = _move(x, requests, snapshot, own_ways.settle(requests.graph, turn), changes)
        undoing.pop_all()
    return moved


def _warn_of_loaders(graph: Graph, dev: Device) -> None:
    skip = dev.adaptor.skip
    for visit in graph.loaders:
        if not (skip and skip(visit.path(), visit.obj)):
            return warn(
                f"{visit.name()} ({type(visit.obj).__name__}) is a loader, and is left as it is. "
                "To move its batches, pipe it on its own: loader = loader | dev."
            )


def _move(
    root: Any,
    requests: Requests,
    snapshot: bool,
    made: dict[Visit, Any],
    changes: list[tuple[records.Change, list[Visit]]],
) -> Any:
    """`made` and `changes` start with what own ways have done."""
    graph, dev = requests.graph, requests.dev
    plan, results = Plan(dev.adaptor.strict), {}
    try:
        for visit in graph.leaves:
            if visit not in made and (result := requests.plan_leaf(plan, visit)):
                results[visit] = result
        for message, visit in plan.warnings.items():
            warn(f"{visit.name()} {message}")
        for route, jobs in plan.jobs.all():
            changes.append((records.change_by(route, jobs[0].source), [job.token for job in jobs]))
        below = records.spread(graph, changes) if changes else {}
        made.update(records.follow(graph, below, dev))
        plan.jobs.run()
        for visit, result in results.items():
            if (new := _finish_leaf(visit, result)) is not visit.obj:
                made[visit] = new
        if made or plan.edits or snapshot or below:
            root = rebuild(graph, made, plan.edits, _refillable(graph) if snapshot else ())
            commit(plan.edits + plan.last_edits, below)
        remember_models(graph, functions_of(dev))
        return root
    except BaseException:
        # The traceback keeps this frame, which must not keep the device's memory.
        plan.release()
        made.clear()
        new = root = None
        raise


def _finish_leaf(visit: Visit, result: Result) -> Any:
    try:
        return result()
    except Exception as error:
        raise visit.blame(error) if isinstance(visit.kind, Custom) else blame(visit, error)


def _refillable(graph: Graph) -> set[Visit]:
    """Return the built-in containers that a loader might refill, such as a list of labels."""
    holders = above(graph, graph.leaves, ())
    found: set[Visit] = {graph.top}
    for visit in reversed(graph.branches):
        if visit.parent in found and (type(visit.obj) in _REFILLABLE or visit in holders):
            found.add(visit)
    return found - {graph.top}
