"""The kernels of `SyncBatchNorm`, which only CUDA has. Channels are on the second axis."""

from collections.abc import Callable
from typing import Any

import torch


def _other_axes(x: Any) -> list[int]:
    return [0, *range(2, x.dim())]


def _along(x: Any, by_channel: Any) -> Any:
    return by_channel.view(-1, *[1] * (x.dim() - 2))


def _wide(x: Any) -> Any:
    return x if x.dtype == torch.float64 else x.float()


def _stats(x: Any, eps: float) -> tuple[Any, Any]:
    variance, mean = torch.var_mean(_wide(x), _other_axes(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather(
    x: Any,
    means: Any,
    scales: Any,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
    counts: Any,
) -> tuple[Any, Any]:
    """Join the figures of all ranks. A scale is one over the standard deviation."""
    total = _wide(counts).sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, now in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(now.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(x: Any, weight: Any, bias: Any, mean: Any, scale: Any, eps: float) -> Any:
    y = (x - _along(x, mean)) * _along(x, scale if weight is None else scale * weight)
    return (y if bias is None else y + _along(x, bias)).to(x.dtype)


def _reduce(
    grad: Any, x: Any, mean: Any, scale: Any, weight: Any, *wanted: bool
) -> tuple[Any, ...]:
    total = _wide(grad).sum(_other_axes(x))
    centered = (grad * (x - _along(x, mean))).sum(_other_axes(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centered, (centered * scale).to(dtype), total.to(dtype, copy=True)


def _backward(
    grad: Any, x: Any, mean: Any, scale: Any, weight: Any, total: Any, centered: Any, counts: Any
) -> Any:
    count = counts.sum()
    spread = (x - _along(x, mean)) * _along(x, scale**2 * centered / count)
    factor = _along(x, scale if weight is None else scale * weight)
    return ((grad - _along(x, total / count) - spread) * factor).to(x.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::batch_norm_stats": _stats,
    "aten::batch_norm_gather_stats_with_counts": _gather,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _reduce,
    "aten::batch_norm_backward_elemt": _backward,
}
