"""Autocast with CUDA's policy. torch says which operators have one, but not what it is."""

from functools import partial
from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch.gpu import operator, untraced
from mldevices.sim.torch.registration import implement, library, with_kernel

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
# Any other operator with a policy runs in float32.
_NARROW = frozenset(
    """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention""".split()  # noqa: SIM905
)
_WIDEST = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()  # noqa: SIM905
)


def _is_eligible(x: Any) -> bool:
    on_device = isinstance(x, torch.Tensor) and x.device.type == "sim"
    return on_device and x.is_floating_point() and x.dtype != torch.float64


def _cast(x: Any, dtype: Any) -> Any:
    if type(x) is list:
        return [_cast(item, dtype) for item in x]
    return x.to(dtype) if _is_eligible(x) else x


@untraced
def _run(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name == "binary_cross_entropy" and not recorder.is_like_metal():
        error = RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast on sim:0, as on CUDA, though "
            "cpu allows it. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
        recorder.end_at_user(error)
        raise error
    narrow = torch.get_autocast_dtype("sim")
    all_narrow = name in _WIDEST and all(x.dtype == narrow for x in args if _is_eligible(x))
    dtype = narrow if name in _NARROW or all_narrow else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return op(
            *(_cast(x, dtype) for x in args), **{k: _cast(x, dtype) for k, x in kwargs.items()}
        )


def register() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in with_kernel("AutocastCUDA"):
        if name.startswith("aten::"):
            short = name.removeprefix("aten::").partition(".")[0]
            implement(name, partial(_run, operator(name), short), "AutocastPrivateUse1")
