"""Making tensors again as they were, from what a move made of them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from mldevices.adaptors.transfer import host


def memory_of(x: Any) -> tuple[Any, int] | None:
    plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    if not plain or x.requires_grad or x.is_quantized or x.is_conj() or x.is_neg():
        return None
    address = x.untyped_storage().data_ptr()
    return (x.device, address) if address and not host.is_broadcast(x.shape, x.stride()) else None


def _layout(x: Any) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride()


def make_undo(xs: list[Any]) -> Callable[[list[Any]], list[Any]]:
    notes: list[Any] = [
        (weakref.ref(x), memory_of(x), x.untyped_storage().nbytes(), x.dtype, *_layout(x))
        for x in xs
    ]

    def remake(results: list[Any]) -> list[Any]:
        storages, made = {}, []
        for (alive, memory, size, dtype, *layout), result in zip(notes, results, strict=True):
            assert memory
            x = alive()
            if x is None:  # Otherwise the user still has the tensor itself.
                if memory not in storages:
                    blank = torch.empty(size, dtype=torch.uint8, device=memory[0])
                    storages[memory] = blank.untyped_storage()
                x = torch.empty(0, dtype=dtype, device=memory[0]).set_(storages[memory], *layout)
                x.copy_(result.detach())
            made.append(x)
        return made

    return remake
