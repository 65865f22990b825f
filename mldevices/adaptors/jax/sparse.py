"""JAX's BCOO and BCSR."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

from mldevices.adaptors.arrays import sparse
from mldevices.adaptors.arrays.sparse import Sparse, index_arrays
from mldevices.adaptors.jax import MOVER
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.devices.places import Place


class JAXSparse(Sparse):
    formats = ("coo", "csr")

    def form(self, x: BCOO | BCSR) -> Origin:
        return Origin("coo" if isinstance(x, BCOO) else "csr")

    def arrays(self, x: BCOO | BCSR) -> Sequence[jax.Array]:
        return [x.data, x.indices] if isinstance(x, BCOO) else [x.data, x.indices, x.indptr]

    def split(self, x: BCOO | BCSR, leaving: bool) -> SparseArray:
        # Each operation in JAX would be compiled for this number of entries.
        data, indices, *rest = [MOVER.export([a], leaving=False)[0] for a in self.arrays(x)]
        order = (x.indices_sorted, x.unique_indices)
        if isinstance(x, BCOO):
            coords = tuple(indices[..., axis] for axis in range(x.n_sparse))
            parts = SparseArray("coo", x.shape, data, coords=coords, _order=order)
            return parts if x.n_batch else _in_range(parts)
        (indptr,) = rest
        if x.n_batch:
            whole = (indptr[..., -1] == x.nse).all()
            sound = whole and sparse.is_in_range(indices, x.shape[x.n_batch + 1])
            order = order if sound else (False, False)
            return SparseArray("csr", x.shape, data, indices, indptr, _order=order)
        count = int(indptr[-1])
        data, indices = data[:count], indices[:count]
        canonical = (
            not x.n_dense
            and sparse.is_in_range(indices, x.shape[1])
            and (all(order) or sparse.is_rising(indices, indptr))
        )
        parts = SparseArray("csr", x.shape, data, indices, indptr, _order=(canonical, canonical))
        if canonical or x.n_dense:
            return parts
        entries = _in_range(sparse.convert(parts, "coo", ()))
        return sparse.convert(entries, "csr", ())

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        return parts.format in self.formats or sparse.is_simple(parts)

    def plan(self, x: BCOO | BCSR, request: Request, plan: Plan) -> Result | None:
        route = plan.route(MOVER, x.data, request)
        if route.idle or route.dst is not MOVER:
            return super().plan(x, request, plan)
        data, *index = self.arrays(x)
        results = [
            plan.add(data, request),
            *(plan.add(i, request._replace(dtype=None)) for i in index),
        ]

        def finish() -> BCOO | BCSR:
            moved = type(x).tree_unflatten(x.tree_flatten()[1], [result() for result in results])
            return self.remember(moved, self.origin(x))

        return finish

    def pack(self, parts: SparseArray, plan: Plan) -> SparseArray:
        if parts.format != "coo":
            return parts
        if not parts.coords:
            return replace(parts, coords=(np.empty((parts.data.shape[0], 0), np.int32),))
        if isinstance(parts.coords[0], jax.core.Tracer):
            return replace(parts, coords=(jnp.stack(parts.coords, axis=-1),))
        return replace(parts, coords=(np.stack(plan.fetch(list(parts.coords)), axis=-1),))

    def join(self, parts: SparseArray, origin: Origin) -> BCOO | BCSR:
        flags = dict(zip(("indices_sorted", "unique_indices"), parts._order, strict=True))
        cls = BCSR if parts.format == "csr" else BCOO
        # The constructors check each part again, which takes longer than a small upload.
        return cls.tree_unflatten(
            {"shape": tuple(parts.shape), **flags}, (parts.data, *index_arrays(parts))
        )


def _in_range(coo: SparseArray) -> SparseArray:
    """Read indices as JAX does: negative ones count from the end, and any others are padding."""
    if all(map(sparse.is_in_range, coo.coords, coo.shape)):
        return coo
    axes = np.array(coo.coords, np.int64)
    lengths = np.array(coo.shape[: len(axes)])[:, None]
    wraps = axes < 0
    axes += wraps * lengths
    real = ((axes >= 0) & (axes < lengths)).all(axis=0)
    index = coo.coords[0].dtype if max(coo.shape) <= np.iinfo(coo.coords[0].dtype).max else np.int64
    coords = tuple(axis[real].astype(index) for axis in axes)
    order = (False, False) if wraps.any() else coo._order
    return replace(coo, data=coo.data[real], coords=coords, _order=order)


SPARSE = JAXSparse()
KINDS = {BCOO: SPARSE, BCSR: SPARSE}
