"""How arrays of one library, dtype and place get to where they are wanted."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mldevices.adaptors import host, views
from mldevices.adaptors.kinds import Request
from mldevices.adaptors.mover import Mover
from mldevices.adaptors.paths import LeafError
from mldevices.adaptors.policy import cast_dtype, destination, result_dtype
from mldevices.devices.driver import HOST, NOWHERE
from mldevices.devices.values import Device

_MAX_CACHED = 256


@dataclass(frozen=True, eq=False, slots=True)
class Route:
    src: Mover
    dst: Mover
    dev: Device
    dtype: str
    # The dtype to cast to, if it changes.
    cast: str | None = None
    # Whether the place changes.
    leaving: bool = False
    # Whether the cast is forced by the device, and not asked for.
    narrows: bool = False
    # Whether `dst` can only hold the dtype as bytes.
    as_bytes: bool = False
    # Whether to try DLPack, which spares two libraries on one GPU a trip through the host.
    direct: bool = False
    copy: bool = False
    # Whether there is nothing to do.
    idle: bool = field(init=False)
    # A forced cast of floats gives a warning, and one of integers has its values checked.
    warns: bool = field(init=False)
    checks: bool = field(init=False)

    def __post_init__(self) -> None:
        idle = self.src is self.dst and not (self.leaving or self.cast or self.copy)
        object.__setattr__(self, "idle", idle)
        object.__setattr__(self, "warns", self.narrows and "int" not in self.dtype)
        object.__setattr__(self, "checks", self.narrows and not self.warns)

    def run(self, xs: list[Any]) -> list[Any]:
        """Return the result for each of `xs`, which is complete after `pending.finish`.

        Memory that several share is sent once.
        """
        if len(xs) > 1 and self.src.may_overlap(xs):
            return views.transfer_shared(xs, self.src, self.dst, self.send)
        return self.send(xs)

    def send(self, xs: list[Any]) -> list[Any]:
        """Return the result for each of `xs`, which share no memory."""
        src, dst, dev, cast = self.src, self.dst, self.dev, self.cast
        src.driver.check_fork()
        if self.copy and not self.leaving:
            xs = list(map(src.copy, xs))
            if src is dst and not cast:
                return xs
        if not self.checks:
            if src is dst and (moved := src.move(xs, dev, cast)) is not None:
                return moved
            if self.direct:
                return self._hand_over(xs)
        return self._through_host(xs)

    def _through_host(self, xs: list[Any]) -> list[Any]:
        src, dst, dev, cast = self.src, self.dst, self.dev, self.cast
        dst.driver.check_fork()
        if self.leaving and dev._place == HOST and dst.wraps_numpy and not self.checks:
            dtype = cast or self.dtype
            if host.numpy_holds(dtype) and (filling := src.download(xs, cast)) is not None:
                return dst.upload(filling, dev, None)
        hosts = src.export(xs, self.leaving or self.copy)
        if self.checks:
            for array in hosts:
                self._check_fits(array)
        # Without ml_dtypes, `export` widens bfloat16, and this narrows it again.
        widened = self.dtype not in host.STANDARD and not host.numpy_holds(self.dtype)
        return dst.upload(hosts, dev, cast or (self.dtype if widened else None))

    def _hand_over(self, xs: list[Any]) -> list[Any]:
        """Pass what DLPack can take straight across, and the rest through the host."""
        src, dst = self.src, self.dst
        with src.lending(xs[0]):
            lent = {i: y for i, x in enumerate(xs) if (y := src.lend(x, dst.mutable)) is not None}
            borrowed = {i: z for i, y in lent.items() if (z := dst.borrow(y)) is not None}
        # Memory that can be written must not be that of an immutable array.
        arrays = [x if src.mutable else dst.copy(x) for x in borrowed.values()]
        if arrays and self.cast:
            arrays = dst.move(arrays, self.dev, self.cast) or []
        copied = self.cast or not src.mutable or any(y is not xs[i] for i, y in lent.items())
        if dst.mutable and copied:
            # The lender reuses its memory once that is dropped.
            dst.hold(list(borrowed.values()), self.dev)
        results = dict(zip(borrowed, arrays))
        if rest := [i for i in range(len(xs)) if i not in results]:
            results.update(zip(rest, self._through_host([xs[i] for i in rest])))
        return [results[i] for i in range(len(xs))]

    def _check_fits(self, array: Any) -> None:
        limits = np.iinfo(self.cast or self.dtype)
        for value in (int(array.min()), int(array.max())) if array.size else ():
            if not limits.min <= value <= limits.max:
                raise LeafError(
                    f"is {self.dtype}, which {self.dst.name} cannot hold on {self.dev}, and its "
                    f"value {value} does not fit in {self.cast}. "
                    f"{self.dst.why_not_held(self.dtype)} Or leave it where it is with skip=."
                )


def find_route(src: Mover, x: Any, signature: Hashable, request: Request) -> Route:
    """Return the route for `x`, and for every array with its signature."""
    key = (src, signature, request.dtype, request.copy)
    memo = request.dev._memo
    route: Route | None = memo.get(key)
    if route is None:
        route = _make_route(src, x, request)
        if not route.dst.volatile:
            if len(memo) >= _MAX_CACHED:
                memo.clear()
            memo[key] = route
    return route


def _make_route(src: Mover, x: Any, request: Request) -> Route:
    dev, wanted, copy = request[:3]
    dtype = src.dtype(x)
    if dtype == "object":
        return Route(src, src, dev, dtype, copy=copy)
    dst = destination(src, dev)
    if dev._place == NOWHERE:
        place = src.place(x)
        leaving = src is not dst and place != HOST
    else:
        place = dev._place
        leaving = not src.resides([x], dev)
    if src is dst and not leaving and cast_dtype(dtype, wanted) == dtype:
        return Route(src, dst, dev, dtype, copy=copy)
    if src.is_opaque(dtype) and not dst.holds(dtype, dev):
        return Route(src, dst, dev, dtype, leaving=leaving, as_bytes=True)
    result = result_dtype(dtype, wanted, dst, dev)
    lendable = (dtype in host.STANDARD or dtype == "bfloat16") and dst.holds(dtype, dev)
    return Route(
        src,
        dst,
        dev,
        dtype,
        cast=None if result == dtype else result,
        leaving=leaving,
        narrows=result != cast_dtype(dtype, wanted),
        direct=not leaving and place != HOST and lendable,
        copy=copy and result == dtype,
    )
