"""Step two of a move: each leaf says which dense arrays must travel, and how it is made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.jobs import Jobs
from mldevices.adaptors.transfer.mover import Mover, OwnDtypes
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.classify import package_module
from mldevices.adaptors.walk.collect import Visit
from mldevices.adaptors.walk.commit import Edit
from mldevices.adaptors.walk.kinds import Kind, Leaf
from mldevices.adaptors.walk.registry import Kinds
from mldevices.devices.hardware.places import HOST, Place, Target
from mldevices.errors import LeafError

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


class Likeness(NamedTuple):
    library: str
    place: Place
    handle: Any
    manner: Any
    dtype: str


class Array(Leaf):
    """The kind of an array of any sort."""

    def refine(self, x: Any, owned: bool = False) -> Kind:
        """Return the kind of this one object, where its type doesn't decide that."""
        return self

    def carrier(self, x: Any) -> tuple[Mover, Any]:
        """Return a dense array with the library and place of `x`, copying nothing."""
        raise NotImplementedError

    def library_of(self, x: Any) -> str:
        return self.carrier(x)[0].name

    def carriers(self, x: Any) -> list[tuple[Mover, Any]]:
        """Return all the dense arrays that `x` is made of."""
        return [self.carrier(x)]

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        """Add the transfers that `x` needs to `plan`. Return None if `x` is its own result."""
        raise NotImplementedError

    def locate(self, x: Any) -> tuple[str, Place, Any]:
        """Return the library, the place and the device's handle."""
        mover, array = self.carrier(x)
        return mover.name, mover.place(array), mover.handle(array)

    def alias(self, x: Any, made: dict[int, Any]) -> Any:
        """Return what a copy of a model holds for `x`: another like it, if a move edits it."""
        return x

    def likeness(self, x: Any) -> Likeness:
        """Return what data must be like, to be combined with `x`."""
        mover, array = self.carrier(x)
        return Likeness(mover.name, *mover.likeness(array), mover.dtype(array))

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        """Return the dtype, the shape and the bytes."""
        mover, array = self.carrier(x)
        return mover.summary(array)


def dense_parts(kind: Kind, x: Any) -> list[tuple[Mover, Any]]:
    """Return the dense arrays that a leaf is made of: none, if it is not an array."""
    kind = kind.refine(x) if isinstance(kind, Array) else kind
    return kind.carriers(x) if isinstance(kind, Array) else []


class Abstract(Kind):
    """It stands for an array that doesn't exist yet, and takes the place and dtype of one."""

    reason = "the description of an array, which a move updates"

    def move(self, x: Any, request: Request) -> Any:
        raise NotImplementedError


class Dense(Array):
    """The kind of the arrays that a mover takes as they are."""

    def __init__(self, mover: Mover) -> None:
        self.mover = mover

    def are_plain(self, xs: Sequence[Any]) -> bool:
        """Return whether a route alone is right for each of `xs` that has memory of its own.

        `Views.may_overlap` tells of the others, such as sparse tensors.
        """
        return True

    def carrier(self, x: Any) -> tuple[Mover, Any]:
        return self.mover, x

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        return plan.add_dense(self.mover, x, request)


def keeping_class(x: Any, notes: dict[str, Any], result: Result) -> Result:
    """Return `result` with the class of `x` and its `notes`, the attributes that a user added."""

    def finish() -> Any:
        new = result()
        if type(new) is not type(x) and isinstance(x, type(new)):
            new.__class__ = type(x)
        if type(new) is type(x):
            new.__dict__.update(notes | new.__dict__)
        elif notes and not package_module(type(x)):
            raise LeafError(
                f"is a {type(x).__name__}, whose attributes ({', '.join(notes)}) a "
                f"{type(new).__name__} can't carry. Convert it to its base class first, or say how "
                "it moves with register_leaf."
            )
        return new

    return finish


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
        self._kinds = Kinds()

    def warn_once(self, message: str) -> None:
        self.warnings.setdefault(message, self.visit)

    def route(self, mover: Mover, x: Any, request: Request) -> Route:
        return self.jobs.route(mover, x, request.target, request.dtype, request.copy)

    def add(self, x: Any, request: Request) -> Result:
        """Plan one part of a larger leaf."""
        kind = self._kinds[type(x)]
        kind = kind.refine(x) if isinstance(kind, Array) else kind
        return (isinstance(kind, Array) and kind.plan(x, request, self)) or (lambda: x)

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
