"""Modules that override `to` or `_apply`.

Their overrides run first. The move then collects again, and does what they have left.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.arrays.plan import Plan, Request
from mldevices.adaptors.move.device_attributes import Change, change_by
from mldevices.adaptors.move.planning import Planner, tied_to
from mldevices.adaptors.move.undo import Irreversible
from mldevices.adaptors.walk.collect import Branch, Graph, Visit, below
from mldevices.adaptors.walk.kinds import Constraint, InPlace
from mldevices.errors import DeviceError, summarize


class Overridable(InPlace):
    def has_overrides(self, obj: Any) -> bool:
        raise NotImplementedError

    def members(self, obj: Any) -> list[Any]:
        """Return `obj` and the submodules that its overrides reach."""
        raise NotImplementedError

    def run_overrides(self, obj: Any, run: "OverrideRun") -> None:
        raise NotImplementedError


class OverrideRun:
    """One move, as its overrides see it: what is asked of each array, and what they did."""

    def __init__(self, planner: Planner, undoing: ExitStack, irreversible: Irreversible) -> None:
        self._planner, self.irreversible = planner, irreversible
        self.on_failure: Callable[..., Any] = undoing.callback
        # The outermost modules that have overrides, and the one that is running.
        self.modules: list[Branch] = []
        self.branch: Branch
        # By id: each array or container that the move must now leave alone, with its constraint.
        self.overridden: dict[int, tuple[Constraint, Any]] = {}
        # By id: each array that was converted, and what it became.
        self.converted: dict[int, tuple[Any, Any]] = {}
        # By id: each temporary array that an override may have stored, and the real one.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        # For each change of place or dtype: by id, the modules whose arrays it was made to.
        self.changes: dict[Change, dict[int, Any]] = {}

    @property
    def is_nested(self) -> bool:
        """Whether the module that is running is a submodule, whose `to` torch would not call."""
        return self.branch.parent is not None and isinstance(self.branch.parent.kind, Overridable)

    def request(self, x: Any) -> Request | None:
        """Return what is asked of an array, or None if it is to stay."""
        visit = self._planner.graph.visits.get(id(x))
        dev, dtype = self._planner.target_of(visit) if visit else self._planner.usual
        return None if dev is None else Request(dev._target, dtype)

    def names(self, xs: list[Any]) -> list[str]:
        return [self._planner.graph.visits.get(id(x), self.branch).name() for x in xs]

    def knows(self, x: Any) -> bool:
        return id(x) in self._planner.graph.visits

    def convert(self, kind: Array, x: Any, request: Request, known_as: Any) -> Any:
        """Transfer one array at once."""
        plan, visits = Plan(self._planner.dev.adaptor.strict), self._planner.graph.visits
        plan.visit = visit = visits.get(id(known_as), self.branch)
        try:
            result = kind.plan(x, tied_to(self.branch.library or "", kind, x, request), plan)
        except DeviceError as error:
            raise visit.blame(error)
        plan.jobs.check()
        plan.jobs.run()
        if known_as is not None and visit.parent:
            for route, jobs in plan.jobs.all():
                holder = visit.parent.obj
                self.changes.setdefault(change_by(route, jobs[0].source), {})[id(holder)] = holder
        return result() if result else x


def find(graph: Graph) -> list[Branch]:
    """Return the outermost modules that have overrides."""
    found = [
        b for b in graph.branches if isinstance(b.kind, Overridable) and b.kind.has_overrides(b.obj)
    ]
    inner = {
        id(member)
        for branch in found
        if isinstance(branch.kind, Overridable)
        for member in branch.kind.members(branch.obj)[1:]
    }
    return [branch for branch in found if id(branch.obj) not in inner]


def run_all(
    planner: Planner, branches: list[Branch], undoing: ExitStack, irreversible: Irreversible
) -> OverrideRun:
    # An override may do what can't be undone, so what the rest would refuse is refused first.
    theirs, trial = below(branches), Plan(dry=True)
    for visit in planner.graph.leaves:
        if visit not in theirs:
            planner.plan_leaf(trial, visit)
    run = OverrideRun(planner, undoing, irreversible)
    undoing.callback(run.converted.clear)  # A traceback must not keep the device's memory.
    run.modules = branches
    for run.branch in branches:
        try:
            assert isinstance(run.branch.kind, Overridable)
            run.branch.kind.run_overrides(run.branch.obj, run)
        except DeviceError:
            raise
        except Exception as error:
            name = type(run.branch.obj).__name__
            raise run.branch.fault(
                f"({name}) has its own way to move, which failed: {summarize(error)}. "
                "Leave it out with skip=.",
                error,
            )
    return run


class Done(NamedTuple):
    """What the overrides have done, in terms of the graph that was collected after them."""

    # The results for other paths to arrays that they replaced, such as a list that holds a buffer.
    made: dict[Visit, Any]
    changes: list[tuple[Change, list[Visit]]]


def settle(graph: Graph, run: OverrideRun) -> Done:
    """Mark in a new graph the arrays that the move must now leave alone."""
    visits = graph.visits
    for visit in below(visits[id(b.obj)] for b in run.modules if id(b.obj) in visits):
        if isinstance(visit.kind, Array) and not run.knows(visit.obj):  # An override made it.
            visit.constraint = visit.constraint._replace(overridden=True)
    for key, (constraint, _) in run.overridden.items():
        if key in visits:
            for reached in below([visits[key]], into_models=False):
                reached.constraint = constraint
    made = {}
    for key, (old, new) in run.converted.items():
        if new is not old and key in visits and id(new) in visits:
            if not visits[key].constraint.overridden:
                made[visits[key]] = new
    made |= {visits[key]: real for key, (_, real) in run.stand_ins.items() if key in visits}
    changes = [
        (change, [visits[key] for key in modules if key in visits])
        for change, modules in run.changes.items()
    ]
    return Done(made, changes)
