"""SciPy's sparse arrays and matrices, which are the sparse types of NumPy."""

from typing import Any

import numpy as np
import scipy.sparse

from mldevices.adaptors.arrays import sparse
from mldevices.adaptors.arrays.sparse import VIA_COO, SciPyLike
from mldevices.adaptors.transfer import host
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.devices.places import Place

_DTYPES = (host.STANDARD - {"float16"}) | {"float128", "complex256"}


class SciPySparse(SciPyLike):
    module = scipy.sparse
    formats = ("coo", "csr", "csc", "bsr")

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        return dtype in _DTYPES and sparse.is_simple(parts) and len(parts.shape) > 0

    def join(self, parts: SparseArray, origin: Origin) -> Any:
        result = super().join(parts, origin)
        if origin.format not in VIA_COO and len(parts.shape) != 1:
            return result
        if origin.format != "dia":
            return result.asformat(origin.format)
        # `todia` would warn of many diagonals, though the user chose them.
        coo = result.tocoo()
        offsets, diagonal = np.unique(coo.col - coo.row, return_inverse=True)
        data = np.zeros((len(offsets), coo.col.max(initial=-1) + 1), coo.dtype)
        np.add.at(data, (diagonal, coo.col), coo.data)
        cls = scipy.sparse.dia_matrix if origin.matrix else scipy.sparse.dia_array
        return cls((data, offsets), shape=coo.shape)


SPARSE = SciPySparse()
KINDS = {
    getattr(scipy.sparse, f"{name}_{flavour}"): SPARSE
    for name in (*SPARSE.formats, *VIA_COO)
    for flavour in ("array", "matrix")
}
