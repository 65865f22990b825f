"""The arrays of libraries that the catalog lacks: by a plug-in, or by the array API and DLPack."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from mldevices.adaptors.arrays import Dense
from mldevices.adaptors.numpy import GeneratorSampler
from mldevices.adaptors.transfer import host, pending
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Lending, Mover, Random, Sampler, mover_for
from mldevices.adaptors.walk.kinds import Inert, Kind
from mldevices.devices import detection
from mldevices.devices.drivers import GPU_BACKENDS, Driver
from mldevices.devices.drivers.plugin import PluginDriver, ProtocolDriver, place_named
from mldevices.devices.dtypes import spell
from mldevices.devices.places import HOST, NOWHERE, Place, Target
from mldevices.errors import LeafError


class HostSampler(GeneratorSampler):
    """Draws with NumPy, and uploads."""

    def __init__(self, mover: Mover, target: Target, seed: int) -> None:
        super().__init__(np.random.default_rng(seed))
        self._mover, self._target = mover, target

    def _upload(self, draws: np.ndarray) -> object:
        return self._mover.upload([np.asarray(draws)], self._target, None)[0]

    def uniform(self, shape: Shape, dtype: str) -> object:
        return self._upload(super().uniform(shape, dtype))

    def normal(self, shape: Shape, dtype: str) -> object:
        return self._upload(super().normal(shape, dtype))

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> object:
        return self._upload(super().integers(low, high, shape, dtype))


class PluginMover(Mover, Random):
    """Moves a plug-in's arrays. It copies what it gives and gets, which the plug-in may share."""

    pickles = False
    driver: PluginDriver

    def dtype(self, x: object) -> str:
        return str(self.driver.plugin.dtype(x))

    def place(self, x: object) -> Place:
        return place_named(self.driver.plugin.place(x))

    def holds(self, dtype: str, place: Place) -> bool:
        is_number = not host.is_opaque(dtype) and host.numpy_holds(dtype)
        return is_number and bool(self.driver.plugin.holds(dtype, str(self._settled(place))))

    def export(self, xs: list[Any], leaving: bool) -> list[np.ndarray]:
        return [np.array(self._export(x), order="K") for x in xs]

    def upload(self, hosts: list[np.ndarray], target: Target, dtype: str | None) -> list[object]:
        target, wanted = (
            target._replace(place=self._settled(target.place)),
            host.target_dtype(hosts[0], dtype),
        )
        return [self._upload(host.densify(x, wanted, copy=True), target) for x in hosts]

    def to(self, xs: list[Any], target: Target, dtype: str | None) -> list[object]:
        here = Target(self.place(xs[0]), self.handle(xs[0]))
        if target.place in (NOWHERE, here.place):
            target, cast = here, [dtype and self._cast(x, dtype) for x in xs]
            if all(x is not None for x in cast):
                return cast
        return self.upload([self._export(x) for x in xs], target, dtype)

    def summary(self, x: object) -> tuple[str, tuple[Any, ...], int]:
        name, shape = self.dtype(x), tuple(getattr(x, "shape", ()))
        itemsize = getattr(host.numpy_dtype(name), "itemsize", 0)
        # A lazy library may not know a size yet.
        return name, shape, math.prod(n if isinstance(n, int) else 0 for n in shape) * itemsize

    def sampler(self, target: Target, seed: int) -> Sampler:
        return HostSampler(self, target, seed)

    def _settled(self, place: Place) -> Place:
        return self.driver.places()[0] if place == NOWHERE else place

    def _export(self, x: object) -> np.ndarray:
        values: np.ndarray = self.driver.plugin.export(x)
        return values

    def _upload(self, array: np.ndarray, target: Target) -> object:
        return self.driver.plugin.upload(array, str(target.place))

    def _cast(self, x: object, dtype: str) -> object:
        return self.driver.plugin.cast(x, dtype)


_NOT_NUMBERS = Inert("an array whose contents DLPack can't describe")
_FIX = "Convert it yourself, leave it out with skip=, or add its library with mldevices.plugins."


class ProtocolMover(PluginMover, Lending):
    driver: ProtocolDriver

    def dtype(self, x: Any) -> str:
        if hasattr(x, "__array_namespace__"):
            self.driver.seen_namespace = x.__array_namespace__()
        return spell(x.dtype if hasattr(x, "dtype") else self._export(x).dtype)

    def place(self, x: Any) -> Place:
        if hasattr(x, "__array_namespace__"):
            self.driver.seen_namespace = x.__array_namespace__()
        return self.driver.place_of(x)

    def handle(self, x: Any) -> object:
        on_gpu = self.place(x).backend in GPU_BACKENDS
        return x.device if on_gpu and hasattr(x, "__array_namespace__") else None

    def holds(self, dtype: str, place: Place) -> bool:
        xp = self.driver.namespace
        if xp is None:
            return dtype in host.STANDARD
        if dtype in host.STANDARD - {"float16"} and hasattr(xp, "__array_namespace_info__"):
            return dtype in xp.__array_namespace_info__().dtypes(device=self.driver.native(place))
        return hasattr(xp, dtype)

    def lend(self, x: object, shared: bool) -> object:
        # torch aborts on a negative stride.
        backwards = any(step < 0 for step in getattr(x, "strides", None) or ())
        return _checked(x) if shared and not backwards else None

    def borrow(self, lent: object) -> object:
        take = getattr(self.driver.namespace or self.driver.lib, "from_dlpack", None)
        return take and take(lent)

    def hold(self, lent: list[Any], target: Target) -> None:
        for driver in detection.drivers_in_use(target.place):
            driver.synchronize(target.place, None)

    def _export(self, x: Any) -> np.ndarray:
        place = self.place(_checked(x))
        if place.backend not in GPU_BACKENDS:
            return np.from_dlpack(x)
        with suppress(TypeError, BufferError):  # Before DLPack 1.0 there was no way to ask this.
            return np.from_dlpack(x, device="cpu")
        carrier = _carrier(place)
        if not isinstance(carrier, Lending) or self.lend(x, shared=True) is None:
            raise LeafError(f"is on {place}, and {self.name} can't copy it to the host. {_FIX}")
        values: np.ndarray = carrier.export([carrier.borrow(x)], leaving=True)[0]
        return values

    def _upload(self, array: np.ndarray, target: Target) -> object:
        xp, device = self.driver.namespace, self.native(target)
        if xp is not None and (device is not None or target.place == HOST):
            return xp.asarray(array, device=device)
        if not hasattr(xp or self.driver.lib, "from_dlpack"):
            raise LeafError(f"would be made anew, and {self.name} has no from_dlpack. {_FIX}")
        if target.place != HOST:
            (array,) = _carrier(target.place).upload([array], Target(target.place), None)
            pending.finish()
        return self.borrow(array)

    def _cast(self, x: Any, dtype: str) -> object:
        xp = x.__array_namespace__() if hasattr(x, "__array_namespace__") else None
        return xp and xp.astype(x, getattr(xp, dtype))

    def copy(self, x: object) -> object:
        copied = self._cast(x, self.dtype(x))
        return super().copy(x) if copied is None else copied


def _carrier(place: Place) -> Mover:
    """Return one of our libraries, which takes data between the host and a GPU for another."""
    return mover_for(detection.first_library(place))


def _checked(x: object) -> object:
    if not hasattr(x, "__dlpack__"):
        raise LeafError(
            f"is a {type(x).__name__} with no __dlpack__, so it can't leave its library or its "
            f"device. {_FIX}"
        )
    if getattr(x, "requires_grad", False) is True:
        raise LeafError(f"requires grad, and no gradient could flow back through DLPack. {_FIX}")
    return x


@cache
def mover(driver: Driver) -> Mover:
    return (ProtocolMover if isinstance(driver, ProtocolDriver) else PluginMover)(driver)


class _ByProtocols(Dense):
    def refine(self, x: object, owned: bool = False) -> Kind:
        try:
            self.mover.dtype(x)
        except TypeError:  # As pyarrow's give for text, or with nulls.
            return _NOT_NUMBERS
        return self

    def are_plain(self, xs: Sequence[object]) -> bool:
        return all(self.refine(x) is self for x in xs)


def kind(library: str) -> Dense:
    found = mover_for(library)
    return (_ByProtocols if isinstance(found, ProtocolMover) else Dense)(found)
