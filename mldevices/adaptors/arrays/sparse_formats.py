"""Conversions between sparse formats, in NumPy, in memory that follows the entries.

SciPy could do most of this, but it is optional, and has neither BSC nor 16-bit floats.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mldevices.adaptors.wrappers import Origin, SparseArray

BLOCKED = ("bsr", "bsc")
_BY_COLUMN = ("csc", "bsc")


def blocksize(parts: SparseArray) -> tuple[int, ...]:
    if parts.format not in BLOCKED:
        return ()
    first = len(parts.indices.shape)
    return tuple(parts.data.shape[first : first + 2])


def is_simple(parts: SparseArray) -> bool:
    """Return whether there are neither batch axes nor dense axes."""
    if parts.format == "coo":
        return len(parts.data.shape) == 1 and len(parts.coords) == len(parts.shape)
    return len(parts.shape) == 2


def best_format(parts: SparseArray, origin: Origin, formats: Sequence[str]) -> str:
    """Return the original format if the target has it, or else the present one, or else COO."""
    fits = len(parts.shape) == 2 and is_simple(parts)
    fits = fits and not any(n % b for n, b in zip(parts.shape, origin.blocksize, strict=False))
    if fits and origin.format in formats:
        return origin.format
    return parts.format if parts.format in formats else "coo"


def convert(parts: SparseArray, wanted: str, block: tuple[int, ...]) -> SparseArray:
    coo = parts if parts.format == "coo" else _expand(parts)
    return coo if wanted == "coo" else _compress(coo, wanted, block if wanted in BLOCKED else ())


def is_rising(indices: Any, indptr: Any) -> bool:
    """Return whether the indices of each row are sorted and unique."""
    rising = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=rising[1:-1])
    rising[indptr] = True
    return bool(rising.all())


def is_in_range(indices: Any, length: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < length)


def sums(coo: SparseArray) -> Any:
    """Return the value of each cell that has entries."""
    order, first = _runs(coo.coords, coo.shape, len(coo.data))
    return np.add.reduceat(coo.data[order], np.flatnonzero(first))


def _index_type(like: Any, *counts: int) -> Any:
    return np.int32 if like.itemsize <= 4 and max(counts) < 2**31 else np.int64


def _expand(parts: SparseArray) -> SparseArray:
    index = _index_type(parts.indices, *parts.shape)
    major = np.repeat(np.arange(len(parts.indptr) - 1, dtype=index), np.diff(parts.indptr))
    minor = parts.indices.astype(index, copy=False)
    rows, columns = (minor, major) if parts.format in _BY_COLUMN else (major, minor)
    if parts.format in BLOCKED:
        height, width = blocksize(parts)
        rows = rows[:, None, None] * height + np.arange(height, dtype=index)[:, None]
        columns = columns[:, None, None] * width + np.arange(width, dtype=index)
        rows, columns = (axis.flatten() for axis in np.broadcast_arrays(rows, columns))
    return SparseArray("coo", parts.shape, parts.data.reshape(-1), coords=(rows, columns))


def _runs(axes: Sequence[Any], shape: Sequence[int], count: int) -> tuple[Any, Any]:
    """Return an index that sorts the entries, and which of them then start a new cell."""
    if math.prod(shape) < 2**63:
        key = np.zeros(count, np.int64)
        for axis, length in zip(axes, shape):
            key *= length
            np.add(key, axis, out=key, casting="unsafe")
        is_sorted = (key[1:] >= key[:-1]).all()
        order, axes = slice(None) if is_sorted else np.argsort(key, kind="stable"), [key]
    else:
        order = np.lexsort(axes[::-1])
    first = np.zeros(count, bool)
    first[:1] = True
    for axis in (axis[order] for axis in axes):
        first[1:] |= axis[1:] != axis[:-1]
    return order, first


def _compress(coo: SparseArray, wanted: str, block: tuple[int, ...]) -> SparseArray:
    axes, shape = coo.coords, coo.shape
    within: Sequence[Any] = ()
    index = _index_type(axes[0], *shape, len(coo.data))
    if block:
        axes, within = zip(*map(np.divmod, axes, block))
        shape = (shape[0] // block[0], shape[1] // block[1])
    if wanted in _BY_COLUMN:
        axes, shape = axes[::-1], shape[::-1]
    order, first = _runs(axes, shape, len(coo.data))
    major, minor, data = axes[0][order], axes[1][order], coo.data[order]
    if block or not first.all():
        major, minor, entries = major[first], minor[first], data
        data = np.zeros((len(major), *block), data.dtype)
        cells = (np.cumsum(first) - 1, *(offset[order] for offset in within))
        np.add.at(data.reshape(-1), np.ravel_multi_index(cells, data.shape), entries)
    indptr = np.zeros(shape[0] + 1, index)
    np.cumsum(np.bincount(major.astype(np.intp, copy=False), minlength=shape[0]), out=indptr[1:])
    minor = minor.astype(index, copy=False)
    return SparseArray(wanted, coo.shape, data, minor, indptr, _order=(True, True))
