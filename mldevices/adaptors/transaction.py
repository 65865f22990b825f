"""The general path, which every feature uses: collect, plan, transfer, rebuild, commit."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from mldevices.adaptors import attributes, batches, copies, left_behind, overrides
from mldevices.adaptors.arrays import Array
from mldevices.adaptors.attributes import Changes
from mldevices.adaptors.batches import batched, sharing_groups
from mldevices.adaptors.journal import Irreversible
from mldevices.adaptors.plan import Plan, Result
from mldevices.adaptors.planner import Decide, Planner, blame
from mldevices.adaptors.transfer import views
from mldevices.adaptors.walk.containers import PlainObject
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import Custom
from mldevices.adaptors.walk.rebuild import commit, rebuild, to_copy
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice

# It is called with the bytes of each batch that has arrived.
Progress = Callable[[int], object]

UNWATCHED: Progress = lambda size: None  # noqa: E731
_REFILLABLE = {dict, list, tuple, set, deque, OrderedDict, defaultdict}


def move(
    x: Any,
    dev: Device,
    snapshot: bool = False,
    *,
    decide: Decide | None = None,
    loading: Progress | None = None,
) -> Any:
    """Return `x` on `dev`.

    A `snapshot` also copies what didn't change. `decide` gives each leaf its own device. With
    `loading`, `x` was just read from a file: its containers are nobody else's, and its arrays
    travel in batches if they are staged or their progress is shown.
    """
    if dev.adaptor.copy and not loading:
        x = copies.clone(x)
    with overrides.pausing() as outer, Irreversible() as irreversible, ExitStack() as undoing:
        collect = partial(
            Planner,
            dev=dev,
            snapshot=snapshot,
            decide=decide,
            loaded=loading is not None,
            limit=outer.limit if outer else None,
        )
        planner = collect(x)
        if dev.adaptor.strict:
            left_behind.check_nothing_is_left(planner)
        left_behind.warn_of_the_first(planner)
        planner.check_names()

        changes: Changes = []
        modules = overrides.find(planner.graph, outer)
        if modules:
            run = overrides.run_all(planner, modules, undoing, irreversible, outer)
            x, planner = overrides.settle(x, run, partial(collect, history=planner.history))
            changes = run.changes_in(planner.graph)
        moved = _move(x, planner, changes, irreversible, loading)
        undoing.pop_all()
    return moved if dev.adaptor.share else unshare(moved)


def _move(
    root: Any,
    planner: Planner,
    changes: Changes,
    irreversible: Irreversible,
    loading: Progress | None,
) -> Any:
    graph, dev = planner.graph, planner.dev
    plan = Plan(dev.adaptor.strict)
    made: dict[Visit, Any] = {}
    try:
        # Plan. All that can be refused is refused here, before anything has changed.
        results: dict[Visit, Result] = {}
        for visit in graph.leaves:
            result = planner.plan_leaf(plan, visit)
            if result:
                results[visit] = result
        plan.check()
        made.update((visit, dev(visit.obj)) for visit in planner.loaders())
        changes = attributes.from_the_start(planner, changes + attributes.changes_of(plan.jobs))
        changed = attributes.changes_below(graph, changes)
        made.update(attributes.update(planner, changed))
        attributes.warn_of_leaving(changed)
        chunked = planner.owned and not dev.adaptor.copy
        chunk_edits = batches.take(graph, plan, results, irreversible) if chunked else []

        # Transfer.
        if loading and (loading is not UNWATCHED or _is_staged(plan)):
            _run_in_batches(graph, plan, loading)
        else:
            plan.jobs.run()
        for visit, result in results.items():
            new = _finish_leaf(visit, result)
            if new is not visit.obj:
                made[visit] = new

        # Rebuild and commit.
        if made or plan.edits or changed or planner.snapshot:
            root = rebuild(graph, made, plan.edits, _refillable(graph) if planner.snapshot else ())
            commit(plan.edits + plan.last_edits + chunk_edits, changed)
        planner.remember_models()
        return root
    except BaseException:
        # The traceback keeps this frame, which must not keep the device's memory.
        plan.release()
        made.clear()
        new = root = None
        raise


def unshare(x: Any) -> Any:
    """Do the last step of ``share=False``."""
    return copies.unshare(x, partial(move, dev=UnknownDevice(adaptor=Adaptor(copy=True))))


def _is_staged(plan: Plan) -> bool:
    """Return whether arrays are copied on their way, beyond their results."""
    return any(r.src is not r.dst or r.changes_layout for r, _ in plan.jobs.all())


def _run_in_batches(graph: Graph, plan: Plan, progress: Progress) -> None:
    """Keep little in transit at once. Arrays that share memory go together."""
    sizes = {v: v.kind.summary(v.obj)[2] if isinstance(v.kind, Array) else 0 for v in graph.leaves}
    memories: dict[Visit, list[Hashable]] = {visit: [] for visit in graph.leaves}
    limit = batches.WHOLE
    for route, jobs in plan.jobs.all():
        if route.src is not route.dst:  # That stages a whole batch, which a cast may enlarge.
            limit = batches.CHUNK
        if views.of(route.src).may_overlap([job.source for job in jobs]):
            for job in jobs:
                memories[job.leaf] += [memory for memory, _, _ in route.src.spans(job.source)]

    def size_of(group: list[Visit]) -> int:
        return max(map(sizes.__getitem__, group))

    by_leaf = plan.jobs.by_leaf()
    for batch, size in batched(sharing_groups(memories), size_of, limit):
        leaves = [visit for group in batch for visit in group]
        plan.jobs.part([pair for visit in leaves for pair in by_leaf.get(visit, ())]).run()
        progress(size)


def _finish_leaf(visit: Visit, result: Result) -> Any:
    try:
        return result()
    except Exception as error:
        raise visit.blame(error) if isinstance(visit.kind, Custom) else blame(visit, error)


def _refillable(graph: Graph) -> set[Visit]:
    """Return the containers that a loader might refill, such as a list of labels."""
    holders = to_copy(graph, graph.leaves, ())
    found: set[Visit] = {graph.top}
    for visit in reversed(graph.branches):
        if visit.parent in found and (visit in holders or _may_be_refilled(visit)):
            found.add(visit)
    return found - {graph.top}


def _may_be_refilled(branch: Branch) -> bool:
    if type(branch.kind) is PlainObject or type(branch.obj) is SimpleNamespace:
        return any(type(child.obj) in _REFILLABLE - {tuple} for child in branch.held())
    return type(branch.obj) in _REFILLABLE
