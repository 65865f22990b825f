"""Modules that override `to` or `_apply`.

Their overrides run first. The move then walks again, and does what they have left.
"""

import threading
from collections.abc import Callable
from typing import Any

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.attributes import Change, Changes, changes_of
from mldevices.adaptors.executor import Rebuild, execute
from mldevices.adaptors.journal import Journal
from mldevices.adaptors.plan import Batch, Plan, Request
from mldevices.adaptors.planner import LeafTarget, Planner, may_cast, tied_to
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import Constraint, InPlace, Path, steps
from mldevices.errors import DeviceError, summarize


class Overridable(InPlace):
    def has_overrides(self, obj: object) -> bool:
        raise NotImplementedError

    def members(self, obj: object) -> list[Any]:
        """Return `obj` and the submodules that its overrides reach."""
        raise NotImplementedError

    def run_overrides(self, obj: object, run: "OverrideRun") -> None:
        raise NotImplementedError


class OverrideRun:
    """One move, as its overrides see it: what is asked of each array, and what they did."""

    def __init__(self, planner: Planner, journal: Journal, outer: "OverrideRun | None") -> None:
        self._planner, self.graph, self.journal = planner, planner.graph, journal
        # The outermost modules that have overrides, and the one that is running.
        self.modules: list[Branch] = []
        self.branch: Branch
        # The modules whose overrides have been called and have not returned.
        self.calling: list[Any] = list(outer.calling) if outer else []
        # The dtype that the innermost of them was passed.
        self.passed_dtype: str | None = None
        # Whether our own code is running, and not an override's.
        self.is_paused = False
        # What each library keeps for the length of the run, and does at its end.
        self.finishers: dict[str, Callable[[], None]] = {}
        # By id: each array or container that the move must now leave alone, with its constraint.
        self.overridden: dict[int, tuple[Constraint, Any]] = {}
        # By id: each array that was converted, and what it became.
        self.converted: dict[int, tuple[Any, Any]] = {}
        # The ids of converted arrays that the move replaces even if no override stores their
        # results. A tensor that shares memory with a converted one would otherwise lose its tie.
        self.must_replace: set[int] = set()
        # The ids of the arrays that overrides were given back as they were, for the move to finish.
        self.deferred: set[int] = set()
        # By id: each temporary array that an override may have stored, and the real one.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        # The same for the casts of integers, which stand in only where their sources were.
        self.cast_integers: dict[int, tuple[Any, Any, Any]] = {}
        # For each change of place or dtype: by id, the modules whose arrays it was made to.
        self._changes: dict[Change, dict[int, Any]] = {}

    @property
    def is_nested(self) -> bool:
        """Whether the module that is running is a submodule, whose `to` torch would not call."""
        return self.branch.parent is not None and isinstance(self.branch.parent.kind, Overridable)

    def request(self, x: object) -> Request | None:
        """Return what is asked of an array, or None if it is to stay."""
        visit = self.graph.visits.get(id(x))
        dev, dtype = self._planner.target_of(visit) if visit else self._planner.usual
        return None if dev is None else Request(dev._target, dtype)

    def within(self, module: object, request: Request | None) -> Request | None:
        """Return `request` without a cast that `module` forbids for all its arrays."""
        visit = self.graph.visits.get(id(module))
        if request and request.dtype and visit and not may_cast(visit.constraint, request.dtype):
            return request._replace(dtype=None)
        return request

    def limit(self, x: object, asked: LeafTarget) -> LeafTarget:
        """Keep a move that an override makes with the pipe from undoing this one's options."""
        visit = self.graph.visits.get(id(x))
        if visit is None or asked.dev is None:
            return asked
        dev, dtype = self._planner.target_of(visit)
        return LeafTarget(
            dev and asked.dev, dtype if asked.dtype == self.passed_dtype else asked.dtype
        )

    def name(self, x: object) -> str:
        return self.graph.visits.get(id(x), self.branch).name()

    def knows(self, x: object) -> bool:
        return id(x) in self.graph.visits

    def defer(self, x: object) -> None:
        """Have the overrides get `x` back as it is, since the move will edit it in place."""
        self.converted[id(x)] = x, x
        self.deferred.add(id(x))

    def convert(self, arrays: list[tuple[Array, Any, Request, Any]]) -> list[Any]:
        """Transfer arrays at once. Each has its kind, its request, and the leaf that it is for."""
        plan, results = Plan(self._planner.dev.adaptor.strict), []
        for kind, x, request, known_as in arrays:
            plan.visit = self.graph.visits.get(id(known_as), self.branch)
            try:
                results.append(
                    kind.plan(x, tied_to(self.branch.library or "", kind, x, request), plan)
                )
            except DeviceError as error:
                raise plan.visit.blame(error)
        plan.check()
        with Journal() as journal:  # The move's own would keep the sources alive.
            execute([Batch(plan.jobs, [])], journal)
        for change, visits in changes_of(plan.jobs):
            known = [visit for visit in visits if visit is not self.branch]
            above = self.graph.above(known, Branch.holds_strongly)
            self._changes.setdefault(change, {}).update((id(b.obj), b.obj) for b in above)
        return [result() if result else x for result, (_, x, _, _) in zip(results, arrays)]

    def changes_in(self, graph: Graph) -> Changes:
        return [
            (change, [graph.visits[key] for key in holders if key in graph.visits])
            for change, holders in self._changes.items()
        ]

    def forget(self) -> None:
        """A traceback must not keep the device's memory."""
        for table in (self.converted, self.stand_ins, self.cast_integers, self.finishers):
            table.clear()


class _Thread(threading.local):
    run: OverrideRun | None = None


_thread = _Thread()


class Pause:
    """Gives the run in which an override has started this move, if any, and pauses it meanwhile."""

    def __enter__(self) -> OverrideRun | None:
        self._run = run = _thread.run
        if run:
            self._was_paused, run.is_paused, _thread.run = run.is_paused, True, None
        return run

    def __exit__(self, *error: object) -> None:
        if self._run:
            self._run.is_paused, _thread.run = self._was_paused, self._run


def find(graph: Graph, outer: OverrideRun | None = None) -> list[Branch]:
    """Return the outermost modules that have overrides, but not one that is piping itself."""
    if not any(kind.has_own_to(cls) for cls, kind in graph.kinds.items()):
        return []
    calling = set(map(id, outer.calling if outer else ()))
    found = [
        (branch, branch.kind)
        for branch in graph.branches
        if isinstance(branch.kind, Overridable) and branch.kind.has_overrides(branch.obj)
        if id(branch.obj) not in calling
    ]
    inner = {id(member) for branch, kind in found for member in kind.members(branch.obj)[1:]}
    return [branch for branch, _ in found if id(branch.obj) not in inner]


def run_all(
    planner: Planner, journal: Journal, outer: OverrideRun | None
) -> tuple[Planner, Changes]:
    """Run the overrides. Return the structure as they leave it, and what they did to its arrays."""
    branches = find(planner.graph, outer)
    if not branches:
        return planner, []
    # An override may do what can't be undone, so what the rest would refuse is refused first.
    theirs, trial = planner.graph.below(branches), Plan(dry=True)
    for visit in planner.graph.leaves:
        if visit not in theirs:
            planner.plan_leaves(trial, [visit])
    del trial  # It would keep the sources alive.
    run = OverrideRun(planner, journal, outer)
    journal.on_failure(run.forget)
    run.modules = branches
    try:
        _thread.run = run
        for run.branch in branches:
            _run_one(run)
    finally:
        _thread.run = None
    for finish in run.finishers.values():
        finish()
    planner = _settle(planner, run)
    return planner, run.changes_in(planner.graph)


def _run_one(run: OverrideRun) -> None:
    branch = run.branch
    assert isinstance(branch.kind, Overridable)
    try:
        branch.kind.run_overrides(branch.obj, run)
    except DeviceError:
        raise
    except Exception as error:
        raise branch.fault(
            f"({type(branch.obj).__name__}) has its own way to move, which failed: "
            f"{summarize(error)}. Leave it out with skip=.",
            error,
        )


def _settle(planner: Planner, run: OverrideRun) -> Planner:
    """Put the real results in their places, walk again, and mark what must now be left alone."""
    planner = planner.again(planner.root)
    _mark(planner.graph, run)
    made = _replacements(planner.graph, run)
    if not made:
        return planner
    plan = Plan()
    for visit, new in made.items():
        run.overridden.setdefault(id(new), (Constraint(overridden=True), new))
        plan.replace(visit, new)
    rebuild = Rebuild(planner.graph, plan.results)
    execute([Batch([], [rebuild])], run.journal)
    planner = planner.again(rebuild.root())
    _mark(planner.graph, run)
    return planner


def _mark(graph: Graph, run: OverrideRun) -> None:
    visits, graph.is_constrained = graph.visits, True
    for visit in graph.below(visits[id(b.obj)] for b in run.modules if id(b.obj) in visits):
        if isinstance(visit.kind, Array) and not run.knows(visit.obj):  # An override made it.
            visit.constraint = visit.constraint._replace(overridden=True)
    for key, (constraint, _) in run.overridden.items():
        if key in visits:
            for reached in graph.below([visits[key]], into_models=False):
                if id(reached.obj) not in run.deferred:
                    reached.constraint = constraint


def _replacements(graph: Graph, run: OverrideRun) -> dict[Visit, Any]:
    visits, made = graph.visits, {}
    # Other paths to an array that was replaced, such as a list that holds a buffer.
    for key, (old, new) in run.converted.items():
        if new is not old and key in visits and (id(new) in visits or key in run.must_replace):
            if not visits[key].constraint.overridden:
                made[visits[key]] = new
    made |= {visits[key]: real for key, (_, real) in run.stand_ins.items() if key in visits}
    for key, (_, source, real) in run.cast_integers.items():
        if key in visits and _paths(graph, visits[key]) & _paths(
            run.graph, run.graph.visits[id(source)]
        ):
            made[visits[key]] = real
    return made


def _paths(graph: Graph, visit: Visit) -> set[Path]:
    return {(*parent.path(), *steps(parent.parts.keys[i])) for parent, i in graph.holders(visit)}
