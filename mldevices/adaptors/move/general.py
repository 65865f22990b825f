"""A move, from start to end: collect, transfer, rebuild, commit."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from mldevices.adaptors.arrays.plan import Plan, Result
from mldevices.adaptors.move import chunks, copies, device_attributes, fast_path, overrides
from mldevices.adaptors.move.parameter_paths import remember_models
from mldevices.adaptors.move.planning import Decide, Planner, blame, functions_of
from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.commit import commit
from mldevices.adaptors.walk.kinds import Custom, Inert, Leaf
from mldevices.adaptors.walk.rebuild import above, rebuild
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice
from mldevices.errors import warn

_REFILLABLE = (dict, list, tuple, set, deque, OrderedDict, defaultdict)


def move(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `x` on `dev`."""
    return finish(x, fast_path.try_move(x, dev, snapshot), dev, snapshot)


def finish(x: Any, moved: Any, dev: Device, snapshot: bool = False) -> Any:
    """Do what is left, after the quick move has given `moved`."""
    policy = dev.adaptor
    if moved is fast_path.DECLINED:
        moved = move_generally(copies.clone(x) if policy.copy else x, dev, snapshot)
    if policy.share:
        return moved
    return copies.unshare(moved, partial(move_generally, dev=_copier()))


@cache
def _copier() -> Device:
    return UnknownDevice(adaptor=Adaptor(copy=True))


def move_generally(
    x: Any, dev: Device, snapshot: bool = False, decide: Decide | None = None
) -> Any:
    """Move anything. A `snapshot` also copies what didn't change, for a source that is reused."""
    planner = Planner(x, dev, snapshot, decide)
    if dev.adaptor.strict:
        from mldevices.adaptors.move.strict import check_nothing_is_left

        check_nothing_is_left(planner.graph, dev)
    _advise(planner.graph, dev)
    with chunks.Irreversible() as irreversible:
        branches = overrides.find(planner.graph)
        if not branches:
            return _move(x, planner, snapshot, irreversible, {}, [])
        with ExitStack() as undoing:
            run = overrides.run_all(planner, branches, undoing, irreversible)
            planner = Planner(x, dev, snapshot, decide)
            visits, made = planner.graph.visits, overrides.settle(planner.graph, run)
            changes = [
                (c, [visits[i] for i in ids if i in visits]) for c, ids in run.changes.items()
            ]
            undoing.callback(run.converted.clear)
            moved = _move(x, planner, snapshot, irreversible, made, changes)
            undoing.pop_all()
        return moved


def move_in_batches(x: Any, dev: Device, copy: bool, advance: Callable[[int], Any]) -> Any:
    """Move what a file held, with little in transit at once. `advance` gets its bytes."""
    planner = Planner(x, dev.with_options(copy=copy))
    graph, planner.loaded = planner.graph, True
    made: dict[Visit, Any] = {}
    # Only a change of library stages a whole batch, which a cast may make four times as large.
    libraries = {v.kind.library_of(v.obj) for v in graph.leaves if isinstance(v.kind, Leaf)}
    limit = chunks.WHOLE if libraries == {dev.adaptor.library} else chunks.CHUNK
    for batch, size in chunks.batches(graph.leaves, limit):
        plan = Plan(dev.adaptor.strict)
        results = {visit: planner.plan_leaf(plan, visit) for visit in batch}
        try:
            _check(plan)
            plan.jobs.run()
            made.update((v, _finish_leaf(v, result)) for v, result in results.items() if result)
        except BaseException:
            plan.release()
            made.clear()
            raise
        advance(size)
    return rebuild(graph, made, [], ())


def _advise(graph: Graph, dev: Device) -> None:
    skip = dev.adaptor.skip
    for visit in graph.advised:
        if isinstance(visit.kind, Inert) and not (skip and skip(visit.path(), visit.obj)):
            return warn(f"{visit.name()} ({type(visit.obj).__name__}) {visit.kind.advice}")


def _check(plan: Plan) -> None:
    for message, visit in plan.warnings.items():
        warn(f"{visit.name()} {message}")
    plan.jobs.check()


def _move(
    root: Any,
    planner: Planner,
    snapshot: bool,
    irreversible: chunks.Irreversible,
    made: dict[Visit, Any],
    changes: list[tuple[device_attributes.Change, list[Visit]]],
) -> Any:
    """`made` and `changes` start with what own ways have done."""
    graph, dev = planner.graph, planner.dev
    plan, results = Plan(dev.adaptor.strict), {}
    try:
        for visit in graph.leaves:
            if visit not in made and (result := planner.plan_leaf(plan, visit)):
                results[visit] = result
        _check(plan)
        if graph.branches:
            for route, jobs in plan.jobs.all():
                changes.append(
                    (
                        device_attributes.change_by(route, jobs[0].source),
                        [job.token for job in jobs],
                    )
                )
        below = device_attributes.changes_below(graph, changes) if changes else {}
        made.update(device_attributes.update(graph, below, dev))
        pieces = (
            []
            if dev.adaptor.copy or not planner.owned
            else chunks.take(graph, plan, results, irreversible)
        )
        plan.jobs.run()
        for visit, result in results.items():
            new = _finish_leaf(visit, result)
            if new is not visit.obj:
                made[visit] = new
        if made or plan.edits or snapshot or below:
            root = rebuild(graph, made, plan.edits, _refillable(graph) if snapshot else ())
            commit(plan.edits + plan.last_edits + pieces, below)
        if not planner.decide:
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
