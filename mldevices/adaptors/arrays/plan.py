"""Step two of a move: each leaf says which dense arrays must travel, and how it is made of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.jobs import Jobs
from mldevices.adaptors.transfer.mover import Mover, OwnDtypes
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.collect import Visit
from mldevices.adaptors.walk.commit import Edit
from mldevices.adaptors.walk.kinds import Kind, Leaf
from mldevices.adaptors.walk.registry import Kinds
from mldevices.devices.hardware.places import HOST, Target
from mldevices.errors import warn

# Gives a leaf's result, once the transfers have run.
Result = Callable[[], Any]


class Request(NamedTuple):
    """What is wanted of one array."""

    target: Target
    # None, "preserve" or the name of a float type.
    dtype: str | None = None
    # Whether the result must not share memory with the source, even if nothing changes.
    copy: bool = False
    # Whether it belongs to a container that is edited.
    owned: bool = False
    keeps_graph: bool = False
    # Whether it was just read from a file, so that no gradient is owed to it.
    loaded: bool = False

    def into(self, library: str) -> Request:
        return self._replace(target=self.target._replace(library=library))


class Movable(Leaf):
    """The kind of a leaf that can say which transfers it needs."""

    def refine(self, x: Any, owned: bool = False) -> Kind:
        """Return the kind of this one object, where its type doesn't decide that."""
        return self

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        """Add the transfers that `x` needs to `plan`. Return None if `x` is its own result."""
        raise NotImplementedError


class Plan:
    """The transfers and edits of one move. A `dry` one will not be run, and copies nothing."""

    def __init__(self, strict: bool = False, dry: bool = False) -> None:
        self.dry = dry
        # The leaf that is being planned.
        self.visit: Visit
        self.jobs = Jobs(Visit.name, strict)
        self.edits: list[Edit] = []
        # Edits to results that depend on the other edits.
        self.last_edits: list[Edit] = []
        # What the user is to be told, of the first leaf that it is true of.
        self.warnings: dict[str, Visit] = {}
        # What a library does once in a move, and has done.
        self.done: set[object] = set()
        self._kinds = Kinds()

    def warn_once(self, message: str) -> None:
        self.warnings.setdefault(message, self.visit)

    def check(self) -> None:
        """Give the warnings, and refuse the casts that would lose a value."""
        for message, visit in self.warnings.items():
            warn(f"{visit.name()} {message}")
        self.jobs.check()

    def route(self, mover: Mover, x: Any, request: Request) -> Route:
        return self.jobs.route(mover, x, request.target, request.dtype, request.copy)

    def add(self, x: Any, request: Request) -> Result:
        """Plan one part of a larger leaf."""
        kind = self._kinds[type(x)]
        kind = kind.refine(x) if isinstance(kind, Movable) else kind
        return (isinstance(kind, Movable) and kind.plan(x, request, self)) or (lambda: x)

    def add_dense(self, mover: Mover, x: Any, request: Request) -> Result | None:
        route = self.route(mover, x, request)
        if route.result is not None or self.dry:
            return None if route.idle else self.jobs.add(route, x, self.visit)
        from mldevices.adaptors.wrappers import RawArray  # It is slow to import, and seldom needed.

        words, dtype = (
            (mover.to_words(x), route.dtype) if isinstance(mover, OwnDtypes) else (x, x.dtype)
        )
        (plain,) = mover.export([words], route.leaving)
        data = host.as_bytes(plain).reshape(*x.shape, -1 if x.size else plain.itemsize)
        moved = self.add(data, request.into(route.dst.name))
        return lambda: RawArray(moved(), dtype)

    def fetch(self, arrays: list[Any]) -> list[Any]:
        """Return `arrays` in NumPy at once, for a leaf that must be reshaped on the host."""
        side = Plan()
        side.visit = self.visit
        results = [side.add(x, Request(Target(HOST, library="numpy"))) for x in arrays]
        side.jobs.run_bare()
        return [result() for result in results]

    def release(self) -> None:
        """Drop all that was transferred, so that a traceback doesn't keep it on the device."""
        self.jobs.release()
        self.edits.clear()
        self.last_edits.clear()
