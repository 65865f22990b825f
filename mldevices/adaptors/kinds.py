"""The ways in which the walk can treat a type: leave it, enter it, or move it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from mldevices.devices.driver import Place
from mldevices.devices.values import Device

if TYPE_CHECKING:
    from mldevices.adaptors.mover import Mover
    from mldevices.adaptors.plan import Plan


class Kind:
    """How the walk treats the objects of one type."""

    # Whether `x | dev` iterates over `x`, when it is the whole input.
    loader = False


@dataclass(frozen=True)
class Inert(Kind):
    """Left alone."""

    reason: str
    number: bool = False
    loader: bool = False


@dataclass(frozen=True)
class Custom(Kind):
    """Moved by a function that the user registered."""

    move: Callable[[Any, Device], Any]


class Parts(NamedTuple):
    """A container, taken apart."""

    keys: Sequence[Any]
    children: Sequence[Any]
    # How many of the first children must exist before the container can.
    fixed: int = 0
    aux: Any = None


class Rule(NamedTuple):
    """What a container knows about one of its arrays."""

    # Why it must stay on the host, if it must.
    stay: str = ""
    # Whether it is never cast.
    exact: bool = False
    # The array whose treatment it copies, as a moment does its parameter's.
    leader: Any = None
    # Whether it is only an input here, so that even a parameter must keep its graph.
    flows: bool = False


NO_RULE = Rule()


class Node(Kind):
    """A container. It is made in two steps, so that it can take part in a cycle."""

    # If true it is edited, not rebuilt, and `Parts.aux` has a (store, key) for each child.
    in_place = False
    # If true it is entered last, so that arrays which it shares get their usual path.
    late = False
    # The only library whose arrays it works with. Its numbers are settings, not data.
    library: str | None = None

    def split(self, obj: Any) -> Parts:
        raise NotImplementedError

    def split_to_locate(self, obj: Any) -> Parts:
        """Return the children that say where the container is."""
        return self.split(obj)

    def rules(self, obj: Any) -> Iterable[tuple[Any, Rule]]:
        return ()

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        """Return a new container like `obj` that holds only the `fixed` children."""
        raise NotImplementedError

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[Any]) -> None:
        """Put the rest of `children` into `new`."""

    def edited(self, obj: Any) -> None:
        """Tidy an in-place container after a move has changed something."""


class Request(NamedTuple):
    """What is wanted of one array."""

    dev: Device
    # None, "preserve" or the name of a float type.
    dtype: str | None = None
    # Whether the result must not share memory with the source, even if nothing changes.
    copy: bool = False
    # Whether it belongs to a container that is edited in place.
    owned: bool = False
    flows: bool = False


# Gives a leaf's result, once the transfers have run.
Result = Callable[[], Any]


class Leaf(Kind):
    """An array of any sort."""

    def refine(self, x: Any, owned: bool = False) -> Kind:
        """Return the kind of this one object, where its type doesn't decide that."""
        return self

    def keeps_identity(self, x: Any) -> bool:
        """Return whether `x` is edited, not replaced, when its model moves."""
        return False

    def carrier(self, x: Any) -> tuple[Mover, Any]:
        """Return a plain array with the library and place of `x`, copying nothing."""
        raise NotImplementedError

    def carriers(self, x: Any) -> list[tuple[Mover, Any]]:
        """Return all the plain arrays that `x` is made of."""
        return [self.carrier(x)]

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        """Add the transfers that `x` needs to `plan`. Return None if `x` is its own result."""
        raise NotImplementedError

    def locate(self, x: Any) -> tuple[str, Place, Any]:
        """Return the library, the place and the device's handle."""
        mover, array = self.carrier(x)
        return mover.name, mover.place(array), mover.handle(array)

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        """Return the dtype, the shape and the bytes."""
        raise NotImplementedError
