"""The operators that are more than the CPU's kernel: copies, and those that only GPUs are asked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch import kernels
from mldevices.sim.torch.gpu import HOST, Gpu, on_kernel_of

aten = torch.ops.aten


def _note_copy(to_device: bool, x: Any, non_blocking: bool) -> None:
    if not x.numel():
        return
    if not non_blocking:
        recorder.note_sync() if to_device else recorder.note_wait("wait for a copy")
    recorder.note_transfer(to_device, x.numel() * x.itemsize)


def _copy(gpu: Gpu, target: Any, source: Any, non_blocking: bool = False) -> Any:
    if isinstance(source, torch.Tensor) and target.is_cpu != source.is_cpu and not target.is_meta:
        _note_copy(source.is_cpu, target, non_blocking)
    face = gpu.face(target)
    face.copy_(gpu.face(source))
    if face is not target and target.layout != torch.strided:
        gpu.follow(target, face)
    return target


def _to_copy(
    gpu: Gpu, x: Any, *, device: Any = None, non_blocking: bool = False, **options: Any
) -> Any:
    device = device or x.device
    if device.type != gpu.type:
        result = aten._to_copy.default(gpu.face(x), device=device, **options)
    else:
        result = gpu.adopt(
            aten._to_copy.default(gpu.face(x), device=HOST, **options), gpu.place(device)
        )
    if x.is_cpu or result.is_cpu:
        _note_copy(x.is_cpu, result, non_blocking)
    return result


def _pack(gpu: Gpu, x: Any, lengths: Any, batch_first: bool) -> tuple[Any, Any]:
    if not lengths.is_cpu:
        raise RuntimeError(
            f"pack_padded_sequence: lengths must be on cpu, but is on {lengths.device}."
        )
    data, batch_sizes = aten._pack_padded_sequence(gpu.face(x), lengths, batch_first)
    return gpu.adopt(data.clone(), x.device), batch_sizes


def _dropout(gpu: Gpu, x: Any, p: float, train: bool | None) -> tuple[Any, Any]:
    """The CPU's kernel takes no generator. This draws as the CPU's own dropout does."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    noise = torch.empty_like(x).bernoulli_(1 - p)
    mask = noise.bool()
    return (noise.div_(1 - p) if p < 1 else noise).mul_(x), mask


def _softmax(op: Any, gpu: Gpu, x: Any, dim: int, half_to_float: bool) -> Any:
    return kernels.run(gpu, op, x.float() if half_to_float else x, dim, False)


def _softmax_backward(op: Any, gpu: Gpu, grad: Any, output: Any, dim: int, dtype: Any) -> Any:
    return kernels.run(gpu, op, grad, output, dim, output.dtype).to(dtype)


def _product(name: str, gpu: Gpu, *args: Any, **options: Any) -> Any:
    """A product of 16-bit matrices, whose last argument is the dtype of the result."""
    *tensors, dtype = args
    return getattr(aten, name)(*(x.to(dtype) for x in tensors), **options)


_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_WOULD_USE_A_LIBRARY = [
    f"aten::_use_{library}_ctc_loss{overload}"
    for library in ("cudnn", "miopen")
    for overload in ("", ".Tensor")
]
# Each takes the GPU, and then the operator's own arguments.
KERNELS: dict[str, Callable[..., Any]] = {
    "aten::copy_": _copy,
    "aten::_to_copy": _to_copy,
    "aten::_pack_padded_sequence": _pack,
    "aten::native_dropout": _dropout,
    "aten::_softmax": partial(_softmax, aten._softmax.default),
    "aten::_log_softmax": partial(_softmax, aten._log_softmax.default),
    "aten::_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data.default),
    "aten::_log_softmax_backward_data": partial(
        _softmax_backward, aten._log_softmax_backward_data.default
    ),
    "aten::record_stream": lambda *_: None,
    **dict.fromkeys(_WOULD_USE_A_LIBRARY, lambda *_: False),
    **{f"aten::{name}.dtype": partial(_product, name) for name in _PRODUCTS},
    # This keeps a transformer off its fast path, which needs nested tensors.
    "aten::_nested_tensor_from_mask_left_aligned": lambda *_: False,
    "aten::is_set_to": lambda _, x, other: on_kernel_of("CPU", aten.is_set_to.default, x, other),
}
