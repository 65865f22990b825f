"""The kernels that only CUDA has, or whose results differ from the CPU's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mldevices.sim.settings import lacking
from mldevices.sim.torch import Gpu, as_kernel, kernels
from mldevices.sim.torch.registration import implement

aten = torch.ops.aten


def _nansum(x: Tensor, *args: object, **options: object) -> Tensor:
    """The CPU's takes no complex numbers."""
    return aten.sum.dim_IntList(x.masked_fill(x.isnan(), 0), *args or [None], **options)


def _with_vectors_by_rows(gpu: Gpu, op: OpOverload, *args: object, **options: object) -> object:
    """cuSOLVER lays the last result out by rows, and a compiled graph takes views of it."""
    *others, vectors = kernels.run(gpu, op, *args, **options)
    return (*others, vectors.contiguous())


def _product(name: str, *args: Any, out: Tensor | None = None, **factors: object) -> Tensor:
    """A matrix product with `out_dtype`, which only CUDA has."""
    *tensors, dtype = args
    first, second = (x.dtype for x in tensors[-2:])
    is_widened = dtype == torch.float32 and first in (torch.float16, torch.bfloat16)
    if first != second or not (dtype == first or is_widened):
        raise RuntimeError(
            f"{name}: the matrices must have one dtype, and out_dtype must be the same, or float32 "
            "for float16 and bfloat16."
        )
    result: Tensor = getattr(torch, name)(*(x.to(dtype) for x in tensors), **factors)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _scaled_product(
    gpu: Gpu,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """A product of float8. The CPU's takes no scale for each row, and any size and layout."""
    gpu.rules.check("_scaled_mm", {"self": a, "mat2": b}, a.device)
    if a.size(1) % 16 or b.size(1) % 16:
        raise RuntimeError(
            f"_scaled_mm: the sizes of mat2 must be divisible by 16, but are {tuple(b.shape)}."
        )
    if a.stride(1) != 1 or b.stride(0) != 1:
        raise RuntimeError("_scaled_mm: self must be laid out by rows, and mat2 by columns.")
    if a.dtype == b.dtype == torch.float8_e5m2:
        raise RuntimeError("_scaled_mm: two matrices of float8_e5m2 can't be multiplied.")
    if any(
        scale.numel() not in (1, rows) for scale, rows in ((scale_a, len(a)), (scale_b, b.size(1)))
    ):
        lacking("products of float8 with a scale for each block")()
    y = (a.float() * scale_a) @ (b.float() * scale_b)
    return (y if bias is None else y + bias).to(out_dtype or a.dtype)


# The kernels of `SyncBatchNorm`, which only CUDA has. Channels are on the second axis.


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _along(x: Tensor, by_channel: Tensor) -> Tensor:
    return by_channel.view(-1, *[1] * (x.dim() - 2))


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather(
    x: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Join the figures of all ranks. A scale is one over the standard deviation."""
    total = _wide(counts).sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, now in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(now.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, eps: float
) -> Tensor:
    y = (x - _along(x, mean)) * _along(x, scale if weight is None else scale * weight)
    return (y if bias is None else y + _along(x, bias)).to(x.dtype)


def _reduce(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    total = _wide(grad).sum(_other_axes(x))
    centered = (grad * (x - _along(x, mean))).sum(_other_axes(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centered, (centered * scale).to(dtype), total.to(dtype, copy=True)


def _backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    spread = (x - _along(x, mean)) * _along(x, scale**2 * centered / count)
    factor = _along(x, scale if weight is None else scale * weight)
    return ((grad - _along(x, total / count) - spread) * factor).to(x.dtype)


_BATCH_NORM: dict[str, Callable[..., object]] = {
    "aten::batch_norm_stats": _stats,
    "aten::batch_norm_gather_stats_with_counts": _gather,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _reduce,
    "aten::batch_norm_backward_elemt": _backward,
}


def install(gpu: Gpu) -> None:
    implement("aten::nansum", partial(as_kernel, _nansum), "CUDA")
    implement("aten::_scaled_mm", partial(as_kernel, _scaled_product, gpu), "CUDA")
    for op in (aten._linalg_svd.default, aten.linalg_eig.default):
        implement(op.name(), partial(as_kernel, _with_vectors_by_rows, gpu, op), "CUDA")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in {"dtype", "dtype_out"} & set(getattr(aten, name).overloads()):
            product = partial(as_kernel, partial(_product, name))
            implement(f"aten::{name}.{overload}", product, "CUDA")
    for name, kernel in _BATCH_NORM.items():
        implement(name, partial(as_kernel, kernel), "CUDA")
