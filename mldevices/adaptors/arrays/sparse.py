"""How sparse arrays move: as their parts, in the best format that the target has."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mldevices.adaptors.arrays import sparse_formats
from mldevices.adaptors.arrays.composite import Composite
from mldevices.adaptors.arrays.kinds import keeping_class
from mldevices.adaptors.arrays.plan import Plan, Request, Result
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.catalog import LIBRARIES, adaptor
from mldevices.devices.hardware.places import Place

# The attribute in which a library's own sparse array remembers its first form.
_ORIGIN = "_mldevices_origin"


class Sparse(Composite):
    """The sparse types of one library. This base class handles `SparseArray` itself."""

    formats: tuple[str, ...] = ()

    def form(self, x: Any) -> Origin:
        """Return the form that `x` has now."""
        return Origin(x.format, blocksize=sparse_formats.blocksize(x))

    def arrays(self, x: Any) -> Sequence[Any]:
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

    def label(self, x: Any, dtype: str) -> str:
        return f"{dtype} ({self.form(x).format})"

    def notes(self, x: Any) -> dict[str, Any]:
        """Return the attributes that a user has added."""
        return {}

    def origin(self, x: Any) -> Origin:
        stored = x._origin if isinstance(x, SparseArray) else vars(x).get(_ORIGIN)
        return Origin(*stored) if stored else self.form(x)

    def remember(self, x: Any, origin: Origin) -> Any:
        if origin != self.form(x):
            with contextlib.suppress(AttributeError):
                setattr(x, _ORIGIN, tuple(origin))
        return x

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        route = plan.route(*self.dense_part(x), request)
        if route.idle:
            return None
        origin, target = self.origin(x), _sparse_types(route.dst.name)
        parts = self.split(x, leaving=target is not self)
        if target and not target.accepts(parts, route.cast or route.dtype, request.target.place):
            target = None
        if route.narrows_integers and not (parts._order[1] or plan.dry):
            _check_sums_fit(_fetched(parts, plan), route)
        if target and target is not self and not plan.dry:
            wanted = sparse_formats.best_format(parts, origin, target.formats)
            if wanted != parts.format:
                parts = sparse_formats.convert(_fetched(parts, plan), wanted, origin.blocksize)
            parts = target.pack(parts, plan)
        request = request.into(route.dst.name)._replace(owned=False)
        # Libraries sort indices in place, which would scramble an array that shared only them.
        results = [plan.add(parts.data, request._replace(copy=True))]
        results += [plan.add(i, Request(request.target, copy=True)) for i in index_arrays(parts)]

        def finish() -> Any:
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
    if sparse_formats.is_simple(parts):
        parts = sparse_formats.convert(parts, "coo", ())
    if parts.format == "coo" and all(axis.ndim == 1 for axis in parts.coords):
        route.check_fits(sparse_formats.sums(parts))


def _sparse_types(library: str) -> Sparse | None:
    known = library in LIBRARIES and LIBRARIES[library].sparse
    present = known and (sys.modules.get(known[0]) or importlib.util.find_spec(known[0]))
    return adaptor(known[1]).SPARSE if known and present else None


def index_arrays(parts: SparseArray) -> Sequence[Any]:
    return parts.coords if parts.format == "coo" else (parts.indices, parts.indptr)


def with_arrays(parts: SparseArray, arrays: Sequence[Any]) -> SparseArray:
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

    module: Any

    def form(self, x: Any) -> Origin:
        matrix = not isinstance(x, getattr(self.module, "sparray", ()))
        return Origin(x.format, matrix, x.blocksize if x.format == "bsr" else ())

    def arrays(self, x: Any) -> Sequence[Any]:
        if x.format in ("dok", "lil"):  # Their values are Python objects.
            return [np.broadcast_to(np.zeros((), x.dtype), x.nnz)]
        if x.format == "coo":
            return [x.data, *(getattr(x, "coords", None) or (x.row, x.col))]
        return [x.data, x.offsets] if x.format == "dia" else [x.data, x.indices, x.indptr]

    def notes(self, x: Any) -> dict[str, Any]:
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
