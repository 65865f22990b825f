"""SciPy's sparse arrays and matrices, which are the sparse types of NumPy."""

import warnings
from typing import Any

import scipy.sparse

from mldevices.adaptors.arrays import sparse_formats
from mldevices.adaptors.arrays.sparse_like_scipy import VIA_COO, SciPyLike
from mldevices.adaptors.transfer import host
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.devices.hardware.places import Place

_DTYPES = (host.STANDARD - {"float16"}) | {"float128", "complex256"}


class SciPySparse(SciPyLike):
    module = scipy.sparse
    formats = ("coo", "csr", "csc", "bsr")

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        return dtype in _DTYPES and sparse_formats.is_simple(parts) and len(parts.shape) > 0

    def join(self, parts: SparseArray, origin: Origin) -> Any:
        result = super().join(parts, origin)
        if origin.format not in VIA_COO and len(parts.shape) != 1:
            return result
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", scipy.sparse.SparseEfficiencyWarning)
            return result.asformat(origin.format)


SPARSE = SciPySparse()
KINDS = {
    getattr(scipy.sparse, f"{name}_{flavour}"): SPARSE
    for name in (*SPARSE.formats, *VIA_COO)
    for flavour in ("array", "matrix")
}
