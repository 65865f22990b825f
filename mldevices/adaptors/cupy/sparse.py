"""CuPy's sparse matrices and, from version 14.2, arrays."""

from typing import Any

import cupyx.scipy.sparse

from mldevices.adaptors.arrays import sparse
from mldevices.adaptors.arrays.sparse import SciPyLike
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.devices.places import Place

_DTYPES = ("bool", "float32", "float64", "complex64", "complex128")


class CuPySparse(SciPyLike):
    module = cupyx.scipy.sparse
    formats = ("coo", "csr", "csc")

    def split(self, x: Any, leaving: bool) -> SparseArray:
        with x.data.device:
            return super().split(x, leaving)

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        fits = len(parts.shape) == 2 and max(parts.shape) < 2**31
        return fits and dtype in _DTYPES and sparse.is_simple(parts)

    def join(self, parts: SparseArray, origin: Origin) -> Any:
        with parts.data.device:
            return super().join(parts, origin)


SPARSE = CuPySparse()
KINDS = {
    getattr(SPARSE.module, name): SPARSE
    for form in (*SPARSE.formats, "dia")
    for name in (f"{form}_matrix", f"{form}_array")
    if hasattr(SPARSE.module, name)
}
