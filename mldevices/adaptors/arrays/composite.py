"""How raw and masked arrays move."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mldevices.adaptors.arrays import Array, keeping_class
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.mover import Mover, OwnDtypes
from mldevices.adaptors.transfer.routes import destination
from mldevices.adaptors.walk.registry import kind_of
from mldevices.adaptors.wrappers import MaskedArray, RawArray
from mldevices.devices.drivers.numpy import private
from mldevices.devices.places import HOST
from mldevices.errors import LeafError


def leaf_of(x: object) -> Array:
    kind = kind_of(type(x))
    assert isinstance(kind, Array), f"{type(x).__name__} is not an array"
    return kind


class Composite(Array):
    """A leaf that is made of several arrays."""

    def arrays(self, x: Any) -> Sequence[object]:
        """Return its arrays, the values first, copying nothing."""
        raise NotImplementedError

    def label(self, x: Any, dtype: str) -> str:
        """Return how `describe` shows the dtype."""
        return dtype

    def dense_part(self, x: object) -> tuple[Mover, object]:
        values = self.arrays(x)[0]
        return leaf_of(values).dense_part(values)

    def dense_parts(self, x: object) -> list[tuple[Mover, object]]:
        return [pair for part in self.arrays(x) for pair in leaf_of(part).dense_parts(part)]

    def summary(self, x: Any) -> tuple[str, tuple[int, ...], int]:
        parts = [leaf_of(part).summary(part) for part in self.arrays(x)]
        return self.label(x, parts[0][0]), tuple(x.shape), sum(part[2] for part in parts)


class Raw(Composite):
    def arrays(self, x: RawArray) -> Sequence[object]:
        return [x.data]

    def label(self, x: RawArray, dtype: str) -> str:
        return f"{x.dtype} (raw)"

    def plan(self, x: RawArray, request: Request, plan: Plan) -> Result | None:
        src, data = self.dense_part(x)
        target = request.target
        route = plan.route(src, data, request)
        dst = route.dst
        is_numpys = isinstance(x.dtype, np.dtype)
        if is_numpys and route.leaving and target.place == HOST and not target.library:
            # It only joined another library in order to leave the host.
            dst = destination(src, target._replace(library="numpy"))
        if plan.dry or not dst.holds("raw" if is_numpys else x.dtype, target.place):
            moved = plan.add_dense(src, data, request)
            return moved and (lambda: RawArray(moved(), x.dtype))
        (plain,) = plan.fetch([data])
        whole = (dst if isinstance(dst, OwnDtypes) else host).from_bytes(plain, x.dtype)
        return plan.add(whole, request.into(dst.name))


class Masked(Composite):
    """Both NumPy's masked arrays and ours."""

    def refine(self, x: Any, owned: bool = False) -> Any:
        kind = leaf_of(x.data).refine(x.data)
        return self if isinstance(kind, Array) else kind

    def arrays(self, x: Any) -> Sequence[object]:
        return [x.data, x.mask] if x.mask.shape else [x.data]

    def label(self, x: object, dtype: str) -> str:
        return f"{dtype} (masked)"

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        route = plan.route(*self.dense_part(x), request)
        native, to_numpy = not isinstance(x, MaskedArray), route.dst.name == "numpy"
        if route.idle and (native or not to_numpy):
            return None
        source = x
        if native:
            x = MaskedArray(x.data, np.ma.getmaskarray(x), private.fill_value(x), x.hardmask)
        request = request.into(route.dst.name)
        data = plan.add(x.data, request)
        # A shared mask would let a write to the result hide a value of the input.
        mask = plan.add(x.mask, request._replace(copy=True))

        def join() -> object:
            if to_numpy:
                return _join_masked(data(), mask(), x)
            return MaskedArray(data(), mask(), x.fill_value, x.hard_mask)

        return keeping_class(source, private.extra_attributes(source), join) if native else join


def _join_masked(data: np.ndarray, mask: np.ndarray, like: MaskedArray) -> object:
    result: Any = np.ma.MaskedArray(data, mask, hard_mask=like.hard_mask)
    if like.fill_value is not None:
        fill = np.array(like.fill_value)
        with np.errstate(over="ignore"):
            result.fill_value = fill.astype(data.dtype)
        if data.dtype.kind in "iu" and data.itemsize >= 4 and result.fill_value != fill:
            raise LeafError(
                f"has the fill value {fill}, which does not fit in {data.dtype}, the type that its "
                "values were narrowed to. Give it a smaller fill value."
            )
    return result


RAW, MASKED = Raw(), Masked()
