"""How arrays of one library, dtype and place get to where they are wanted."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from mldevices.adaptors.transfer import host, pending, views
from mldevices.adaptors.transfer.mover import Lending, Mover, Reversible, mover_for
from mldevices.devices import detection
from mldevices.devices.dtypes import is_complex, is_float
from mldevices.devices.places import HOST, NOWHERE, Place, Target
from mldevices.errors import LeafError

# What a dtype may narrow to when the device lacks it, the widest first.
_NARROWER = {
    "float128": ("float64", "float32"),
    "float96": ("float64", "float32"),
    "float64": ("float32",),
    "complex256": ("complex128", "complex64"),
    "complex192": ("complex128", "complex64"),
    "complex128": ("complex64",),
    "int64": ("int32",),
    "uint64": ("uint32",),
}


def destination(src: Mover, target: Target) -> Mover:
    """Return the library in which an array of `src` arrives at `target`."""
    place, library = target.place, target.library
    if library is None and place == NOWHERE:
        return src
    if library is None:
        homeless = place == HOST and not detection.reaches_host(src.name)
        library = detection.default_library(target) if src.name == "numpy" or homeless else src.name
    reason = detection.why_not(library, place)
    if reason:
        able = detection.first_library(place)
        raise LeafError(
            f"would be a {library} array, and {library} cannot reach {target}: {reason}. "
            f"Pass library={able!r} to convert it, or leave it where it is with skip=."
        )
    return mover_for(library)


@lru_cache(maxsize=256)
def cast_dtype(dtype: str, wanted: str | None) -> str:
    """Return what the policy makes of `dtype`, on a device that holds everything."""
    if wanted is None or wanted == "preserve":
        return dtype
    if is_complex(dtype):
        return "complex128" if wanted == "float64" else "complex64"
    return wanted if is_float(dtype) else dtype


def result_dtype(dtype: str, wanted: str | None, dst: Mover, target: Target) -> str:
    """Return the dtype that an array has in `dst` at `target`, or raise with the fix."""
    result = cast_dtype(dtype, wanted)
    if dst.holds(result, target.place):
        return result
    inexact = is_float(dtype) or is_complex(dtype)
    asked = inexact and wanted not in (None, "preserve")
    narrower = next((n for n in _NARROWER.get(result, ()) if dst.holds(n, target.place)), None)
    if narrower and not asked and wanted != "preserve":
        return narrower
    what = f"is {dtype}" if result == dtype else f"would be cast to {result}"
    cause = ', and dtype="preserve" forbids narrowing it' if narrower and not asked else ""
    fix = 'Pass dtype="float32" to cast it' if inexact else "Cast it first"
    advice = (f"{what}, which {dst.name} cannot hold on {target}{cause}.", dst.why_not_held(result))
    raise LeafError(f"{' '.join(filter(None, advice))} {fix}, or leave it where it is with skip=.")


_WIDER = {
    **dict.fromkeys(("float16", "bfloat16"), ("float32", "float64")),
    "float32": ("float64",),
    "complex64": ("complex128",),
}


@dataclass(eq=False)
class Route:
    src: Mover
    dst: Mover
    target: Target
    dtype: str
    # The dtype that the options ask for, and the one that `dst` can give. The second is None if
    # `dst` has no such type, so that the caller must make a `RawArray`.
    wanted: str
    result: str | None
    # Whether the place changes.
    leaving: bool
    # Whether the result must not share memory with the source, even if nothing else changes.
    copy: bool
    # Whether the memory format or the placement may have to change.
    changes_layout: bool = False
    source: Place = NOWHERE

    # The rest follows from those.
    cast: str | None = field(init=False)
    idle: bool = field(init=False)
    # Whether the device forces a cast that nobody asked for.
    narrows_floats: bool = field(init=False)

    def __post_init__(self) -> None:
        self.cast = None if self.result == self.dtype else self.result
        changes = self.leaving or self.copy or self.changes_layout or self.result != self.dtype
        self.idle = self.src is self.dst and not changes
        is_forced = self.result != self.wanted
        self.narrows_floats = is_forced and (is_float(self.dtype) or is_complex(self.dtype))

    @cached_property
    def narrows_integers(self) -> bool:
        return self.result != self.wanted and "int" in self.dtype

    @property
    def stages(self) -> bool:
        """Whether arrays are copied on their way, beyond their results."""
        return self.src is not self.dst or self.changes_layout

    @cached_property
    def lossless(self) -> bool:
        """Whether casting back gives the same values."""
        return self.result == self.dtype or self.result in _WIDER.get(self.dtype, ())

    @cached_property
    def stays_in_one_memory(self) -> bool:
        """Whether sources and results compete for room, and sources could be freed early."""
        mover, ends = self.src, (self.source, self.target.place)
        if not isinstance(mover, Reversible) or mover is not self.dst or self.copy:
            return False
        return self.target.placement is None and (
            not self.leaving or all(map(mover.shares_host_memory, ends))
        )

    def size(self, x: object) -> int:
        """Return the bytes of the result for `x`."""
        _, shape, size = self.src.summary(x)
        return math.prod(shape) * host.itemsize(self.cast) if self.cast else size

    def run(self, xs: list[Any]) -> list[Any]:
        """Return the result for each of `xs`, which is complete after `pending.finish`.

        Memory that several share is sent once.
        """
        send = self._send_with_layout if self.changes_layout else self.send
        shared = len(xs) > 1 and views.of(self.src).may_overlap(xs)
        results = views.transfer_shared(xs, self.src, self.dst, send) if shared else send(xs)
        return _with_layout(self.dst, results, self.target) if self.changes_layout else results

    def _send_with_layout(self, xs: list[Any]) -> list[Any]:
        """A transfer keeps the memory format, so that is changed first."""
        xs = _with_layout(self.src, xs, self.target._replace(placement=None))
        sent = xs if replace(self, changes_layout=False).idle else self.send(xs)
        return _with_layout(self.dst, sent, self.target)

    def send(self, xs: list[Any]) -> list[Any]:
        """Return the result for each of `xs`, which share no memory."""
        src, dst, target, cast = self.src, self.dst, self.target, self.cast
        src.driver.check_fork()
        # On the host, other libraries copy what they are given, and what they give.
        copies = (
            target.place == HOST and src is not dst and not (src.wraps_numpy and dst.wraps_numpy)
        )
        if self.copy and not (self.leaving or copies):
            xs = list(map(src.copy, xs))
            if src is dst and not cast:
                return xs
        if self.narrows_integers:
            return self._through_host(xs, checked=True)
        if src is dst:
            moved = src.to(xs, target, cast)
            if moved and self.copy:  # A sharding may leave some arrays as they are.
                return [src.copy(x) if new is x else new for x, new in zip(xs, moved)]
            return self._through_host(xs) if moved is None else moved
        # To DLPack, a simulated GPU is the host.
        if not self.leaving and target.place not in (HOST, NOWHERE, *src.driver.virtual):
            lendable = self.dtype in host.STANDARD or self.dtype == "bfloat16"
            if lendable and dst.holds(self.dtype, target.place):
                return self.hand_over(xs)
        return self._through_host(xs)

    def _through_host(self, xs: list[Any], checked: bool = False) -> list[Any]:
        src, dst, target, cast = self.src, self.dst, self.target, self.cast
        dst.driver.check_fork()
        if self.leaving and target.place == HOST and dst.wraps_numpy and not checked:
            dtype = cast or self.dtype
            if host.numpy_holds(dtype) and (filling := src.download(xs, cast)) is not None:
                return dst.upload(filling, target, None)
        hosts = src.export(xs, self.leaving or self.copy)
        if checked:
            for array in hosts:
                self.check_fits(array)
        # Without ml_dtypes, `export` widens bfloat16, and this narrows it again.
        widened = self.dtype not in host.STANDARD and not host.numpy_holds(self.dtype)
        return dst.upload(hosts, target, cast or (self.dtype if widened else None))

    def hand_over(self, xs: list[Any]) -> list[Any]:
        """Pass what DLPack can take straight across one GPU, and the rest through the host."""
        src, dst = self.src, self.dst
        if not (isinstance(src, Lending) and isinstance(dst, Lending)):
            return self._through_host(xs)
        with src.lending(xs[0]):
            lent = _without_none({i: src.lend(x, dst.writes_through) for i, x in enumerate(xs)})
            borrowed = _without_none({i: dst.borrow(x) for i, x in lent.items()})
        # Memory that can be written must not be that of an immutable array.
        arrays = [x if src.writes_through else dst.copy(x) for x in borrowed.values()]
        if arrays and self.cast:
            arrays = dst.to(arrays, self.target, self.cast) or []
        if self.cast or not src.writes_through or any(y is not xs[i] for i, y in lent.items()):
            # The lender reuses its memory once that is dropped.
            dst.hold(list(borrowed.values()), self.target)
        results = dict(zip(borrowed, arrays))
        rest = [i for i in range(len(xs)) if i not in results]
        if rest:
            results.update(zip(rest, self._through_host([xs[i] for i in rest])))
        return [results[i] for i in range(len(xs))]

    def check_fits(self, array: np.ndarray) -> None:
        if not array.size:
            return
        limits = np.iinfo(self.cast or self.dtype)
        for value in (int(array.min()), int(array.max())):
            if not limits.min <= value <= limits.max:
                raise LeafError(
                    f"is {self.dtype}, which {self.dst.name} cannot hold on {self.target}, and its "
                    f"value {value} does not fit in {self.cast}. "
                    f"{self.dst.why_not_held(self.dtype)} Or leave it where it is with skip=."
                )


def _without_none(arrays: dict[int, Any]) -> dict[int, Any]:
    return {i: x for i, x in arrays.items() if x is not None}


def _with_layout(mover: Mover, xs: list[Any], target: Target) -> list[Any]:
    if all(mover.has_layout(x, target) for x in xs):
        return xs
    pending.finish()
    return [x if mover.has_layout(x, target) else mover.with_layout(x, target) for x in xs]


def needs_layout(src: Mover, x: object, target: Target) -> bool:
    return target.asks_for_layout and not src.has_layout(x, target)


def find_route(
    src: Mover, x: object, target: Target, policy: str | None, copy: bool = False
) -> Route:
    """Return the route for `x`, and for every array with its dtype and place."""
    dtype = src.dtype(x)
    if dtype == "object":
        return Route(src, src, target, dtype, dtype, dtype, False, copy)
    wanted = cast_dtype(dtype, policy)
    if target.place == NOWHERE:
        dst = destination(src, target)
        leaving = src is not dst and src.place(x) != HOST
    else:
        leaving = not src.resides([x], target)
        dst = destination(src, target) if leaving or target.library not in (None, src.name) else src
    changes_layout = target.asks_for_layout and (src is not dst or needs_layout(src, x, target))
    if src is dst and not leaving and wanted == dtype:
        return Route(src, dst, target, dtype, dtype, dtype, False, copy, changes_layout)
    if host.is_opaque(dtype) and not dst.holds(dtype, target.place):
        return Route(src, dst, target, dtype, dtype, None, leaving, False)
    result = result_dtype(dtype, policy, dst, target)
    copy = copy and result == dtype
    return Route(
        src, dst, target, dtype, wanted, result, leaving, copy, changes_layout, src.place(x)
    )
