"""How sparse arrays move: as their parts, in the best format that the target has.

Formats are converted here, in memory that follows the entries. SciPy could do most of that, but it
is optional, and has neither BSC nor 16-bit floats.
"""

import contextlib
import importlib.util
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from mldevices.adaptors.arrays import keeping_class
from mldevices.adaptors.arrays.composite import Composite
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.catalog import LIBRARIES, adaptor
from mldevices.devices.places import Place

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


def is_rising(indices: np.ndarray, indptr: np.ndarray) -> bool:
    """Return whether the indices of each row are sorted and unique."""
    rising = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=rising[1:-1])
    rising[indptr] = True
    return bool(rising.all())


def is_in_range(indices: np.ndarray, length: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < length)


def sums(coo: SparseArray) -> np.ndarray:
    """Return the value of each cell that has entries."""
    order, first = _runs(coo.coords, coo.shape, len(coo.data))
    return np.add.reduceat(coo.data[order], np.flatnonzero(first))


def _index_type(like: np.ndarray, *counts: int) -> np.dtype:
    return np.dtype(np.int32 if like.itemsize <= 4 and max(counts) < 2**31 else np.int64)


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


def _runs(
    axes: Sequence[np.ndarray], shape: Sequence[int], count: int
) -> tuple[slice | np.ndarray, np.ndarray]:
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
    within: Sequence[np.ndarray] = ()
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


# The attribute in which a library's own sparse array remembers its first form.
_ORIGIN = "_mldevices_origin"


class Sparse(Composite):
    """The sparse types of one library. This base class handles `SparseArray` itself."""

    formats: tuple[str, ...] = ()

    def formats_at(self, place: Place) -> Sequence[str]:
        return self.formats

    def form(self, x: Any) -> Origin:
        """Return the form that `x` has now."""
        return Origin(x.format, blocksize=blocksize(x))

    def arrays(self, x: Any) -> Sequence[object]:
        return [x.data, *index_arrays(x)]

    def split(self, x: Any, leaving: bool) -> SparseArray:
        """Return the parts. If they are `leaving` the library, drop what only it understands."""
        return x  # type: ignore[no-any-return]

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        """Return whether this library has a type for such values, in one of its `formats`."""
        raise NotImplementedError

    def pack(self, parts: SparseArray, plan: Plan) -> SparseArray:
        """Return the parts as `join` wants them, where that is best arranged before they travel."""
        return parts

    def join(self, parts: SparseArray, origin: Origin) -> Any:
        raise NotImplementedError

    def label(self, x: object, dtype: str) -> str:
        return f"{dtype} ({self.form(x).format})"

    def notes(self, x: object) -> dict[str, object]:
        """Return the attributes that a user has added."""
        return {}

    def origin(self, x: object) -> Origin:
        stored = x._origin if isinstance(x, SparseArray) else vars(x).get(_ORIGIN)
        return Origin(*stored) if stored else self.form(x)

    def remember(self, x: object, origin: Origin) -> object:
        if origin != self.form(x):
            with contextlib.suppress(AttributeError):
                setattr(x, _ORIGIN, tuple(origin))
        return x

    def plan(self, x: object, request: Request, plan: Plan) -> Result | None:
        route = plan.route(*self.dense_part(x), request)
        if route.idle:
            return None
        origin, target = self.origin(x), _sparse_types(route.dst.name)
        parts = self.split(x, leaving=target is not self)
        place = request.target.place
        if target and not target.accepts(parts, route.cast or route.dtype, place):
            target = None
        if target is self and parts.format not in self.formats_at(place):
            target = None  # Within a library no format changes, as it couldn't change back.
        if route.narrows_integers and not (parts._order[1] or plan.dry):
            _check_sums_fit(_fetched(parts, plan), route)
        if target and target is not self and not plan.dry:
            wanted = best_format(parts, origin, target.formats_at(place))
            if wanted != parts.format:
                parts = convert(_fetched(parts, plan), wanted, origin.blocksize)
            parts = target.pack(parts, plan)
        request = request.into(route.dst.name)._replace(owned=False)
        # Libraries sort indices in place, which would scramble an array that shared only them.
        results = [plan.add(parts.data, request._replace(copy=True))]
        results += [plan.add(i, Request(request.target, copy=True)) for i in index_arrays(parts)]

        def finish() -> object:
            moved = with_arrays(parts, [result() for result in results])
            if target is None:
                return replace(moved, _origin=tuple(origin))
            return target.remember(target.join(moved, origin), origin)

        return finish if isinstance(x, SparseArray) else keeping_class(x, self.notes(x), finish)


def _fetched(parts: SparseArray, plan: Plan) -> SparseArray:
    return with_arrays(parts, plan.fetch([parts.data, *index_arrays(parts)]))


def _check_sums_fit(parts: SparseArray, route: Route) -> None:
    """Entries of one cell add up, and may then overflow a type that holds each of them."""
    if np.abs(parts.data, dtype=float).sum() < 2**31 - 1:
        return
    if is_simple(parts):
        parts = convert(parts, "coo", ())
    if parts.format == "coo" and all(axis.ndim == 1 for axis in parts.coords):
        route.check_fits(sums(parts))


def _sparse_types(library: str) -> Sparse | None:
    known = library in LIBRARIES and LIBRARIES[library].sparse
    present = known and (sys.modules.get(known[0]) or importlib.util.find_spec(known[0]))
    return adaptor(known[1]).SPARSE if known and present else None


def index_arrays(parts: SparseArray) -> Sequence[Any]:
    return parts.coords if parts.format == "coo" else (parts.indices, parts.indptr)


def with_arrays(parts: SparseArray, arrays: Sequence[object]) -> SparseArray:
    data, *index = arrays
    if parts.format == "coo":
        return replace(parts, data=data, coords=tuple(index))
    return replace(parts, data=data, indices=index[0], indptr=index[1])


WRAPPED = Sparse()


# These have no parts that another library knows, so they travel as COO.
VIA_COO = ("dia", "dok", "lil")
_OWN = "coords col data dtype has_canonical_format indices indptr maxprint offsets row rows".split()  # noqa: SIM905


class SciPyLike(Sparse):
    """The sparse types of a module with SciPy's interface."""

    module: ModuleType

    def form(self, x: Any) -> Origin:
        matrix = not isinstance(x, getattr(self.module, "sparray", ()))
        return Origin(x.format, matrix, x.blocksize if x.format == "bsr" else ())

    def arrays(self, x: Any) -> Sequence[object]:
        if x.format in ("dok", "lil"):  # Their values are Python objects.
            return [np.broadcast_to(np.zeros((), x.dtype), x.nnz)]
        if x.format == "coo":
            return [x.data, *(getattr(x, "coords", None) or (x.row, x.col))]
        return [x.data, x.offsets] if x.format == "dia" else [x.data, x.indices, x.indptr]

    def notes(self, x: object) -> dict[str, object]:
        return {k: v for k, v in vars(x).items() if not k.startswith("_") and k not in _OWN}

    def split(self, x: Any, leaving: bool) -> SparseArray:
        if x.format in VIA_COO or x.format == "coo" or len(x.shape) != 2:
            data, *coords = self.arrays(x.tocoo())
            return SparseArray("coo", x.shape, data, coords=tuple(coords))
        if leaving and not (x.has_canonical_format and len(x.data) == int(x.indptr[-1])):
            x = x.copy()  # Other libraries assume sorted, unique indices and no spare room.
            x.sum_duplicates()
        order = (leaving, leaving)
        return SparseArray(x.format, x.shape, x.data, x.indices, x.indptr, _order=order)

    def join(self, parts: SparseArray, origin: Origin) -> Any:
        as_array = not origin.matrix and hasattr(self.module, "coo_array")
        cls = getattr(self.module, f"{parts.format}_{'array' if as_array else 'matrix'}")
        index = index_arrays(parts)
        content = (parts.data, tuple(index)) if parts.format == "coo" else (parts.data, *index)
        return cls(content, shape=parts.shape)
