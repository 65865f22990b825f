"""NumPy arrays."""

from __future__ import annotations

import importlib.util
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from mldevices.adaptors import host
from mldevices.adaptors.classify import GENERATOR, NUMBER
from mldevices.adaptors.kinds import Inert, Kind
from mldevices.adaptors.mover import Layout, Mover, Sampler, Shape
from mldevices.adaptors.paths import LeafError
from mldevices.devices.driver import HOST, Place
from mldevices.devices.values import Device

_DTYPE = attrgetter("dtype")
_OBJECTS = Inert("an array of Python objects")


class GeneratorSampler(Sampler):
    """Draws from a `numpy.random.Generator`, or from one with its interface."""

    def __init__(self, generator: Any) -> None:
        self.native = generator

    def uniform(self, shape: Shape, dtype: str) -> Any:
        if dtype in ("float32", "float64"):
            return self.native.random(shape, dtype=dtype)
        # Rounding a wider draw could give 1.
        steps = 2 ** host.PRECISION[dtype]
        draws = self.native.integers(0, steps, shape, dtype="int32").astype("float32")
        draws /= steps
        return draws.astype(host.numpy_dtype(dtype))

    def normal(self, shape: Shape, dtype: str) -> Any:
        draws = self.native.standard_normal(shape, dtype=dtype if dtype == "float64" else "float32")
        return draws.astype(host.numpy_dtype(dtype), copy=False)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        return self.native.integers(low, high, shape, dtype=dtype)


class NumPyMover(Mover):
    name = "numpy"
    wraps_numpy = True

    def refine(self, x: Any, owned: bool = False) -> Kind:
        return _OBJECTS if x.dtype.hasobject else self

    def dtype(self, x: Any) -> str:
        return host.dtype_name(x.dtype)

    def place(self, x: Any) -> Place:
        return HOST

    def signatures(self, xs: Sequence[Any]) -> Iterable[Hashable]:
        return map(_DTYPE, xs)

    def places(self, xs: Sequence[Any]) -> set[Place]:
        return set() if all(x.dtype.hasobject for x in xs) else {HOST}

    def resides(self, xs: Sequence[Any], dev: Device) -> bool:
        return dev._place == HOST

    def holds(self, dtype: str, dev: Device) -> bool:
        return host.numpy_holds(dtype)

    def why_not_held(self, dtype: str) -> str:
        return host.why_numpy_lacks(dtype)

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        return str(x.dtype), x.shape, x.nbytes

    def move(self, xs: list[Any], dev: Device, dtype: str | None) -> list[Any]:
        return self.upload(xs, dev, dtype)

    def export(self, xs: list[Any], leaving: bool) -> list[Any]:
        # Whatever takes these off the host copies them.
        return [x if type(x) is np.ndarray else _bare(x) for x in xs]

    def upload(self, hosts: list[Any], dev: Device, dtype: str | None) -> list[Any]:
        if dtype is None:
            return hosts
        target = host.numpy_dtype(dtype)
        return [host.densify(x, target, copy=True) for x in hosts]

    def may_overlap(self, xs: Sequence[Any]) -> bool:
        owners = set()
        for x in xs:
            owner = x if x.base is None else x.base
            if type(owner) is not np.ndarray or owner.base is not None:
                return True
            owners.add(id(owner))
        return len(owners) < len(xs)

    def layout(self, x: Any) -> Layout | None:
        if type(x) is not np.ndarray or x.dtype.hasobject:
            return None
        return Layout(0, x.ctypes.data, x.shape, x.strides, x.itemsize)

    def can_view(self, layout: Layout, offset: int) -> bool:
        return True

    def view(self, base: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        size = base.itemsize
        steps = tuple(step * size for step in strides)
        if not host.is_dense(base.shape, base.strides, size):  # It was not copied.
            return base.view() if (shape, steps) == (base.shape, base.strides) else base.T
        return np.ndarray(shape, base.dtype, base.ravel("K").view(np.uint8), offset * size, steps)

    def sparse(self) -> Any:
        if importlib.util.find_spec("scipy") is None:
            return None
        from mldevices.adaptors.libraries.scipy import SPARSE

        return SPARSE

    def sampler(self, dev: Device, seed: int) -> Sampler:
        return GeneratorSampler(np.random.default_rng(seed))


def _bare(x: Any) -> Any:
    if getattr(x, "__dict__", None) and not type(x).__module__.startswith("numpy"):
        raise LeafError(
            f"is a {type(x).__name__}, whose attributes (a unit, say) no other library can carry. "
            "Pass np.asarray of it, or say how it moves with register_leaf."
        )
    return np.asarray(x)


MOVER = NumPyMover()
KINDS = {
    np.ndarray: MOVER,
    **dict.fromkeys((np.number, np.bool_), NUMBER),
    **dict.fromkeys((np.generic, np.timedelta64, np.dtype), Inert("not an array")),
    **dict.fromkeys(
        (
            np.random.Generator,
            np.random.RandomState,
            np.random.BitGenerator,
            np.random.SeedSequence,
        ),
        GENERATOR,
    ),
}
