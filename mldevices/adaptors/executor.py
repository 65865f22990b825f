"""Running a plan's batches, and the steps that any plan may have."""

from collections.abc import Collection, Iterable
from typing import Any

from mldevices.adaptors.journal import Journal
from mldevices.adaptors.plan import Batch, Edit, Job, Plan, Result, Step, by_route, start
from mldevices.adaptors.transfer import pending
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import Custom, InPlace
from mldevices.adaptors.walk.rebuild import Made, Slot, new_root, rebuild
from mldevices.interrupts import raise_if_interrupt


def execute(batches: Iterable[Batch], journal: Journal) -> None:
    for jobs, steps in batches:
        if jobs:
            journal.on_failure(_release, jobs)
            _transfer(jobs)
        for step in steps:
            step.run(journal)


def _transfer(jobs: list[Job]) -> None:
    for alike in by_route(jobs).values():
        _start_or_explain(alike)
    try:
        pending.finish()
    except Exception as error:  # A GPU reports earlier kernels' faults to whoever waits.
        raise alike[0].explain(error)


def _start_or_explain(jobs: list[Job]) -> None:
    try:
        return start(jobs)
    except Exception as error:
        raise_if_interrupt(error)
        if len(jobs) == 1:
            raise jobs[0].explain(error)
    # One at a time, to learn which leaf fails. If none does, memory was only tight.
    for job in jobs:
        try:
            pending.finish()
            start([job])
        except Exception as error:
            raise job.explain(error)


def _release(jobs: list[Job]) -> None:
    """A traceback keeps the plan, which must not keep the device's memory."""
    pending.abandon()
    for job in jobs:
        job.result = None


class Rebuild(Step):
    """Makes each leaf's result, copies the containers above those, and puts them into models.

    The containers in `also` are copied even if nothing in them has changed.
    """

    def __init__(
        self, graph: Graph, results: dict[Visit, Result], also: Collection[Visit] = ()
    ) -> None:
        self._graph, self._results, self._also = graph, results, also
        self._made: Made = {}

    def run(self, journal: Journal) -> None:
        made = self._made
        journal.on_failure(made.clear)
        for visit, result in self._results.items():
            try:
                made[visit] = result()
            except Exception as error:
                is_users = isinstance(visit.kind, Custom)
                raise visit.blame(error) if is_users else visit.failure(error)
            if made[visit] is visit.obj:
                del made[visit]
        for slot, visit in rebuild(self._graph, made, self._also) if made or self._also else ():
            _Put(slot, visit, made).run(journal)

    def root(self) -> Any:
        """Return the moved structure, once the step has run."""
        return new_root(self._graph, self._made)


class _Put(Edit):
    def __init__(self, slot: Slot, visit: Visit, made: Made) -> None:
        self._slot, self.visit, self._made = slot, visit, made

    def do(self) -> None:
        self._slot.put(self._made[self.visit])

    def undo(self) -> None:
        self._slot.put(self.visit.obj)


class Edits(Step):
    """Edits leaves in place. A model that `caches_arrays` is then given its arrays again."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._edits = plan.edits + plan.last_edits
        self._cached = [
            (Slot(branch, position), child.obj)
            for branch in (graph.branches if self._edits else ())
            if isinstance(branch.kind, InPlace) and branch.kind.caches_arrays
            for position, child in graph.edges[branch]
            if not (child in plan.results or isinstance(child, Branch))
        ]

    def run(self, journal: Journal) -> None:
        journal.on_failure(self._give_again)
        for edit in self._edits:
            edit.run(journal)
        self._give_again()

    def _give_again(self) -> None:
        for slot, array in self._cached:
            slot.put(array)


class AfterMove(Step):
    """Lets each model in which something has changed finish off."""

    def __init__(self, changed: Iterable[Visit]) -> None:
        self._changed = changed

    def run(self, journal: Journal) -> None:
        for visit in self._changed:
            if isinstance(visit.kind, InPlace):
                visit.kind.after_move(visit.obj)
