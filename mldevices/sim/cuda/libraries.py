"""What CUDA's libraries refuse: the fused kernels of attention, and the recurrent layers of
cuDNN and MIOpen.

tests/cuda holds the rules of attention against torch's CUDA build.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.utils._pytree import tree_map_only

from mldevices.sim.settings import settings
from mldevices.sim.torch import Gpu, kernels, operator, untraced
from mldevices.sim.torch.registration import implement

_PROFILE = settings().profile
_IS_ROCM = _PROFILE.backend == "rocm"
_IS_AMPERE_OR_LATER = _PROFILE.capability >= (8, 0)
_HALVES = (torch.float16, torch.bfloat16) if _IS_AMPERE_OR_LATER else (torch.float16,)
_DNN = "miopen" if _IS_ROCM else "cudnn"


def _is_fusable(p: cuda.SDPAParams) -> bool:
    tensors = q, k, v = p.query, p.key, p.value
    if not all(x.is_cuda and x.dim() == 4 and x.dtype == q.dtype for x in tensors):
        return False
    if q.is_nested:  # torch's own Python has further rules for these.
        return True
    shares_heads = p.enable_gqa and q.size(1) % max(k.size(1), 1) == 0
    heads_fit = k.size(1) == v.size(1) and (shares_heads or q.size(1) == k.size(1))
    return bool(
        heads_fit
        and q.size(0) == k.size(0) == v.size(0)
        and q.size(2) > 0 < k.size(2)
        and q.size(3) == k.size(3)
        and all(x.stride(3) == 1 or x.size(3) == 1 for x in tensors)
    )


def can_use_flash(p: cuda.SDPAParams, debug: bool = False) -> bool:
    return bool(
        cuda.flash_sdp_enabled()
        and _IS_AMPERE_OR_LATER
        and _is_fusable(p)
        and p.query.dtype in _HALVES
        and p.attn_mask is None
        and p.query.size(3) == p.value.size(3) <= 256
        and not (p.is_causal and not p.query.is_nested and p.query.size(2) != p.key.size(2))
    )


def can_use_efficient(p: cuda.SDPAParams, debug: bool = False) -> bool:
    # Tensor cores need whole blocks of 16 bytes. Before Ampere, they didn't take float32.
    block = 16 if _IS_AMPERE_OR_LATER or p.query.itemsize == 2 else 1
    return bool(
        cuda.mem_efficient_sdp_enabled()
        and _is_fusable(p)
        and p.query.dtype in (torch.float32, *_HALVES)
        and all(x.size(3) and x.size(3) * x.itemsize % block == 0 for x in (p.query, p.value))
        and (p.attn_mask is None or p.attn_mask.stride(-1) == 1)
    )


def can_use_cudnn(p: cuda.SDPAParams, debug: bool = False) -> bool:
    return bool(
        cuda.cudnn_sdp_enabled()
        and _IS_AMPERE_OR_LATER
        and not _IS_ROCM
        and _is_fusable(p)
        and p.query.dtype in _HALVES
        and all(x.size(3) <= 128 and x.size(3) % 8 == 0 for x in (p.query, p.value))
        and not p.query.is_nested
        and p.key.size(2) > 1
    )


@untraced
def _attention(gpu: Gpu, *args: Any, **options: Any) -> Tensor:
    if not cuda.math_sdp_enabled():  # That takes anything.
        defaults = (None, 0.0, False)[len(args) - 3 :]  # Of the mask, the dropout and `is_causal`.
        given = cuda.SDPAParams(*args, *defaults, options.get("enable_gqa", False))
        if not (can_use_flash(given) or can_use_efficient(given) or can_use_cudnn(given)):
            raise RuntimeError("No available kernel. Aborting execution.")
    return kernels.attention(gpu, *args, **options)


class _IntoCudnn(torch.autograd.Function):
    """It stands before each input of a recurrent layer, where the layer's backward pass ends."""

    @staticmethod
    def forward(context: Any, x: Tensor, is_training: bool) -> Tensor:
        context.is_training = is_training
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        if not context.is_training:
            raise RuntimeError(f"{_DNN} RNN backward can only be called in training mode")
        return _OutOfCudnn.apply(grad), None


class _OutOfCudnn(torch.autograd.Function):
    @staticmethod
    def forward(context: object, grad: Tensor) -> Tensor:
        return grad.view_as(grad)

    @staticmethod
    def backward(context: object, grad: Tensor) -> Tensor:
        if _IS_ROCM:
            raise RuntimeError("derivative for aten::miopen_rnn_backward is not implemented")
        raise NotImplementedError(
            "Double backwards is not supported for CuDNN RNNs due to limitations in the CuDNN API. "
            "Run the forward pass under torch.backends.cudnn.flags(enabled=False)."
        )


@untraced
def _recurrent(name: str, /, *args: Any) -> object:
    op = operator(name)
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=True))
    x, hidden = args[0], given["hx"]
    is_plain = type(x) is Tensor and not torch._C._are_functorch_transforms_active()
    is_taken = x.numel() and (
        x.dtype in (torch.float16, torch.float32) or (x.dtype == torch.float64 and not _IS_ROCM)
    )
    if is_plain and is_taken and torch.backends.cudnn.enabled:
        for label, state in zip(("hx", "cx"), [hidden] if isinstance(hidden, Tensor) else hidden):
            if not state.is_contiguous():
                raise RuntimeError(f"rnn: {label} is not contiguous")
        if torch.is_grad_enabled():
            args = tree_map_only(Tensor, partial(_into_cudnn, given["train"]), args)
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def _into_cudnn(is_training: bool, x: Tensor) -> Tensor:
    return _IntoCudnn.apply(x, is_training) if x.requires_grad else x


def install(gpu: Gpu) -> None:
    name = "aten::scaled_dot_product_attention"
    implement(name, partial(_attention, gpu), "AutogradCUDA", "CUDA")
    for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for name in (f"aten::{layer}.input", f"aten::{layer}.data"):
            implement(name, partial(_recurrent, name), "AutogradCUDA", "CUDA")
    torch._C._can_use_flash_attention = can_use_flash
    torch._C._can_use_mem_efficient_attention = can_use_efficient
    torch._C._can_use_cudnn_attention = can_use_cudnn
    torch._C._is_flash_attention_available = lambda: True
