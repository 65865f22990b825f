"""What a GPU has fused kernels for, made of other operators. Autograd differentiates the parts."""

from collections.abc import Callable
from typing import Any

import torch

from mldevices.sim.torch.gpu import Gpu

aten = torch.ops.aten
_FLASH = int(torch._C._SDPBackend.FLASH_ATTENTION)


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm(
    gpu: Gpu, gates: Any, hidden_gates: Any, cell: Any, bias: Any = None, hidden_bias: Any = None
) -> Any:
    both = _biased(gates, bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, new, show = both.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, both


def _gru(
    gpu: Gpu, gates: Any, hidden_gates: Any, state: Any, bias: Any = None, hidden_bias: Any = None
) -> Any:
    own, hidden = _biased(gates, bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = torch.tanh(own[2] + torch.sigmoid(own[0] + hidden[0]) * hidden[2])
    return (state - new) * torch.sigmoid(own[1] + hidden[1]) + new, new


def _attention(
    gpu: Gpu,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Use the CPU's flash kernel where it can serve. Like CUDA's, it keeps no table of scores."""
    tensors, options = (query, key, value), {"scale": scale, "enable_gqa": enable_gqa}
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    if attn_mask is not None and attn_mask.dtype not in (torch.float32, query.dtype):
        raise RuntimeError(f"Expected attn_mask dtype to be bool, float32 or {query.dtype}.")
    is_plain = all(
        type(x) is torch.Tensor and x.device.type == gpu.type and x.dim() == 4 for x in tensors
    )
    # CUDA has no fused kernel for float64, and so can differentiate that twice.
    if (
        is_plain
        and query.dtype != torch.float64
        and not torch._C._are_functorch_transforms_active()
    ):
        choice = aten._fused_sdp_choice(*tensors, attn_mask, dropout_p, is_causal, **options)
        if choice == _FLASH and not (attn_mask is not None and attn_mask.requires_grad):
            flash = aten._scaled_dot_product_flash_attention_for_cpu
            return flash(*tensors, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(*tensors, attn_mask, dropout_p, is_causal, **options)[0]


# Each takes the GPU first. The cells' last results stand for their workspaces.
KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_thnn_fused_lstm_cell": _lstm,
    "aten::_thnn_fused_gru_cell": _gru,
    "aten::scaled_dot_product_attention": _attention,
}
