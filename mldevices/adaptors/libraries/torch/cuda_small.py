"""Small moves between the host and a CUDA or ROCm GPU: a plain `to` for each tensor."""

from collections import defaultdict
from functools import cache
from typing import Any

import torch

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import pending, staging
from mldevices.devices.libraries.torch import private
from mldevices.errors import LeafError

is_capturing = torch.cuda.is_current_stream_capturing


class Queue:
    """A stream of the caller's. Making torch's objects costs as much as a copy, so it is kept."""

    def __init__(self, gpu: int) -> None:
        self.stream = torch.cuda.current_stream(gpu)
        self._is_default = not self.stream.cuda_stream  # That one can't be captured.

    def is_free(self) -> bool:
        """Return whether a move may copy on it and wait: it holds no work but this move's."""
        if not self._is_default and is_capturing():
            return False
        return self.stream.query() or self in pending.thread.started

    def finish(self) -> None:
        self.stream.synchronize()


# By GPU, and then by handle.
_queues: dict[int, dict[int, Queue]] = defaultdict(dict)


def current_queue(gpu: int) -> Queue:
    queues = _queues[gpu]
    if not queues:
        torch.cuda.init()  # Asking for a handle would start the driver without torch's settings.
    handle = private.current_stream_handle(gpu)
    return queues.get(handle) or queues.setdefault(handle, Queue(gpu))


@cache
def device_of(gpu: int) -> Any:
    return torch.device("cuda", gpu)


def upload(xs: list[Any], gpu: int, dtype: Any, non_blocking: bool) -> list[Any] | None:
    """Start the copies on the current stream. Return None if they are for a `Link`."""
    if staging.thread.prefetching or not staging.is_small(xs):
        return None
    if non_blocking:
        return _send(xs, gpu, dtype, pin=True)
    queue = current_queue(gpu)
    if not queue.is_free():
        return None
    try:
        return _send(xs, gpu, dtype, pin=False)
    finally:
        pending.thread.started[queue] = queue


def _send(xs: list[Any], gpu: int, dtype: Any, pin: bool) -> list[Any]:
    """With `pin`, leave the driver no reason to wait for the stream."""
    device, sent = device_of(gpu), []
    for x in xs:
        wanted = dtype or x.dtype
        if x.dtype is not wanted and not x.is_pinned():  # A pinned one is cast on the GPU.
            x = x.to(wanted)
        x = (for_async(x) if pin else x).cuda(device, True)
        sent.append(x if x.dtype is wanted else x.to(wanted))
    return sent


def for_async(x: Any) -> Any:
    """Return `x`, or a pinned copy if the driver might wait for the stream to upload it."""
    if x.nbytes <= staging.ASYNC or (x.is_pinned() and x.is_contiguous()) or not x.is_cpu:
        return x
    if is_capturing():
        _check_capturable(x)
    elif not (x.is_quantized or x.is_nested or private.is_traced()):
        return torch.empty_like(x, pin_memory=True).copy_(x)
    return x


def capture(xs: list[Any], gpu: int, dtype: Any) -> list[Any]:
    for x in xs:
        _check_capturable(x)
    return _send(xs, gpu, dtype, pin=False)


def _check_capturable(x: Any) -> None:
    """Each replay of the graph reads the source again, so nothing may be staged."""
    if not (x.is_cpu and x.is_pinned() and host.is_dense(x.shape, x.stride(), 1)):
        raise LeafError(staging.CAPTURING)
