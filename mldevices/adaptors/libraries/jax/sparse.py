"""JAX's BCOO and BCSR."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

from mldevices.adaptors.arrays import sparse_formats
from mldevices.adaptors.arrays.sparse import Sparse
from mldevices.adaptors.libraries.jax import MOVER
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.devices.hardware.places import Place


class JAXSparse(Sparse):
    formats = ("coo", "csr")

    def form(self, x: Any) -> Origin:
        return Origin("coo" if isinstance(x, BCOO) else "csr")

    def arrays(self, x: Any) -> Sequence[Any]:
        return [x.data, x.indices] if isinstance(x, BCOO) else [x.data, x.indices, x.indptr]

    def split(self, x: Any, leaving: bool) -> SparseArray:
        order = (x.indices_sorted, x.unique_indices)
        arrays = self.arrays(x)
        # JAX pads with entries that lie out of range, which other libraries would read.
        unpad = leaving and x.n_batch == 0
        if unpad:
            arrays = MOVER.export(list(arrays), leaving=False)
        if isinstance(x, BCOO):
            data, indices = arrays
            if unpad:
                real = (indices < np.array(x.shape[: x.n_sparse])).all(axis=1)
                data, indices = data[real], indices[real]
            coords = tuple(indices[..., axis] for axis in range(x.n_sparse))
            return SparseArray("coo", x.shape, data, coords=coords, _order=order)
        data, indices, indptr = arrays
        parts = SparseArray("csr", x.shape, data, indices, indptr, _order=order)
        if unpad:
            parts = SparseArray("csr", x.shape, data[: indptr[-1]], indices[: indptr[-1]], indptr)
            if sparse_formats.is_simple(parts):
                parts = sparse_formats.convert(parts, "csr", ())  # Sorted and unique.
        return parts

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        return parts.format in self.formats or sparse_formats.is_simple(parts)

    def join(self, parts: SparseArray, origin: Origin) -> Any:
        flags = dict(zip(("indices_sorted", "unique_indices"), parts._order, strict=True))
        if parts.format == "csr":
            return BCSR((parts.data, parts.indices, parts.indptr), shape=parts.shape, **flags)
        indices = jnp.stack(parts.coords, axis=-1)
        if not isinstance(parts.data, jax.core.Tracer):  # An empty stack forgets its device.
            indices = jax.device_put(indices, parts.data.sharding)
        return BCOO((parts.data, indices), shape=parts.shape, **flags)


SPARSE = JAXSparse()
KINDS = {BCOO: SPARSE, BCSR: SPARSE}
