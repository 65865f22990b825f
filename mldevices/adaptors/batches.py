"""Dividing a plan into batches. Most plans are one batch.

A big model changes a batch at a time, where its old and new tensors would share one memory. Each
of those batches frees its sources, so they come after all that can be refused.
"""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar, cast

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.journal import Journal
from mldevices.adaptors.plan import Batch, Edit, Job, Plan, Step, by_route
from mldevices.adaptors.transfer import host, views
from mldevices.adaptors.transfer.mover import Reversible
from mldevices.adaptors.walk.graph import Graph, Visit
from mldevices.adaptors.walk.kinds import InPlace
from mldevices.adaptors.walk.rebuild import Slot

T = TypeVar("T")
# It is called with the bytes of each batch that has arrived.
Progress = Callable[[int], object]
# A move whose results are no larger than this is made in one piece.
WHOLE = 60 << 20
CHUNK = 16 << 20
# A cast has no transfer to wait for, and is quickest if it fills the memory that it has just freed.
_CAST_CHUNK = 1 << 20
# glibc keeps freed blocks of up to 32 MiB, and can't use one for an aligned block of its size.
_trim_heap = getattr(ctypes.CDLL(None) if os.name == "posix" else None, "malloc_trim", int)


def batched(
    items: Iterable[T], size_of: Callable[[T], int], limit: int
) -> Iterator[tuple[list[T], int]]:
    """Yield each batch, with its bytes, as soon as it reaches `limit`. No item is read ahead."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        del item  # Only the batch may keep it, while the next one is read.
        if total >= limit:
            yield batch, total
            batch, total = [], 0
    if batch:
        yield batch, total


def sharing_groups(memories: Mapping[T, Iterable[Hashable]]) -> list[list[T]]:
    """Group the items that use the same memory, directly or through others. Keep their order."""
    roots: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while key in roots:
            roots[key] = roots.get(roots[key], roots[key])
            key = roots[key]
        return key

    for item, used in memories.items():
        for memory in used:
            if root(memory) != root(item):
                roots[root(memory)] = root(item)
    groups: dict[Hashable, list[T]] = {}
    for item in memories:
        groups.setdefault(root(item), []).append(item)
    return list(groups.values())


def _by_leaf(jobs: list[Job]) -> dict[Visit, list[Job]]:
    found: dict[Visit, list[Job]] = defaultdict(list)
    for job in jobs:
        found[job.visit].append(job)
    return found


def _size(jobs: list[Job]) -> int:
    """Return the bytes of the results, for jobs that stay in one memory."""
    return sum(
        cast(Reversible, route.src).count([job.source for job in alike])
        * host.itemsize(route.cast or route.dtype)
        for route, alike in by_route(jobs).items()
    )


# A checkpoint.


class _Report(Step):
    def __init__(self, progress: Progress, size: int) -> None:
        self._progress, self._size = progress, size

    def run(self, journal: Journal) -> None:
        self._progress(self._size)


def take_in_transit(graph: Graph, plan: Plan, progress: Progress) -> list[Batch]:
    """Take the jobs out of `plan`, as batches that keep little in transit at once."""
    sizes = {v: v.kind.summary(v.obj)[2] if isinstance(v.kind, Array) else 0 for v in graph.leaves}
    memories: dict[Visit, list[Hashable]] = {visit: [] for visit in graph.leaves}
    limit = WHOLE
    for route, jobs in by_route(plan.jobs).items():
        if route.src is not route.dst:  # That stages a whole batch, which a cast may enlarge.
            limit = CHUNK
        if views.of(route.src).may_overlap([job.source for job in jobs]):
            for job in jobs:
                memories[job.visit] += [memory for memory, _, _ in route.src.spans(job.source)]

    def size_of(group: list[Visit]) -> int:
        return max(map(sizes.__getitem__, group))

    by_leaf, plan.jobs = _by_leaf(plan.jobs), []
    return [
        Batch(
            [job for group in groups for v in group for job in by_leaf[v]],
            [_Report(progress, size)],
        )
        for groups, size in batched(sharing_groups(memories), size_of, limit)
    ]


# A big model.


class _Replace(Edit):
    """Replaces a tensor in its modules, and in the graph, which would keep it alive."""

    def __init__(self, job: Job, slots: list[Slot]) -> None:
        self.visit, self._job, self._slots = job.visit, job, slots

    def do(self) -> None:
        self._put(self._job.result)

    def undo(self) -> None:
        if self._job.source is not None:
            self._put(self._job.source)

    def _put(self, array: object) -> None:
        self.visit.obj = array
        for slot in self._slots:
            slot.put(array)
            cast("list[object]", slot.branch.parts.children)[slot.position] = array


class _HoldInterrupts(Step):
    def run(self, journal: Journal) -> None:
        journal.hold_interrupts()


class _Free(Step):
    """Frees the sources of some jobs. An edit whose source can't be made again is not undone."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs

    def run(self, journal: Journal) -> None:
        jobs = self._jobs
        mover, sources = cast(Reversible, jobs[0].route.src), [job.source for job in jobs]
        recover = journal.before_freeing(mover, sources, _is_lossless(jobs), self._names)

        def bring_back() -> None:
            recovered = recover([job.result for job in jobs]) or [None] * len(jobs)
            for job, source in zip(jobs, recovered):
                job.source = source

        journal.on_failure(bring_back)
        del sources
        for job in jobs:
            job.source = None
        if not all(job.route.cast for job in jobs):
            _trim_heap(0)

    def _names(self) -> list[str]:
        return [visit.name() for visit in _by_leaf(self._jobs)]


def _is_lossless(jobs: list[Job]) -> bool:
    return all(job.route.lossless for job in jobs)


def take_freeing(graph: Graph, plan: Plan) -> list[Batch]:
    """Take a big model's leaves out of `plan`, as batches that free their sources."""
    if _size([job for job in plan.jobs if job.route.stays_in_one_memory]) <= WHOLE:
        return []
    by_leaf = _by_leaf(plan.jobs)
    edits: dict[Visit, Edit] = {edit.visit: edit for edit in plan.edits}
    groups = [
        [job for visit in group for job in by_leaf[visit]]
        for group in _independent(graph, plan, by_leaf, edits)
    ]
    if not _fits([job for group in groups for job in group]):
        return []  # It would fail midway. In one piece it fails with nothing changed.
    taken = {job.visit: job for group in groups for job in group}
    plan.jobs = [job for job in plan.jobs if job.visit not in taken]
    plan.edits = [edit for edit in plan.edits if edit.visit not in taken]
    for visit, job in taken.items():
        if visit not in edits:
            del plan.results[visit]
            edits[visit] = _Replace(job, [Slot(*holder) for holder in graph.holders(visit)])
    lossless: list[Batch] = []
    lossy: list[Batch] = []
    is_transfer = any(job.route.leaving for job in taken.values())
    for some, _ in batched(groups, _size, CHUNK if is_transfer else min(CHUNK, _CAST_CHUNK)):
        jobs = [job for group in some for job in group]
        batch = Batch(jobs, [*map(edits.__getitem__, _by_leaf(jobs)), _Free(jobs)])
        (lossless if _is_lossless(jobs) else lossy).append(batch)
    # What can't be undone goes last.
    return [*lossless, Batch([], [_HoldInterrupts()]), *lossy] if lossy else lossless


def _fits(jobs: list[Job]) -> bool:
    """Return False if another device is known to lack room for what can't be moved back."""
    one_way = [job for job in jobs if job.route.leaving and not job.route.lossless]
    for route in by_route(one_way):
        free, _ = route.dst.driver.memory_info(route.target.place, route.target.handle)
        if free is not None and free < _size(one_way):
            return False
    return True


def _independent(
    graph: Graph, plan: Plan, by_leaf: dict[Visit, list[Job]], edits: dict[Visit, Edit]
) -> list[list[Visit]]:
    """Return the leaves that can change on their own, with those that share memory together."""
    late = {edit.visit for edit in plan.last_edits}
    # The memories that each leaf uses. None stands for one that no batch can free.
    memories: dict[Visit, list[Hashable]] = {}
    for visit, jobs in by_leaf.items():
        memories[visit] = [
            cast(Reversible, job.route.src).memory_of(job.source)
            if job.route.stays_in_one_memory
            else None
            for job in jobs
        ]
        holders = [branch.kind for branch, _ in graph.holders(visit)]
        is_dense = plan.results.get(visit) is jobs[0]
        in_slots = is_dense and all(isinstance(kind, InPlace) for kind in holders)
        cached = any(isinstance(kind, InPlace) and kind.caches_arrays for kind in holders)
        if cached or visit in late or not (in_slots or visit in edits):
            memories[visit].append(None)
    groups = sharing_groups(memories)
    return [group for group in groups if not any(None in memories[visit] for visit in group)]
