"""Random numbers that are drawn on the device."""

import hashlib
import operator
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from mldevices.adaptors.transfer.mover import Random, Sampler, mover_for
from mldevices.catalog import LIBRARIES
from mldevices.devices import detection
from mldevices.devices.drivers import driver_for
from mldevices.devices.dtypes import FLOATS
from mldevices.devices.places import Target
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


@dataclass
class _Stream:
    """What a generator shares with those that were moved from it."""

    seed: int
    draws: int = 0

    def next_seed(self) -> int:
        history = hashlib.blake2b(f"{self.seed} {self.draws}".encode(), digest_size=8)
        return int.from_bytes(history.digest()) if self.draws else self.seed


class DeviceRNG:
    """A stream of random arrays on one device, as `default_device_rng` returns it.

    Floats have the device's ``dtype``, or else ``float32``. Integers are ``int64``, or ``int32``
    where the library has no more. A move gives a generator on the new device that goes on with
    the same stream, so neither repeats what the other has drawn.
    """

    def __init__(self, dev: object, seed: int | None = None) -> None:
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
        self._stream = _Stream(_whole("The seed", seed, 0, 2**64 - 1))
        self._target = dev._target._replace(library=library)
        # The sampler, and how far the stream had come when that was last used.
        self._sampler, self._position = mover.sampler(self._target, self._stream.seed), 0

    def _moved(self, target: Target, floats: str, copy: bool) -> "DeviceRNG":
        options = {"library": target.library, "dtype": floats}
        dev = device_at(
            target.place, options, _default_library=target.library, _handle=target.handle
        )
        moved = DeviceRNG(dev, self._stream.next_seed())
        moved._stream = replace(self._stream) if copy else self._stream
        moved._position = self._stream.draws
        return moved

    def _advance(self) -> Sampler:
        """Count a draw, and return what makes it."""
        stream = self._stream
        if self._position != stream.draws:  # A moved twin has drawn, so our sampler may repeat it.
            mover = cast(Random, mover_for(str(self._target.library)))
            self._sampler = mover.sampler(self._target, stream.next_seed())
        self._position = stream.draws = stream.draws + 1
        return self._sampler

    def _for_a_draw(self) -> Sampler:
        for name in filter(detection.is_imported, LIBRARIES):
            if driver_for(name).is_compiling():
                raise DeviceError(
                    f"A DeviceRNG can't draw while {name} compiles a function, as each call would "
                    "get the same numbers. Draw outside it, and pass the array in."
                )
        return self._advance()

    @property
    def native(self) -> Any:
        """The library's own generator, or its current key."""
        return self._advance().native  # The caller may draw from it.

    def uniform(self, shape: int | Sequence[int] = ()) -> Any:
        """Draw floats from 0 up to, but not including, 1."""
        sizes = _shape(shape)
        return self._for_a_draw().uniform(sizes, self._floats)

    def normal(self, shape: int | Sequence[int] = ()) -> Any:
        """Draw floats with mean 0 and variance 1."""
        sizes = _shape(shape)
        return self._for_a_draw().normal(sizes, self._floats)

    def integers(self, low: int, high: int, shape: int | Sequence[int] = ()) -> Any:
        """Draw integers from ``low`` up to, but not including, ``high``."""
        most, sizes = 2 ** (self._bits - 1) - 1, _shape(shape)
        low = _whole("low", low, -most - 1, most - 1)
        high = _whole("high", high, low + 1, most)
        return self._for_a_draw().integers(low, high, sizes, f"int{self._bits}")


def default_device_rng(dev: object, seed: int | None = None) -> DeviceRNG:
    """Return a random generator whose draws are made on ``dev``, in its library and dtype.

    One seed gives the same draws on one device and library, but not across them.

    >>> from mldevices import cpu_device
    >>> draws = default_device_rng(cpu_device(), seed=0).normal((2, 3))
    >>> draws.shape, draws.dtype.name
    ((2, 3), 'float32')
    """
    return DeviceRNG(dev, seed)
