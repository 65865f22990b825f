"""NumPy arrays as the common form in which data passes between libraries."""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
STANDARD = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# The bits of a float's significand, with the implied one.
PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
_names: dict[Any, str] = {np.dtype(name): name for name in STANDARD}


class Layout(NamedTuple):
    """Where an array's elements lie. The address and strides are in bytes."""

    storage: int
    address: int
    shape: Shape
    strides: Shape
    itemsize: int


def dtype_name(dtype: np.dtype) -> str:
    """Return a number type's name, "raw" for other plain data, or "object" for references."""
    name = _names.get(dtype)
    if name:  # `dtype.name` takes microseconds.
        return name
    if dtype.hasobject:
        return "object"
    if dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes":
        return _names.setdefault(dtype, dtype.name)
    return "raw"


def has_lost_its_type(dtype: np.dtype) -> bool:
    """Return whether a dtype is what a file of NumPy's makes of a small float type."""
    return dtype.type is np.void and dtype.names is None and dtype.itemsize in (1, 2)


def is_opaque(name: str) -> bool:
    """Return whether a library that lacks a dtype, such as "key<fry>", may hold its bytes."""
    return name == "raw" or "<" in name


def numpy_dtype(name: str) -> Any:
    """Return the NumPy dtype called `name`, or None if there is none."""
    if name in STANDARD or name in ("float96", "float128", "complex192", "complex256"):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return None
    found = getattr(ml_dtypes, name, None)
    return None if found is None else np.dtype(found)


@cache
def itemsize(name: str) -> int:
    """Return the bytes of a number type, which its name gives in bits."""
    bits = re.search(r"\d+", name)
    return int(bits[0]) // 8 if bits else 1


def numpy_holds(name: str) -> bool:
    return name in ("raw", "object") or numpy_dtype(name) is not None


def why_numpy_lacks(name: str) -> str:
    missing = not sys.modules.get("ml_dtypes") and name.startswith(("bfloat", "float8"))
    return f"NumPy has {name} only through ml_dtypes: pip install ml_dtypes." if missing else ""


def target_dtype(host: np.ndarray, name: str | None) -> Any:
    """Return the dtype called `name`, or else that of `host` in the machine's byte order."""
    if name is not None:
        return numpy_dtype(name)
    dtype = host.dtype
    return dtype if dtype.isnative or dtype_name(dtype) == "raw" else dtype.newbyteorder("=")


def is_dense(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Return whether the elements fill a block of memory, in any order of the axes."""
    expected = itemsize
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1:
            if stride != expected:
                return size == 0 or 0 in shape
            expected *= size
    return True


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether an axis repeats one element. An axis of length 1 may have any stride."""
    return 0 in strides and any(n > 1 and not step for n, step in zip(shape, strides))


def densify(host: np.ndarray, dtype: np.dtype, copy: bool = False) -> np.ndarray:
    """Return `host` aligned, without gaps and as `dtype`, with the order of its axes kept."""
    flags = host.flags
    if not copy and host.dtype == dtype and flags.aligned and min(host.strides, default=0) >= 0:
        if flags.forc or is_dense(host.shape, host.strides, host.itemsize):
            return host
    # "K" would put a broadcast axis innermost, which no user expects.
    return host.astype(dtype, order="C" if is_broadcast(host.shape, host.strides) else "K")


def memory_order(strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the axes from outermost to innermost, and the permutation that undoes that."""
    axes = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return axes, sorted(range(len(axes)), key=axes.__getitem__)


def wanted_order(memory_format: str | None, ndim: int) -> tuple[int, ...] | None:
    """Return the axes from outermost to innermost, or None if any order will do."""
    if memory_format == "channels_last":
        return (0, *range(2, ndim), 1) if ndim in (4, 5) else None
    return tuple(range(ndim)) if memory_format else None


def has_format(x: Any, memory_format: str | None) -> bool:
    """This and `with_format` take any array that has NumPy's interface."""
    order = wanted_order(memory_format, x.ndim)
    return order is None or bool(x.transpose(order).flags.c_contiguous)


def with_format(x: Any, memory_format: str | None) -> Any:
    order = wanted_order(memory_format, x.ndim) or ()
    return x.transpose(order).copy(order="C").transpose(tuple(map(order.index, range(x.ndim))))


def extent(layout: Layout) -> tuple[int, int]:
    """Return the first address that an array touches, and the one after its last."""
    reaches = [(n - 1) * step for n, step in zip(layout.shape, layout.strides, strict=True)]
    low = layout.address + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + layout.itemsize


def chunks(host: Any, limit: int) -> Iterator[Any]:
    """Yield views of at most `limit` elements that cover `host` in C order."""
    size = math.prod(host.shape)
    if size <= limit:
        yield host
        return
    row = size // len(host)
    if row > limit:
        for i in range(len(host)):
            yield from chunks(host[i], limit)
    else:
        for i in range(0, len(host), limit // row):
            yield host[i : i + limit // row]


def as_bytes(host: np.ndarray) -> Any:
    """Return the bytes of each element, along a new last axis."""
    flat = np.ascontiguousarray(host).reshape(-1)
    data = flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8)
    return data.reshape(*host.shape, host.itemsize)


def from_bytes(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Undo `as_bytes`."""
    return np.ndarray(data.shape[:-1], dtype, np.ascontiguousarray(data))
