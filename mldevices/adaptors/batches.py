"""A big model changes a chunk at a time, where its old and new tensors would share one memory.

Each chunk is one edit, made after all that can be refused has been. It frees its sources.
"""

import ctypes
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from mldevices import interrupts
from mldevices.adaptors.journal import Freed, Irreversible
from mldevices.adaptors.plan import Job, Plan, Result
from mldevices.adaptors.transfer.mover import Reversible
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import InPlace
from mldevices.adaptors.walk.rebuild import Edit

T = TypeVar("T")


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


# A move whose results are no larger than this is made in one piece.
WHOLE = 60 << 20
CHUNK = 16 << 20

# glibc keeps freed blocks of up to 32 MiB, and can't use one for an aligned block of its size.
_trim_heap = getattr(ctypes.CDLL(None) if os.name == "posix" else None, "malloc_trim", int)


class _Leaf(NamedTuple):
    visit: Visit
    jobs: list[tuple[Route, Job[Visit]]]
    # A parameter has its own edit. Any other tensor has one job, whose result goes in `slots`.
    edit: Edit | None
    slots: list[tuple[Branch, int]]

    def put(self, array: Any) -> None:
        """Replace the tensor in its modules, and in the graph, which would keep it alive."""
        self.visit.obj = array
        for branch, position in self.slots:
            _, store, key = branch.parts.slots[position]
            store[key] = branch.parts.children[position] = array  # type: ignore[index]


class _Chunk:
    def __init__(self, leaves: list[_Leaf], plan: Plan, irreversible: Irreversible) -> None:
        self.leaves, self._irreversible = leaves, irreversible
        pairs = [pair for leaf in leaves for pair in leaf.jobs]
        self._jobs, self._transfers = [job for _, job in pairs], plan.jobs.part(pairs)
        self.lossless = all(route.lossless for route, _ in pairs)
        self._mover = cast(Reversible, pairs[0][0].src)
        self._started = False
        self._freed: Freed | None = None

    def do(self) -> None:
        if not self.lossless:
            self._irreversible.hold_interrupts()
        self._transfers.run()
        with interrupts.held():
            self._started = True
            for leaf in self.leaves:
                if leaf.edit:
                    leaf.edit.do()
                else:
                    leaf.put(leaf.jobs[0][1].result)
            self._free_sources()
        if not all(route.cast for route, _ in self._transfers.all()):
            _trim_heap(0)

    def _free_sources(self) -> None:
        leaves, sources = self.leaves, [job.source for job in self._jobs]

        def names() -> list[str]:
            return [leaf.visit.name() for leaf in leaves]

        self._freed = Freed(self._mover, sources, self.lossless, names, self._irreversible)
        for job in self._jobs:
            job.source = None

    def undo(self) -> None:
        with interrupts.held():
            if self._freed:
                sources = self._freed.recover([job.result for job in self._jobs])
                if sources is None:
                    return
                for job, source in zip(self._jobs, sources):
                    job.source = source
            if self._started:
                for leaf in self.leaves:
                    if leaf.edit:
                        leaf.edit.undo()
                    else:
                        leaf.put(leaf.jobs[0][1].source)
            self._transfers.release()


def take(
    graph: Graph, plan: Plan, results: dict[Visit, Result], irreversible: Irreversible
) -> list[Edit]:
    """Take a big model's leaves out of `plan` and `results`, and return an edit for each chunk."""
    routes = [(route, jobs) for route, jobs in plan.jobs.all() if route.stays_in_one_memory]
    if sum(route.size(job.source) for route, jobs in routes for job in jobs) <= WHOLE:
        return []
    groups = _groups(graph, plan, results)
    if not _fits([leaf for group in groups for leaf in group]):
        return []  # It would fail midway. In one piece it fails with nothing changed.

    taken = {leaf.visit for group in groups for leaf in group}
    plan.jobs.drop(taken)
    plan.edits[:] = [edit for edit in plan.edits if edit.visit not in taken]
    for visit in taken:
        results.pop(visit, None)
    chunks = [
        _Chunk([leaf for group in batch for leaf in group], plan, irreversible)
        for batch, _ in batched(groups, _size, CHUNK)
    ]
    chunks.sort(key=lambda chunk: not chunk.lossless)  # What can't be undone goes last.
    return [Edit(chunk.do, chunk.undo, chunk.leaves[0].visit) for chunk in chunks]


def _size(leaves: list[_Leaf]) -> int:
    return sum(route.size(job.source) for leaf in leaves for route, job in leaf.jobs)


def _fits(leaves: list[_Leaf]) -> bool:
    """Return False if another device is known to lack room for what can't be moved back."""
    needs: dict[Route, int] = {}
    for leaf in leaves:
        for route, job in leaf.jobs:
            if route.leaving and not route.lossless:
                needs[route] = needs.get(route, 0) + route.size(job.source)
    for route in needs:
        free, _ = route.dst.driver.memory_info(route.target.place, route.target.handle)
        if free is not None and free < sum(needs.values()):
            return False
    return True


def _groups(graph: Graph, plan: Plan, results: dict[Visit, Result]) -> list[list[_Leaf]]:
    """Return the leaves that can change on their own, with those that share memory together."""
    jobs = plan.jobs.by_leaf()
    edits = {edit.visit: edit for edit in plan.edits}
    late = {edit.visit for edit in plan.last_edits}
    # Group leaves by storage. Those joined to None can't be chunked.
    memories: dict[Visit, list[Hashable]] = {}
    for visit in filter(jobs.__contains__, graph.leaves):
        memories[visit] = [
            cast(Reversible, route.src).memory_of(job.source) if route.stays_in_one_memory else None
            for route, job in jobs[visit]
        ]
        holders = [branch.kind for branch, _ in graph.parents[visit]]
        is_dense = results.get(visit) is jobs[visit][0][1]
        in_slots = is_dense and all(isinstance(kind, InPlace) for kind in holders)
        cached = any(isinstance(kind, InPlace) and kind.caches_arrays for kind in holders)
        if cached or visit in late or not (in_slots or visit in edits):
            memories[visit].append(None)
    return [
        [_Leaf(visit, jobs[visit], edits.get(visit), graph.parents[visit]) for visit in group]
        for group in sharing_groups(memories)
        if not any(None in memories[visit] for visit in group)
    ]
