"""The operators in which torch treats a plug-in device otherwise than CUDA."""

from functools import partial
from typing import Any

import torch

from mldevices.sim.torch import kernels
from mldevices.sim.torch.gpu import as_kernel, operator, untraced
from mldevices.sim.torch.registration import implement, library

_BOTH = ("AutogradPrivateUse1", "PrivateUse1")
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")
_FFTS = [
    f"aten::fft_{kind}fft{axes}"
    for kind in ("", "i", "r", "ir", "h", "ih")
    for axes in ("", "2", "n")
]


def _lacks(op: Any, /, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"sim has no sparse, nested or quantized tensors, for {op.name()}.")


def _may_take_data(x: Any, other: Any) -> bool:
    """As with CUDA, `Module.to` then keeps each parameter, and with it ties and optimizers."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", "sim") for t in (x, other))


@untraced
def _fft(name: str, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """torch lets only CUDA and a few others reach a kernel with float16."""
    if x.dtype not in (torch.float16, torch.chalf):
        return operator(name).decompose(x, *args, **kwargs)
    return kernels.narrowed(x.dtype, operator(name).decompose(kernels.widened(x), *args, **kwargs))


def _pin(x: Any, device: Any = None) -> Any:
    pinned = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    pinned.untyped_storage().pinned = True
    return pinned.copy_(x)


def _is_pinned(x: Any, device: Any = None) -> bool:
    return hasattr(x.untyped_storage(), "pinned")


def register() -> None:
    implement("aten::_has_compatible_shallow_copy_type", partial(as_kernel, _may_take_data), *_BOTH)
    for name in _FFTS:
        implement(name, partial(_fft, name), *_BOTH)
    for layout in _OTHER_LAYOUTS:
        library("_").fallback(partial(as_kernel, _lacks), f"{layout}PrivateUse1")
    implement("aten::_pin_memory", _pin, "CPU")
    implement("aten::is_pinned", _is_pinned, "CPU")
