"""What the core asks of an array library: a `Mover`, and any of the abilities below it."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, cast

import numpy as np

from mldevices.adaptors.transfer.host import Layout, Shape, chunks, extent, numpy_dtype
from mldevices.catalog import LIBRARIES, adaptor
from mldevices.devices.drivers import Driver, driver_for
from mldevices.devices.places import Place, Placement, Target

# DLPack's device type for CUDA's managed memory, which not every library takes.
MANAGED_MEMORY = 13


class Mover:
    """The dense arrays of one library. The first five methods are required.

    The methods that take a list get arrays of one dtype from one place. The results of `export`
    are complete on return, and those of the others after `pending.finish`. Dtypes are given by
    name; see `host.dtype_name`.
    """

    # Whether writing to an array changes the memory that it was made from.
    writes_through = True
    # Whether an array can't be written to at all, so that only donation calls for a copy.
    immutable = False
    # Whether the fast path may cache its routes: no setting changes them, and the keys of
    # `groups` keep no device memory alive.
    routes_cacheable = False
    # Whether an array can be pickled, and then comes back to its place.
    pickles = True
    # Whether `upload` to the host, with no cast, wraps a new NumPy array without reading it.
    wraps_numpy = False

    def __init__(self, driver: Driver) -> None:
        self.name, self.driver = driver.name, driver

    def dtype(self, x: Any) -> str:
        raise NotImplementedError

    def place(self, x: Any) -> Place:
        raise NotImplementedError

    def holds(self, dtype: str, place: Place) -> bool:
        raise NotImplementedError

    def export(self, xs: list[Any], leaving: bool) -> list[np.ndarray]:
        """Return NumPy arrays. They may share memory with `xs` unless `leaving` their place."""
        raise NotImplementedError

    def upload(self, hosts: list[np.ndarray], target: Target, dtype: str | None) -> list[Any]:
        """Make arrays from NumPy's, whatever their strides and byte order."""
        raise NotImplementedError

    # The rest have defaults that are built on those five.

    def to(self, xs: list[Any], target: Target, dtype: str | None) -> list[Any] | None:
        """Move and cast within the library. Return None to go by way of the host."""
        return None

    def send_batch(self, xs: list[Any], target: Target, policy: str | None) -> list[Any] | None:
        """Move a few arrays of one type and any dtypes, and cast them by `policy`.

        Return None, with nothing done, to have them sorted into routes.
        """
        return None

    def download(self, xs: list[Any], dtype: str | None) -> list[np.ndarray] | None:
        """Start to fill new NumPy arrays. Return None to leave it to `export`."""
        return None

    def copy(self, x: Any) -> Any:
        there = Target(self.place(x), self.handle(x))
        return self.upload(self.export([x], leaving=True), there, None)[0]

    def groups(self, xs: list[Any]) -> dict[Hashable, list[Any]]:
        """Sort arrays by keys that are equal only if dtype and place are. Refuse a dead array."""
        return grouped([(self.dtype(x), self.place(x)) for x in xs], xs)

    def group_of(self, x: Any) -> Hashable:
        (key,) = self.groups([x])
        return key

    def places(self, xs: Sequence[Any]) -> set[Place]:
        return set(map(self.place, xs))

    def resides(self, xs: Sequence[Any], target: Target) -> bool:
        """Return whether all of `xs` can be used at `target` as they are."""
        return self.place(xs[0]) == target.place and self.places(xs) <= {target.place}

    def handle(self, x: Any) -> Any:
        """Return what else a device needs, to make arrays that can be used with `x`."""
        return None

    def spans(self, x: Any) -> list[tuple[Hashable, int, int]]:
        """Return each memory that `x` uses, with its first address there and the one after.

        A memory is a place and a storage. Storage 0 is all of the place, with real addresses.
        """
        layout = self.layout(x) if isinstance(self, Views) else None
        if layout is None or 0 in layout.shape:
            return []
        return [((self.place(x), layout.storage), *extent(layout))]

    def addresses(self, x: Any) -> list[tuple[Hashable, int, int]]:
        """Return `spans` in storage 0 if that can be, so that libraries can be compared."""
        return self.spans(x)

    def likeness(self, x: Any) -> tuple[Place, Any, Placement | None]:
        """Return the place, handle and placement of arrays that can be combined with `x`."""
        return self.place(x), self.handle(x), None

    def has_layout(self, x: Any, target: Target) -> bool:
        """Return whether `x` has the memory format and placement that `target` asks for."""
        return True

    def with_layout(self, x: Any, target: Target) -> Any:
        """Return a copy of `x`, on its device, with that memory format and placement."""
        raise NotImplementedError

    def computes(self, dtype: str, place: Place) -> bool:
        return self.holds(dtype, place) and not dtype.startswith("float8")

    def why_not_held(self, dtype: str) -> str:
        """Return advice on how to make the library hold `dtype`, if there is any."""
        return ""

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        """Return the dtype, the shape and the bytes."""
        return str(x.dtype), tuple(x.shape), math.prod(x.shape) * x.dtype.itemsize

    def largest(self, x: Any) -> float:
        """Return the greatest magnitude of a finite value, or of a finite part of one."""
        (values,) = self.export([x], leaving=False)
        parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
        pieces = (piece for part in parts for piece in chunks(part, 1 << 20))
        return max(float(np.abs(p[np.isfinite(p)]).max(initial=0)) for p in pieces)

    def smallest(self, x: Any, with_zeros: bool) -> float:
        """Return the least magnitude in an array of real floats; infinity if it has none."""
        (values,) = self.export([x], leaving=False)
        kept = (p if with_zeros else p[p != 0] for p in chunks(values, 1 << 20))
        return min(float(np.abs(piece).min(initial=np.inf)) for piece in kept)

    def native_dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def native(self, target: Target) -> Any:
        return self.driver.native(target.place, target.handle)


class Views:
    """Arrays can share memory. The defaults suit a library whose arrays never do."""

    # Whether an array may share memory with its transpose.
    transposes = True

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


class Lending:
    """Arrays pass to and from other libraries on one GPU, through DLPack."""

    def lending(self, x: Any) -> AbstractContextManager[object]:
        """Return the context in which `x` is lent. DLPack syncs the current GPU's stream."""
        return nullcontext()

    def lend(self, x: Any, shared: bool) -> Any:
        """Return `x` if it is safe for DLPack and may be `shared`; else a copy, or None."""
        raise NotImplementedError

    def borrow(self, lent: Any) -> Any:
        """Take over another library's array. Return None if that can't be."""
        raise NotImplementedError

    def hold(self, lent: list[Any], target: Target) -> None:
        """Have the move wait for the work just queued at `target`, and keep `lent` until then."""


class OwnDtypes:
    """Some dtypes are the library's alone, and others hold them as bytes. See `host.is_opaque`."""

    def to_words(self, x: Any) -> Any:
        """Return an array of integers with the same bytes."""
        raise NotImplementedError

    def from_bytes(self, data: Any, dtype: str) -> Any:
        raise NotImplementedError


class Reversible:
    """A model's arrays can be freed as they move, and made again from their results."""

    def shares_host_memory(self, place: Place) -> bool:
        raise NotImplementedError

    def count(self, xs: list[Any]) -> int:
        """Return the elements of them all."""
        raise NotImplementedError

    def memory_of(self, x: Any) -> Hashable | None:
        """Return what is equal for arrays that share memory; None if `x` can't be made again."""
        raise NotImplementedError

    def make_undo(self, xs: list[Any]) -> Callable[[list[Any]], list[Any]]:
        """Return a function that doesn't keep `xs`, and makes them again from their results."""
        raise NotImplementedError


class Threaded:
    """Arrays need care when they are made on one thread and used on another."""

    def prefetching(self, target: Target) -> AbstractContextManager[object]:
        """On the caller's thread, return the context in which a prefetching thread runs."""
        return nullcontext()

    def publish(self, xs: list[Any]) -> None:
        """On the prefetching thread, make `xs` usable by another."""

    def claim(self, xs: list[Any]) -> None:
        """On the caller's thread, take over arrays that were prefetched."""


class Sampler(Protocol):
    """A library's random generator on one device. Dtypes are given by name."""

    native: Any

    def uniform(self, shape: Shape, dtype: str) -> Any: ...
    def normal(self, shape: Shape, dtype: str) -> Any: ...
    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any: ...


class Random:
    """The library draws random numbers."""

    def sampler(self, target: Target, seed: int) -> Sampler:
        raise NotImplementedError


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


def mover_for(library: str) -> Mover:
    if library in LIBRARIES:
        return cast(Mover, adaptor(library).MOVER)
    return cast(Mover, adaptor("plugin").mover(driver_for(library)))
