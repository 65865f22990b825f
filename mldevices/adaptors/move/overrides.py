"""Containers that move themselves, as a module with its own `_apply` does.

They go first. The move then looks again, and does what they have left.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.arrays.plan import Plan, Request
from mldevices.adaptors.move.chunks import Losses
from mldevices.adaptors.move.device_attributes import Change, change_by
from mldevices.adaptors.move.planning import Requests, tied_to
from mldevices.adaptors.walk.collect import Branch, Graph, Visit, below
from mldevices.adaptors.walk.kinds import Edited, Rule
from mldevices.errors import DeviceError, summarize


class SelfMoving(Edited):
    def has_own_way(self, obj: Any) -> bool:
        raise NotImplementedError

    def members(self, obj: Any) -> list[Any]:
        """Return `obj` and the containers that its own way reaches."""
        raise NotImplementedError

    def move_itself(self, obj: Any, turn: "Turn") -> None:
        raise NotImplementedError


class Turn:
    """What own ways are given, and what they report."""

    def __init__(self, requests: Requests, undoing: ExitStack, losses: Losses) -> None:
        self._requests, self.losses = requests, losses
        self.on_failure: Callable[..., Any] = undoing.callback
        self.branch: Branch
        # By id: the rule for each array or container that is as its owner wants it, and itself.
        self.settled: dict[int, tuple[Rule, Any]] = {}
        # By id: each array that was converted, and what it became.
        self.converted: dict[int, tuple[Any, Any]] = {}
        # By id: each array that an own way made and may have noted, and the one it stands for.
        self.stand_ins: dict[int, tuple[Any, Any]] = {}
        # For each change, the containers that hold arrays which had it.
        self.changes: dict[Change, dict[int, Any]] = {}

    @property
    def is_nested(self) -> bool:
        """Whether the container whose turn it is was found inside another of its sort."""
        return self.branch.parent is not None and isinstance(self.branch.parent.kind, SelfMoving)

    def request(self, x: Any) -> Request | None:
        """Return what is asked of an array, or None if it is to stay."""
        visit = self._requests.graph.visits.get(id(x))
        dev, dtype = self._requests.choice(visit) if visit else self._requests.usual
        return None if dev is None else Request(dev._target, dtype)

    def name(self, x: Any) -> str:
        return self._requests.graph.visits.get(id(x), self.branch).name()

    def knows(self, x: Any) -> bool:
        return id(x) in self._requests.graph.visits

    def convert(self, kind: Array, x: Any, request: Request, known_as: Any) -> Any:
        """Transfer one array at once."""
        plan, visits = Plan(self._requests.dev.adaptor.strict), self._requests.graph.visits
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
    """Return the outermost containers that have their own way."""
    found = [
        b for b in graph.branches if isinstance(b.kind, SelfMoving) and b.kind.has_own_way(b.obj)
    ]
    inner = {
        id(member)
        for branch in found
        if isinstance(branch.kind, SelfMoving)
        for member in branch.kind.members(branch.obj)[1:]
    }
    return [branch for branch in found if id(branch.obj) not in inner]


def run(requests: Requests, branches: list[Branch], undoing: ExitStack, losses: Losses) -> Turn:
    # An own way may do what can't be undone, so what the rest would refuse is refused first.
    theirs, trial = below(branches), Plan(dry=True)
    for visit in requests.graph.leaves:
        if visit not in theirs:
            requests.plan_leaf(trial, visit)
    turn = Turn(requests, undoing, losses)
    for turn.branch in branches:
        try:
            assert isinstance(turn.branch.kind, SelfMoving)
            turn.branch.kind.move_itself(turn.branch.obj, turn)
        except DeviceError:
            raise
        except Exception as error:
            name = type(turn.branch.obj).__name__
            raise turn.branch.fault(
                f"({name}) has its own way to move, which failed: {summarize(error)}. "
                "Leave it out with skip=.",
                error,
            )
    return turn


def settle(graph: Graph, turn: Turn) -> dict[Visit, Any]:
    """Mark in a new graph what own ways have done. Return other paths' results for their arrays."""
    for key, (rule, _) in turn.settled.items():
        if visit := graph.visits.get(key):
            for reached in below([visit], into_edited=False):
                reached.rule = rule
    made = {
        visit: new
        for key, (old, new) in turn.converted.items()
        if new is not old and (visit := graph.visits.get(key)) and not visit.rule.settled
        if id(new) in graph.visits
    }
    visits = graph.visits
    return made | {visits[key]: real for key, (_, real) in turn.stand_ins.items() if key in visits}
