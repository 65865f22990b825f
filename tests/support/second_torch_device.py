"""A second torch device, "standin", written in Python on torch's ``privateuse1`` key.

It has its own memory and real strides, autograd treats it as another device, and an
operator refuses to mix it with the CPU, as on a GPU. The arithmetic is the CPU's.
Registering it cannot be undone, so only subprocesses import this module.
"""

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
torch.standin.synchronize = lambda device=None: None

DEVICE = torch.device("standin", 0)
HOST = torch.device("cpu")
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_operators = torch.library.Library("aten", "IMPL")
_fallback = torch.library.Library("_", "IMPL")


def _point_at(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def _storage_over(host):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.memory = memory
    return storage


def _adopt(host):
    """Return a device tensor that owns the memory of ``host``."""
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), _storage_over(host), host)


def _expose(tensor):
    """Return a CPU tensor over the memory of a device tensor."""
    if tensor.is_cpu:
        return tensor
    memory = getattr(tensor.untyped_storage(), "memory", None)
    if memory is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return _point_at(torch.empty(0, dtype=tensor.dtype), memory, tensor)


def _run(op, *args, **kwargs):
    exposed = {}

    def inward(value):
        if isinstance(value, torch.device):
            return HOST
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu and value.dim() and "index" not in op.name():
            raise RuntimeError(f"{op}: expected all tensors on {DEVICE}, found one on the CPU")
        host = _expose(value)
        exposed[id(host)] = (host, value)
        return host

    def outward(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in exposed:
            return _adopt(value)
        original = exposed[id(value)][1]
        if original.shape != value.shape:  # An ``out=`` argument that the kernel resized.
            _point_at(original, _storage_over(value), value)
        return original

    return tree_map(outward, op(*tree_map(inward, args), **tree_map(inward, kwargs)))


def _copy_from(source, target, non_blocking=False):
    _expose(target).copy_(_expose(source))
    return target


def _convolution(x, weight, bias, *options):
    return _run(aten.convolution.default, x, weight, bias, *options)


def _convolution_backward(grad, x, weight, *options):
    return _run(aten.convolution_backward.default, grad, x, weight, [weight.shape[0]], *options)


_fallback.fallback(_run, "PrivateUse1")
_operators.impl("_copy_from", _copy_from, "PrivateUse1")
_operators.impl("convolution_overrideable", _convolution, "PrivateUse1")
_operators.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
# These kernels only edit sizes and strides, so the CPU's serve any device.
for _op in (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage_storage_offset,
):
    _operators.impl(
        _op, lambda *a, _op=_op, **k: _op.redispatch(_CPU_KERNEL, *a, **k), "PrivateUse1"
    )
