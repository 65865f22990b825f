"""torch's sparse layouts."""

import re
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mldevices.adaptors.arrays.sparse import Sparse, is_simple, with_arrays
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.tensors import MOVER
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.wrappers import Origin, SparseArray
from mldevices.devices.places import Place
from mldevices.errors import LeafError
from mldevices.interrupts import raise_if_interrupt

LAYOUTS = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}
_FORMATS = {layout: name for name, layout in LAYOUTS.items()}


# torch says once that these layouts are in beta. `catch_warnings` is not safe beside threads.
_QUIET: Any = ("ignore", re.compile("Sparse .* beta"), UserWarning, None, 0)


@cache
def _has_layout(device: torch.device, name: str) -> bool:
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        block = (1, 1) if name in ("bsr", "bsc") else None
        probe = torch.ones(1, 1, device="cpu").to_sparse(layout=LAYOUTS[name], blocksize=block)
        probe.to(device).cpu()
    except RuntimeError as error:
        raise_if_interrupt(error)
        return False
    finally:
        filters.remove(_QUIET)
    return True


class TorchSparse(Sparse):
    def formats_at(self, place: Place) -> Sequence[str]:
        return [name for name in LAYOUTS if _has_layout(MOVER.driver.native(place), name)]

    def dense_part(self, x: Tensor) -> tuple[Mover, Tensor]:
        return MOVER, x

    def form(self, x: Tensor) -> Origin:
        name = _FORMATS[x.layout]
        if name not in ("bsr", "bsc"):
            return Origin(name)
        values, indices, _ = self.arrays(x)
        return Origin(name, blocksize=tuple(values.shape[indices.dim() :][:2]))

    def arrays(self, x: Tensor) -> Sequence[Tensor]:
        if x.layout == torch.sparse_coo:
            values, indices = private.coo_parts(x)
            return [values, *indices]
        if _FORMATS[x.layout] in ("csr", "bsr"):
            return [x.values(), x.col_indices(), x.crow_indices()]
        return [x.values(), x.row_indices(), x.ccol_indices()]

    def split(self, x: Tensor, leaving: bool) -> SparseArray:
        ordered = x.layout != torch.sparse_coo or x.is_coalesced()
        arrays = self.arrays(x)
        if x.layout == torch.sparse_coo and x.requires_grad:  # `arrays` cuts the graph.
            x, ordered = x.coalesce(), True
            arrays = [x.values(), *x.indices()]
        blank = SparseArray(_FORMATS[x.layout], tuple(x.shape), None, _order=(ordered, ordered))
        return with_arrays(blank, arrays)

    def accepts(self, parts: SparseArray, dtype: str, place: Place) -> bool:
        batched = parts.format == "coo" and any(len(axis.shape) != 1 for axis in parts.coords)
        # torch's kernels assume that compressed indices are sorted and unique.
        sound = parts.format == "coo" or all(parts._order)
        formats = self.formats_at(place)
        has_one = parts.format in formats or ("coo" in formats and is_simple(parts))
        return sound and not batched and has_one

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        route = plan.route(MOVER, x, request)
        if route.dst is not MOVER or not _has_layout(
            MOVER.native(request.target), _FORMATS[x.layout]
        ):
            if request.owned and route.dst is MOVER and not route.idle:
                raise LeafError(
                    f"is a model's sparse tensor, and torch has no {x.layout} on {request.target}. "
                    "Make it dense, or leave it where it is with skip=."
                )
            return super().plan(x, request, plan)
        moved = plan.add_dense(MOVER, x, request)  # `Tensor.to` keeps the autograd graph.
        return moved and (lambda: self.remember(moved(), self.origin(x)))

    def join(self, parts: SparseArray, origin: Origin) -> Tensor:
        if parts.format == "coo":
            indices = parts.data.new_empty((len(parts.coords), len(parts.data)), dtype=torch.long)
            for row, axis in zip(indices, parts.coords):
                row.copy_(axis)
            return torch.sparse_coo_tensor(
                indices,
                parts.data,
                parts.shape,
                is_coalesced=all(parts._order),
                check_invariants=False,
            )
        index = torch.int32 if parts.indptr.dtype == torch.int32 else torch.long
        return torch.sparse_compressed_tensor(
            parts.indptr.to(index).contiguous(),
            parts.indices.to(index).contiguous(),
            parts.data.contiguous(),
            parts.shape,
            layout=LAYOUTS[parts.format],
            device=parts.data.device,
            check_invariants=False,
        )


SPARSE = TorchSparse()
