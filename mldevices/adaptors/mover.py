"""What the core asks of an array library."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from mldevices.adaptors.kinds import Leaf, Request, Result
from mldevices.devices.driver import Place, driver_for
from mldevices.devices.values import Device

if TYPE_CHECKING:
    from mldevices.adaptors.plan import Plan
    from mldevices.adaptors.sparse import Sparse

Shape = tuple[int, ...]
# DLPack's device type for CUDA's managed memory, which not every library takes.
MANAGED_MEMORY = 13


class Layout(NamedTuple):
    """Where an array's elements lie. The address and strides are in bytes."""

    storage: int
    address: int
    shape: Shape
    strides: Shape
    itemsize: int


class Sampler:
    """A library's random generator on one device. Dtypes are given by name."""

    native: Any

    def uniform(self, shape: Shape, dtype: str) -> Any:
        raise NotImplementedError

    def normal(self, shape: Shape, dtype: str) -> Any:
        raise NotImplementedError

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        raise NotImplementedError


class Mover(Leaf):
    """The dense arrays of one library.

    The methods that take a list get arrays of one dtype from one place. The results of `export`
    are complete on return, and those of the others after `pending.finish`. Dtypes are given by
    name; see `host.dtype_name`.
    """

    name: str
    # Whether writing to an array changes the memory that it was made from.
    mutable = True
    # Whether the answers of `holds` can change while a program runs.
    volatile = False
    # Whether an array can be pickled, and then comes back to its place.
    pickles = True
    # Whether `upload` to the host, with no cast, wraps a new NumPy array without reading it.
    wraps_numpy = False

    def __init__(self) -> None:
        self.driver = driver_for(self.name)

    # What an array is.

    def dtype(self, x: Any) -> str:
        raise NotImplementedError

    def place(self, x: Any) -> Place:
        raise NotImplementedError

    def handle(self, x: Any) -> Any:
        """Return what else a device needs, to make arrays that can be used with `x`."""
        return None

    def signatures(self, xs: Sequence[Any]) -> Iterable[Hashable]:
        """Return a key for each array, equal only if dtype and place are. Refuse a dead array."""
        return [(self.dtype(x), self.place(x)) for x in xs]

    def groups(self, xs: list[Any]) -> dict[Hashable, list[Any]]:
        """Return `xs` sorted by signature."""
        return grouped(self.signatures(xs), xs)

    def places(self, xs: Sequence[Any]) -> set[Place]:
        return set(map(self.place, xs))

    def resides(self, xs: Sequence[Any], dev: Device) -> bool:
        """Return whether all of `xs` can be used on `dev` as they are."""
        return self.place(xs[0]) == dev._place and self.places(xs) <= {dev._place}

    def resident(self, place: Place) -> tuple[type, Callable[[Any], bool]] | None:
        """Return the plain array type and a cheap test that one is at `place`, if there is one."""
        return None

    def holds(self, dtype: str, dev: Device) -> bool:
        raise NotImplementedError

    def why_not_held(self, dtype: str) -> str:
        """Return advice on how to make the library hold `dtype`, if there is any."""
        return ""

    def carrier(self, x: Any) -> tuple[Mover, Any]:
        return self, x

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        return self.dtype(x), tuple(x.shape), math.prod(x.shape) * x.itemsize

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        return plan.add_dense(self, x, request)

    # Transfers.

    def move(self, xs: list[Any], dev: Device, dtype: str | None) -> list[Any] | None:
        """Move and cast within the library. Return None to go by way of the host."""
        return None

    def export(self, xs: list[Any], leaving: bool) -> list[Any]:
        """Return NumPy arrays. They may share memory with `xs` unless `leaving` their place."""
        raise NotImplementedError

    def download(self, xs: list[Any], dtype: str | None) -> list[Any] | None:
        """Start to fill new NumPy arrays. Return None to leave it to `export`."""
        return None

    def upload(self, hosts: list[Any], dev: Device, dtype: str | None) -> list[Any]:
        """Make arrays from NumPy's, whatever their strides and byte order."""
        raise NotImplementedError

    def copy(self, x: Any) -> Any:
        return x.copy(order="K")

    def lending(self, x: Any) -> AbstractContextManager[Any]:
        """Return the context in which `x` is lent. DLPack syncs the current GPU's stream."""
        return nullcontext()

    def lend(self, x: Any, shared: bool) -> Any:
        """Return `x` if it is safe for DLPack and may be `shared`; else a copy, or None."""
        return None

    def borrow(self, lent: Any) -> Any:
        """Take over another library's array on the same GPU. Return None if that can't be."""
        return None

    def hold(self, lent: list[Any], dev: Device) -> None:
        """Have the move wait for the work just queued on `dev`, and keep `lent` until then."""
        self.driver.synchronize(dev)

    # Views.

    def may_overlap(self, xs: Sequence[Any]) -> bool:
        """Return False, quickly, if no two of `xs` can share memory."""
        return len(set(map(id, xs))) < len(xs)

    def layout(self, x: Any) -> Layout | None:
        return None

    def may_derive(self, view: Any, base: Any) -> bool:
        """Return whether the result for `view` may be a view of the result for `base`."""
        return True

    def can_view(self, layout: Layout, offset: int) -> bool:
        """Return whether an array of this library can have such strides and offset."""
        return False

    def view(self, base: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        """Return a view of a dense array. The strides and offset count elements."""
        raise NotImplementedError

    # Dtypes that other libraries can only hold as bytes.

    def is_opaque(self, dtype: str) -> bool:
        return dtype == "raw"

    def to_bytes(self, x: Any) -> tuple[Any, Any]:
        """Return an array of this library that `export` takes, and the dtype to remember."""
        return x, x.dtype

    def from_bytes(self, data: Any, dtype: Any) -> Any:
        """Undo `to_bytes` for a dtype that only this library has, given NumPy bytes."""
        raise NotImplementedError

    # The rest.

    def sparse(self) -> Sparse | None:
        """Return the library's sparse types, if it has any."""
        return None

    def sampler(self, dev: Device, seed: int) -> Sampler:
        raise NotImplementedError

    def prefetching(self, dev: Device) -> AbstractContextManager[Any]:
        """On the caller's thread, return the context in which a prefetching thread runs."""
        return nullcontext()

    def publish(self, xs: list[Any]) -> None:
        """On the prefetching thread, make `xs` usable by another."""

    def claim(self, xs: list[Any]) -> None:
        """On the caller's thread, take over arrays that were prefetched."""


def grouped(keys: Iterable[Hashable], xs: list[Any]) -> dict[Hashable, list[Any]]:
    keys = list(keys)
    if keys[0] == keys[-1] and keys.count(keys[0]) == len(xs):
        return {keys[0]: xs}
    groups: dict[Hashable, list[Any]] = {}
    for key, x in zip(keys, xs):
        if key in groups:
            groups[key].append(x)
        else:
            groups[key] = [x]
    return groups


@cache
def mover_for(library: str) -> Mover:
    mover: Mover = importlib.import_module(f"mldevices.adaptors.libraries.{library}").MOVER
    return mover
