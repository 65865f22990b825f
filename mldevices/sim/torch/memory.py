"""A tensor on the device and one on the CPU, as two faces of the same memory."""

from typing import Any

import torch

from mldevices.sim import recorder

HOST = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset
_storage_at = torch._C._construct_storage_from_data_pointer


def on_cpu_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel that only edits sizes and strides, and so serves any device."""
    return op._handle.redispatch_boxed(_CPU_KERNEL, *args, **kwargs)


def storage_over(memory: Any) -> Any:
    """Return a storage on the device that owns a CPU storage."""
    size = memory.nbytes()
    storage = _storage_at(memory.data_ptr(), torch.device("sim", 0), size)
    storage.memory = memory
    if recorder.recordings:
        try:
            storage.allocation = recorder.Allocation(size)
        except MemoryError as error:
            raise torch.OutOfMemoryError(*error.args) from None
    return storage


def _point(x: Any, storage: Any, like: Any) -> Any:
    on_cpu_kernel(_set, x, storage, like.storage_offset(), like.shape, like.stride())
    return x


def adopt(host: Any) -> Any:
    """Return a tensor on the device that takes over the memory of `host`."""
    if host.layout != torch.strided or host.is_nested or host.is_quantized:
        raise NotImplementedError("sim has no sparse, nested or quantized tensors.")
    name = str(host.dtype).removeprefix("torch.")
    if recorder.lacks(name):
        raise TypeError(f"sim:0 is like Metal, which has no {name}. Use float32.")
    if host.is_conj() or host._is_zerotensor():  # Those are flags, with no such values behind them.
        host = host.clone()
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(blank, storage_over(host.untyped_storage()), host)


def expose(x: Any) -> Any:
    """Return a CPU tensor over the memory of a tensor on the device."""
    storage = x.untyped_storage()
    memory = getattr(storage, "memory", None)
    if memory is None:  # torch has wrapped a bare pointer.
        memory = _storage_at(storage.data_ptr(), HOST, storage.nbytes())
    host = torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())
    if x.is_conj():
        host = host.conj()
    return host._neg_view() if x.is_neg() else host


def follow(x: Any, host: Any) -> None:
    """Give `x` the memory and shape that a kernel has given its exposed face."""
    storage, memory = x.untyped_storage(), host.untyped_storage()
    if storage.data_ptr() != memory.data_ptr() or storage.nbytes() != memory.nbytes():
        _point(x, storage_over(memory), host)
    elif x.shape != host.shape or x.stride() != host.stride():
        _point(x, storage, host)
