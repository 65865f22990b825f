"""Random numbers that are drawn on the device."""

import hashlib
import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mldevices.adaptors.transfer.mover import Random, mover_for
from mldevices.devices.dtypes import FLOATS
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.places import Target
from mldevices.devices.selection import as_device
from mldevices.devices.values import device_at
from mldevices.errors import DeviceError, quote


def _whole(name: str, value: Any, low: int, high: int) -> int:
    with suppress(TypeError):
        number = operator.index(value)
        if low <= number <= high:
            return number
    raise DeviceError(f"{name} is {quote(value)}. Pass a whole number from {low} to {high}.")


def _shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) or getattr(shape, "ndim", 0) == 1 else (shape,)
    return tuple(_whole("A size in the shape", size, 0, 2**63 - 1) for size in sizes)


class DeviceRNG:
    """A stream of random arrays on one device, as `default_device_rng` returns it.

    Floats have the device's ``dtype``, or else ``float32``. Integers are ``int64``, or ``int32``
    where the library has no more. A move gives a generator on the new device, whose seed follows
    from this one's seed and the number of its draws.
    """

    def __init__(self, dev: Any, seed: int | None = None) -> None:
        dev = as_device(dev)
        if callable(dev._place.detail):
            raise DeviceError("Random numbers need one device or sharding, not a function.")
        library = detection.default_library(dev._target)
        detection.require(library, dev._place)
        mover = mover_for(library)
        assert isinstance(mover, Random)
        wanted = dev.adaptor.dtype
        self._floats = wanted if isinstance(wanted, str) and wanted != "preserve" else "float32"
        if self._floats not in FLOATS or not mover.holds(self._floats, dev._place):
            raise DeviceError(
                f"{library} cannot draw {self._floats} on {dev._target}. "
                f'{mover.why_not_held(self._floats)} Pass a device with dtype="float32".'
            )
        self._bits = 64 if mover.holds("int64", dev._place) else 32
        seed = int.from_bytes(os.urandom(8)) if seed is None else seed
        self._seed, self._draws = _whole("The seed", seed, 0, 2**64 - 1), 0
        self._target = dev._target._replace(library=library)
        self._sampler = mover.sampler(dev._target, self._seed)

    def _moved(self, target: Target, floats: str) -> "DeviceRNG":
        options = {"library": target.library, "dtype": floats}
        dev = device_at(
            target.place, options, _default_library=target.library, _handle=target.handle
        )
        history = hashlib.blake2b(f"{self._seed} {self._draws}".encode(), digest_size=8)
        return DeviceRNG(dev, int.from_bytes(history.digest()) if self._draws else self._seed)

    def _drawn(self, array: Any) -> Any:
        self._draws += 1
        return array

    @property
    def native(self) -> Any:
        """The library's own generator, or its current key."""
        return self._sampler.native

    def uniform(self, shape: int | Sequence[int] = ()) -> Any:
        """Draw floats from 0 up to, but not including, 1."""
        return self._drawn(self._sampler.uniform(_shape(shape), self._floats))

    def normal(self, shape: int | Sequence[int] = ()) -> Any:
        """Draw floats with mean 0 and variance 1."""
        return self._drawn(self._sampler.normal(_shape(shape), self._floats))

    def integers(self, low: int, high: int, shape: int | Sequence[int] = ()) -> Any:
        """Draw integers from ``low`` up to, but not including, ``high``."""
        most = 2 ** (self._bits - 1) - 1
        low = _whole("low", low, -most - 1, most - 1)
        high = _whole("high", high, low + 1, most)
        return self._drawn(self._sampler.integers(low, high, _shape(shape), f"int{self._bits}"))


def default_device_rng(dev: Any, seed: int | None = None) -> DeviceRNG:
    """Return a random generator whose draws are made on ``dev``, in its library and dtype.

    One seed gives the same draws on one device and library, but not across them.

    >>> from mldevices import cpu_device
    >>> draws = default_device_rng(cpu_device(), seed=0).normal((2, 3))
    >>> draws.shape, draws.dtype.name
    ((2, 3), 'float32')
    """
    return DeviceRNG(dev, seed)
