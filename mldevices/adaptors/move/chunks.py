"""A big model changes a chunk at a time, where its old and new tensors would share one memory.

Each chunk is one edit, made after all that can be refused has been. It frees its sources, so
undoing it means moving back. A narrowing cast can't be undone; see `Irreversible`.
"""

import ctypes
import os
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import Any, NamedTuple, TypeVar, cast

from mldevices import interrupts
from mldevices.adaptors.arrays.kinds import dense_parts
from mldevices.adaptors.arrays.plan import Plan, Result
from mldevices.adaptors.transfer.jobs import NOTHING_MOVED, Job
from mldevices.adaptors.transfer.mover import Reversible
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.collect import Branch, Graph, Visit
from mldevices.adaptors.walk.commit import Edit
from mldevices.adaptors.walk.kinds import InPlace
from mldevices.errors import DeviceError

T = TypeVar("T")
# A move whose results are no larger than this is made in one piece.
WHOLE = 60 << 20
CHUNK = 16 << 20
# glibc keeps freed blocks of up to 32 MiB, and can't use one for an aligned block of its size.
_trim_heap = getattr(ctypes.CDLL(None) if os.name == "posix" else None, "malloc_trim", int)


class Irreversible(ExitStack):
    """What a move has changed for good. It holds Ctrl-C back, and adds to the move's error."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self._holding = False

    def expect(self) -> None:
        if not self._holding:
            self._holding = True
            self.enter_context(interrupts.held())

    def __exit__(self, cls: Any, error: BaseException | None, trace: TracebackType | None) -> Any:
        if error and self.names:
            note = (
                f"These {len(self.names)} tensors had changed and can't be put back; all others "
                f"are as they were, and the same move again finishes it: {', '.join(self.names)}."
            )
            if isinstance(error, DeviceError):
                error.args = (f"{str(error).replace(NOTHING_MOVED, '')} {note}",)
            else:
                error.add_note(note)
        return super().__exit__(cls, error, trace)


class _Leaf(NamedTuple):
    visit: Visit
    jobs: list[tuple[Route, Job]]
    # A parameter's own edit; or else the slots that take the result of its one job.
    edit: Edit | None
    slots: list[tuple[Branch, int]]


class _Chunk:
    def __init__(self, leaves: list[_Leaf], plan: Plan, irreversible: Irreversible) -> None:
        self._leaves, self._irreversible = leaves, irreversible
        pairs = [pair for leaf in leaves for pair in leaf.jobs]
        self._jobs, self._transfers = [job for _, job in pairs], plan.jobs.like(pairs)
        self.lossless = all(route.lossless for route, _ in pairs)
        self._mover = cast(Reversible, pairs[0][0].src)
        self._started = False
        self._remake: Callable[[list[Any]], list[Any]] | None = None

    def do(self) -> None:
        if not self.lossless:
            self._irreversible.expect()
        self._transfers.run()
        with interrupts.held():
            self._started = True
            for leaf in self._leaves:
                leaf.edit.do() if leaf.edit else _put(leaf, leaf.jobs[0][1].result)
            self._remake = self._mover.make_undo([job.source for job in self._jobs])
            for job in self._jobs:
                job.source = None
        if not all(route.cast for route, _ in self._transfers.all()):
            _trim_heap(0)

    def undo(self) -> None:
        with interrupts.held():
            if self._remake and not self._recover(self._remake):
                self._irreversible.names[:0] = [leaf.visit.name() for leaf in self._leaves]
                return
            if self._started:
                for leaf in self._leaves:
                    leaf.edit.undo() if leaf.edit else _put(leaf, leaf.jobs[0][1].source)
            self._transfers.release()

    def _recover(self, make_undo: Callable[[list[Any]], list[Any]]) -> bool:
        try:
            sources = make_undo([job.result for job in self._jobs]) if self.lossless else []
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            return False
        for job, source in zip(self._jobs, sources):
            job.source = source
        return self.lossless


def _put(leaf: _Leaf, array: Any) -> None:
    """Replace an array in its owners, and in the walk's own records, which would keep it."""
    leaf.visit.obj = array
    for branch, position in leaf.slots:
        _, store, key = branch.parts.notes[position]
        store[key] = branch.parts.children[position] = array  # type: ignore[index]


def take(
    graph: Graph, plan: Plan, results: dict[Visit, Result], irreversible: Irreversible
) -> list[Edit]:
    """Take a big model's leaves out of `plan` and `results`, and return an edit for each chunk."""
    routes = [(route, jobs) for route, jobs in plan.jobs.all() if route.stays_in_one_memory]
    if sum(route.size(job.source) for route, jobs in routes for job in jobs) <= WHOLE:
        return []
    groups = _groups(graph, plan, results)
    needs: dict[Any, int] = {}
    for route, job in (pair for group in groups for leaf in group for pair in leaf.jobs):
        if route.leaving and not route.lossless:
            needs[route] = needs.get(route, 0) + route.size(job.source)
    for route in needs:
        free, _ = route.dst.driver.memory_info(route.target.place, route.target.handle)
        if free is not None and free < sum(needs.values()):
            return []  # It would fail midway. In one piece it fails with nothing changed.
    taken = {leaf.visit for group in groups for leaf in group}
    plan.jobs.drop(taken)
    plan.edits[:] = [edit for edit in plan.edits if edit.visit not in taken]
    for visit in taken:
        results.pop(visit, None)
    sizes = [sum(r.size(job.source) for leaf in group for r, job in leaf.jobs) for group in groups]
    chunks = [
        (_Chunk(leaves, plan, irreversible), leaves[0].visit)
        for leaves, _ in _filled(zip(groups, sizes), CHUNK)
    ]
    chunks.sort(key=lambda pair: not pair[0].lossless)
    return [Edit(chunk.do, chunk.undo, visit) for chunk, visit in chunks]


def _filled(groups: Iterable[tuple[list[T], int]], limit: int) -> Iterator[tuple[list[T], int]]:
    """Join groups, which come with their bytes, into chunks."""
    members: list[T] = []
    total = 0
    for group, size in groups:
        if members and total + size > limit:
            yield members, total
            members, total = [], 0
        members += group
        total += size
    if members:
        yield members, total


def _groups(graph: Graph, plan: Plan, results: dict[Visit, Result]) -> list[list[_Leaf]]:
    """Return the leaves that can change on their own, with those that share memory together."""
    jobs: dict[Visit, list[tuple[Route, Job]]] = {}
    for route, members in plan.jobs.all():
        for job in members:
            jobs.setdefault(job.token, []).append((route, job))
    slots: dict[Visit, list[tuple[Branch, int]]] = {}
    for branch in (graph.top, *graph.branches):
        for position, child in branch.edges:
            slots.setdefault(child, []).append((branch, position))
    edits = {edit.visit: edit for edit in plan.edits}
    late = {edit.visit for edit in plan.last_edits}
    # Group leaves by storage. Those joined to None can't be chunked.
    roots: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (above := roots.get(key, key)) != key:
            roots[key] = key = roots.get(above, above)
        return key

    for visit, own in jobs.items():
        holders = [branch.kind for branch, _ in slots[visit]]
        in_slots = results.get(visit) is own[0][1] and all(isinstance(k, InPlace) for k in holders)
        tied = any(isinstance(kind, InPlace) and kind.caches_arrays for kind in holders)
        keys = [
            cast(Reversible, route.src).memory_of(job.source) if route.stays_in_one_memory else None
            for route, job in own
        ]
        if tied or visit in late or not (in_slots or visit in edits):
            keys.append(None)
        for key in keys:
            roots[root(key)] = root(visit)
    groups: dict[Hashable, list[_Leaf]] = {}
    for visit in filter(jobs.__contains__, graph.leaves):
        if root(visit) != root(None):
            leaf = _Leaf(visit, jobs[visit], edits.get(visit), slots[visit])
            groups.setdefault(root(visit), []).append(leaf)
    return list(groups.values())


def batches(leaves: list[Visit], limit: int) -> Iterator[tuple[list[Visit], int]]:
    """Yield leaves in batches, with their bytes. Those that share memory stay together."""
    groups: dict[Hashable, tuple[list[Visit], int]] = {}
    for visit in leaves:
        spans = [span for mover, x in dense_parts(visit.kind, visit.obj) for span in mover.spans(x)]
        key = spans[0][0] if spans else visit
        members, size = groups.get(key, ([], 0))
        members.append(visit)
        groups[key] = members, max(size, sum(high - low for _, low, high in spans))
    return _filled(groups.values(), limit)
