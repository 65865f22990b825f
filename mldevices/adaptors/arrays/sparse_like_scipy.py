"""Sparse types with SciPy's interface, which more than one library has."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mldevices.adaptors.arrays.sparse import Sparse, index_arrays
from mldevices.adaptors.wrappers import Origin, SparseArray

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
