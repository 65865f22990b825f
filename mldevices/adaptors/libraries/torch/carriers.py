"""A batch between the host and a CUDA or ROCm GPU: a few tensors, which are not sorted by dtype."""

from typing import Any

import torch

from mldevices.adaptors.libraries.torch import cuda, cuda_small
from mldevices.adaptors.transfer.gpu import staging
from mldevices.adaptors.transfer.mover import Carrier
from mldevices.devices.libraries.torch import private
from mldevices.interrupts import raise_if_interrupt

Tensor = torch.Tensor


def to_gpu(gpu: int, non_blocking: bool) -> Carrier:
    device = cuda_small.device_of(gpu)

    def carry(xs: list[Any], moved: dict[int, Any]) -> bool:
        size = xs[0].is_cpu and _size(xs)
        if not size:
            return False
        if size <= staging.DIRECT and not staging.thread.prefetching:
            queue = cuda_small.current_queue(gpu)
            if non_blocking and not queue.is_capturing():
                for x in xs:
                    moved[id(x)] = queue.send_later(x, device)
                return True
            if not private.is_recorded() and queue.is_free():
                try:
                    for x in xs:
                        moved[id(x)] = x.cuda(device, True)
                finally:  # A blocking last copy won't do: it may be empty, or end with a kernel.
                    queue.stream.synchronize()
                return True
        return cuda.carry(xs, gpu, non_blocking, moved)

    return carry


def to_host(xs: list[Any], moved: dict[int, Any]) -> bool:
    size = xs[0].is_cuda and _size(xs)
    if not size:
        return False
    if size > staging.DIRECT or cuda_small.current_queue(xs[0].get_device()).is_capturing():
        return cuda.carry(xs, xs[0].get_device(), False, moved)
    for x in xs:
        moved[id(x)] = x.cpu()
    return True


def _size(xs: list[Any]) -> int:
    """Return the bytes of `xs`, or 0 if one is special or shares its memory.

    This is `TorchMover.may_overlap` and the sum of `staging.is_small` in one pass, for speed.
    """
    if type(xs[0]) is not Tensor:
        return 0
    size, addresses = 0, {0}  # Memory that is empty or was freed is at 0.
    try:
        for x in xs:
            size += x.nbytes
            addresses.add(x.untyped_storage().data_ptr())
    except RuntimeError as error:  # It is sparse or wrapped.
        raise_if_interrupt(error)
        return 0
    return size if len(addresses) > len(xs) else 0
