"""The arrays of a plug-in."""

import math
from typing import Any

import numpy as np

from mldevices.adaptors.libraries.numpy import GeneratorSampler
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Mover, Random, Sampler
from mldevices.devices.hardware.places import NOWHERE, Place, Target
from mldevices.devices.libraries.extended import PluginDriver, place_named


class HostSampler(GeneratorSampler):
    """Draws with NumPy, and uploads."""

    def __init__(self, mover: Mover, target: Target, seed: int) -> None:
        super().__init__(np.random.default_rng(seed))
        self._mover, self._target = mover, target

    def _upload(self, draws: Any) -> Any:
        return self._mover.upload([np.asarray(draws)], self._target, None)[0]

    def uniform(self, shape: Shape, dtype: str) -> Any:
        return self._upload(super().uniform(shape, dtype))

    def normal(self, shape: Shape, dtype: str) -> Any:
        return self._upload(super().normal(shape, dtype))

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        return self._upload(super().integers(low, high, shape, dtype))


class PluginMover(Mover, Random):
    """It copies on both sides, as it can't know what the plug-in shares."""

    pickles = False
    driver: PluginDriver

    def dtype(self, x: Any) -> str:
        return str(self.driver.plugin.dtype(x))

    def place(self, x: Any) -> Place:
        return place_named(self.driver.plugin.place(x))

    def holds(self, dtype: str, place: Place) -> bool:
        is_number = not host.is_opaque(dtype) and host.numpy_holds(dtype)
        return is_number and bool(self.driver.plugin.holds(dtype, str(self._settled(place))))

    def export(self, xs: list[Any], leaving: bool) -> list[Any]:
        return [np.array(self._export(x), order="K") for x in xs]

    def upload(self, hosts: list[Any], target: Target, dtype: str | None) -> list[Any]:
        target, wanted = (
            target._replace(place=self._settled(target.place)),
            host.target_dtype(hosts[0], dtype),
        )
        return [self._upload(host.densify(x, wanted, copy=True), target) for x in hosts]

    def move(self, xs: list[Any], target: Target, dtype: str | None) -> list[Any]:
        here = Target(self.place(xs[0]), self.handle(xs[0]))
        if target.place in (NOWHERE, here.place):
            target, cast = here, [dtype and self._cast(x, dtype) for x in xs]
            if all(x is not None for x in cast):
                return cast
        return self.upload([self._export(x) for x in xs], target, dtype)

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        name, shape = self.dtype(x), tuple(getattr(x, "shape", ()))
        itemsize = getattr(host.numpy_dtype(name), "itemsize", 0)
        # A lazy library may not know a size yet.
        return name, shape, math.prod(n if isinstance(n, int) else 0 for n in shape) * itemsize

    def sampler(self, target: Target, seed: int) -> Sampler:
        return HostSampler(self, target, seed)

    def _settled(self, place: Place) -> Place:
        return self.driver.places()[0] if place == NOWHERE else place

    def _export(self, x: Any) -> Any:
        return self.driver.plugin.export(x)

    def _upload(self, array: Any, target: Target) -> Any:
        return self.driver.plugin.upload(array, str(target.place))

    def _cast(self, x: Any, dtype: str) -> Any:
        return self.driver.plugin.cast(x, dtype)
