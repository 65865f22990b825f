"""NumPy arrays."""

from collections.abc import Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from mldevices.adaptors.arrays import Dense, keeping_class
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Layout, Shape
from mldevices.adaptors.transfer.mover import Mover, Random, Sampler, Views, grouped
from mldevices.adaptors.walk.kinds import GENERATOR, NUMBER, Inert, Kind
from mldevices.devices.drivers.numpy import DRIVER
from mldevices.devices.places import HOST, Place, Target
from mldevices.errors import LeafError
from mldevices.extensions import package_of

_DTYPE = attrgetter("dtype")
_OBJECTS = Inert("an array of Python objects", may_hold_arrays=True)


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


class NumPyMover(Mover, Random, Views):
    routes_cacheable = wraps_numpy = True

    def dtype(self, x: np.ndarray) -> str:
        return host.dtype_name(x.dtype)

    def place(self, x: np.ndarray) -> Place:
        return HOST

    def groups(self, xs: list[np.ndarray]) -> dict[Hashable, list[np.ndarray]]:
        return grouped(map(_DTYPE, xs), xs)

    def places(self, xs: Sequence[np.ndarray]) -> set[Place]:
        return set() if all(x.dtype.hasobject for x in xs) else {HOST}

    def resides(self, xs: Sequence[np.ndarray], target: Target) -> bool:
        return target.place == HOST

    def holds(self, dtype: str, place: Place) -> bool:
        return host.numpy_holds(dtype)

    def why_not_held(self, dtype: str) -> str:
        return host.why_numpy_lacks(dtype)

    def to(self, xs: list[np.ndarray], target: Target, dtype: str | None) -> list[np.ndarray]:
        return self.upload(xs, target, dtype)

    def export(self, xs: list[np.ndarray], leaving: bool) -> list[np.ndarray]:
        # Whatever takes these off the host copies them.
        return [x if type(x) is np.ndarray else _bare(x) for x in xs]

    def upload(
        self, hosts: list[np.ndarray], target: Target, dtype: str | None
    ) -> list[np.ndarray]:
        if dtype is None:
            return hosts
        wanted = host.numpy_dtype(dtype)
        return [host.densify(x, wanted, copy=True) for x in hosts]

    def copy(self, x: np.ndarray) -> np.ndarray:
        return x.copy(order="K")

    def has_layout(self, x: np.ndarray, target: Target) -> bool:
        return host.has_format(x, target.memory_format)

    def with_layout(self, x: np.ndarray, target: Target) -> np.ndarray:
        arranged: np.ndarray = host.with_format(x, target.memory_format)
        return arranged

    def may_overlap(self, xs: Sequence[np.ndarray]) -> bool:
        owners = set()
        for x in xs:
            owner = x if x.base is None else x.base
            if type(owner) is not np.ndarray or owner.base is not None:
                # The owner is unknown. A pair, such as sparse indices, is quick to compare.
                return len(xs) != 2 or np.may_share_memory(np.asarray(xs[0]), np.asarray(xs[1]))
            owners.add(id(owner))
        return len(owners) < len(xs)

    def layout(self, x: np.ndarray) -> Layout | None:
        if type(x).astype is not np.ndarray.astype or x.dtype.hasobject:
            return None
        return Layout(0, x.ctypes.data, x.shape, x.strides, x.itemsize)

    def can_view(self, layout: Layout, offset: int) -> bool:
        return True

    def view(self, base: np.ndarray, shape: Shape, strides: Shape, offset: int) -> np.ndarray:
        base, size = np.asarray(base), base.itemsize
        steps = tuple(step * size for step in strides)
        if not host.is_dense(base.shape, base.strides, size):  # It was not copied.
            return base.view() if (shape, steps) == (base.shape, base.strides) else base.T
        return np.ndarray(shape, base.dtype, base.ravel("K").view(np.uint8), offset * size, steps)

    def sampler(self, target: Target, seed: int) -> Sampler:
        return GeneratorSampler(np.random.default_rng(seed))


class NumPyKind(Dense):
    def refine(self, x: np.ndarray, owned: bool = False) -> Kind:
        return _OBJECTS if x.dtype.hasobject else self

    def are_plain(self, xs: Sequence[np.ndarray]) -> bool:
        return type(xs[0]) is np.ndarray

    def plan(self, x: np.ndarray, request: Request, plan: Plan) -> Result | None:
        is_cast = request.dtype not in (None, "preserve")
        if (is_cast or request.loaded) and host.has_lost_its_type(x.dtype):
            likely = "bfloat16" if x.itemsize == 2 else "float8_e4m3fn"
            plan.warn_once(
                f"has the type V{x.itemsize}, so it stays raw bytes and is not cast. np.load gives "
                f"that for a type of ml_dtypes. Name it first, as with .view(ml_dtypes.{likely})."
            )
        moved = super().plan(x, request, plan)
        if moved and type(x) is not np.ndarray:
            moved = partial(_as_class_of, x, moved)
        notes = getattr(x, "__dict__", None)
        return keeping_class(x, notes, moved) if moved and notes else moved


def _as_class_of(x: np.ndarray, result: Result) -> Any:
    """Give a view of another array's result the class that its own cast would have had."""
    new = result()
    if type(new) is np.ndarray and new.base is not None and MOVER.layout(x):
        new = new.view(type(x))
        new.__array_finalize__(x)
    return new


def _bare(x: np.ndarray) -> np.ndarray:
    if getattr(x, "__dict__", None) and package_of(type(x)) != "numpy":
        raise LeafError(
            f"is a {type(x).__name__}, whose attributes (a unit, say) no other library can carry. "
            "Pass np.asarray of it, or say how it moves with register_leaf."
        )
    return np.asarray(x)


MOVER = NumPyMover(DRIVER)
_GENERATORS = ("numpy.Generator", "numpy.RandomState", "numpy.BitGenerator", "numpy.SeedSequence")
KINDS: dict[type | str, Kind] = {
    np.ndarray: NumPyKind(MOVER),
    **dict.fromkeys((np.number, np.bool_), NUMBER),
    **dict.fromkeys((np.generic, np.timedelta64, np.dtype), Inert("not an array")),
    **dict.fromkeys(_GENERATORS, GENERATOR),  # By name, as `numpy.random` is slow to import.
}
