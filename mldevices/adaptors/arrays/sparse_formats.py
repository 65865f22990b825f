"""Conversions between sparse formats, in NumPy, in memory that follows the entries.

SciPy could do most of this, but it is optional, and has neither BSC nor 16-bit floats.
"""

from collections.abc import Sequence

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
    return (
        coo if wanted == "coo" else _compress(coo, wanted, block if wanted in BLOCKED else (1, 1))
    )


def _expand(parts: SparseArray) -> SparseArray:
    major = np.repeat(np.arange(len(parts.indptr) - 1), np.diff(parts.indptr))
    minor = parts.indices.astype(np.int64)
    rows, columns = (minor, major) if parts.format in _BY_COLUMN else (major, minor)
    if parts.format in BLOCKED:
        height, width = blocksize(parts)
        rows = rows[:, None, None] * height + np.arange(height)[:, None]
        columns = columns[:, None, None] * width + np.arange(width)
        rows, columns = (axis.flatten() for axis in np.broadcast_arrays(rows, columns))
    return SparseArray("coo", parts.shape, parts.data.reshape(-1), coords=(rows, columns))


def _compress(coo: SparseArray, wanted: str, block: tuple[int, ...]) -> SparseArray:
    (rows, down), (columns, across) = map(np.divmod, coo.coords, block)
    axis = int(wanted in _BY_COLUMN)
    pairs = np.stack((columns, rows) if axis else (rows, columns), axis=1).astype(np.int64)
    cells, cell_of = np.unique(pairs, axis=0, return_inverse=True)
    data = np.zeros((len(cells), *block), coo.data.dtype)
    np.add.at(data, (cell_of.reshape(-1), down, across), coo.data)  # Duplicates add up.
    indptr = np.searchsorted(cells[:, 0], np.arange(coo.shape[axis] // block[axis] + 1))
    data = data if wanted in BLOCKED else data.reshape(-1)
    return SparseArray(wanted, coo.shape, data, cells[:, 1].copy(), indptr, _order=(True, True))
