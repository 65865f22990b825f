"""The `sim` device's memory: storages that point into those of the CPU."""

from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch.gpu import HOST, Gpu, on_kernel_of, with_flags_of, without_flags
from mldevices.sim.torch.plugin.generator import GENERATORS

_set = torch.ops.aten.set_.source_Storage_storage_offset
_storage_at = torch._C._construct_storage_from_data_pointer


class Plugin(Gpu):
    type, key = "sim", "PrivateUse1"

    def place(self, device: Any) -> Any:
        if device.index:
            raise RuntimeError(f"{device} does not exist: sim:0 is the only device.")
        return torch.device("sim", 0)

    def adopt(self, host: Any, device: Any) -> Any:
        if host.layout != torch.strided or host.is_nested or host.is_quantized:
            raise NotImplementedError("sim has no sparse, nested or quantized tensors.")
        name = str(host.dtype).removeprefix("torch.")
        if recorder.lacks(name):
            raise TypeError(f"sim:0 is like Metal, which has no {name}. Use float32.")
        host = without_flags(host)
        blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
        return _point(blank, _storage_over(host.untyped_storage()), host)

    def expose(self, x: Any) -> Any:
        storage = x.untyped_storage()
        memory = getattr(storage, "memory", None)
        if memory is None:  # torch has wrapped a bare pointer.
            memory = _storage_at(storage.data_ptr(), HOST, storage.nbytes())
        host = torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())
        return with_flags_of(x, host)

    def follow(self, x: Any, host: Any) -> None:
        storage, memory = x.untyped_storage(), host.untyped_storage()
        if storage.data_ptr() != memory.data_ptr() or storage.nbytes() != memory.nbytes():
            _point(x, _storage_over(memory), host)
        elif x.shape != host.shape or x.stride() != host.stride():
            _point(x, storage, host)

    def generator(self, given: Any, device: Any) -> Any:
        # By default it draws from the CPU's generator, so a seeded run gives the CPU's numbers.
        return given and GENERATORS.get(given._cdata, given)


def _storage_over(memory: Any) -> Any:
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
    on_kernel_of("CPU", _set, x, storage, like.storage_offset(), like.shape, like.stride())
    return x


GPU = Plugin()
