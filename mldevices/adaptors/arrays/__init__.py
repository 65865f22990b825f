"""What a move and the queries ask of an array of any sort."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mldevices.adaptors.plan import Movable, Plan, Request, Result
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.walk.kinds import Kind
from mldevices.adaptors.walk.registry import package_module
from mldevices.devices.places import Place, Placement
from mldevices.errors import LeafError


class Likeness(NamedTuple):
    library: str
    place: Place
    handle: Any
    placement: Placement | None
    dtype: str


class Array(Movable):
    """The kind of an array of any sort."""

    def dense_part(self, x: Any) -> tuple[Mover, Any]:
        """Return a dense array with the library and place of `x`, copying nothing."""
        raise NotImplementedError

    def library_of(self, x: Any) -> str:
        return self.dense_part(x)[0].name

    def dense_parts(self, x: Any) -> list[tuple[Mover, Any]]:
        """Return all the dense arrays that `x` is made of."""
        return [self.dense_part(x)]

    def locate(self, x: Any) -> tuple[str, Place, Any]:
        """Return the library, the place and the device's handle."""
        mover, array = self.dense_part(x)
        return mover.name, mover.place(array), mover.handle(array)

    def alias(self, x: Any, made: dict[int, Any]) -> Any:
        """Return what a copy of a model holds for `x`: another like it, if a move edits it."""
        return x

    def likeness(self, x: Any) -> Likeness:
        """Return what data must be like, to be combined with `x`."""
        mover, array = self.dense_part(x)
        return Likeness(mover.name, *mover.likeness(array), mover.dtype(array))

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        """Return the dtype, the shape and the bytes."""
        mover, array = self.dense_part(x)
        return mover.summary(array)


def dense_parts(kind: Kind, x: Any) -> list[tuple[Mover, Any]]:
    """Return the dense arrays that a leaf is made of: none, if it is not an array."""
    kind = kind.refine(x) if isinstance(kind, Array) else kind
    return kind.dense_parts(x) if isinstance(kind, Array) else []


class Abstract(Kind):
    """It stands for an array that doesn't exist yet, and takes the place and dtype of one."""

    reason = "the description of an array, which a move updates"

    def update(self, x: Any, request: Request) -> Any:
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

    def are_there(self, xs: list[Any], request: Request) -> bool:
        """Return True if arrays of one type are all as `request` asks. False is always safe."""
        return False

    def dense_part(self, x: Any) -> tuple[Mover, Any]:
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
