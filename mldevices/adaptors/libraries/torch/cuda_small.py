"""Small moves between the host and a CUDA or ROCm GPU: a plain `to` for each tensor."""

from functools import cache, lru_cache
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

    def finish(self) -> None:
        self.stream.synchronize()


@lru_cache(64)
def _queue_with(gpu: int, key: Any) -> Queue:
    return Queue(gpu)


def current_queue(gpu: int) -> Queue:
    if private.current_stream_key is None or not torch.cuda.is_initialized():
        return Queue(gpu)
    return _queue_with(gpu, private.current_stream_key(gpu))


@cache
def device_of(gpu: int) -> Any:
    return torch.device("cuda", gpu)


def upload(xs: list[Any], gpu: int, dtype: Any, non_blocking: bool) -> list[Any] | None:
    """Start the copies on the current stream. Return None if they are for a `Link`."""
    if staging.thread.prefetching or not staging.is_small(xs):
        return None
    if non_blocking:
        return _send(xs, gpu, dtype, pin=True)
    if is_capturing() or private.is_traced():
        return None
    queue, started = current_queue(gpu), pending.thread.started
    if queue not in started and not queue.stream.query():  # They must overtake its work.
        return None
    try:
        return _send(xs, gpu, dtype, pin=False)
    finally:
        started[queue] = queue


def _send(xs: list[Any], gpu: int, dtype: Any, pin: bool) -> list[Any]:
    """With `pin`, leave the driver no reason to wait for the stream."""
    device, sent = device_of(gpu), []
    for x in xs:
        if dtype and not x.is_pinned():  # A pinned one is cast on the GPU.
            x = x.to(dtype)
        if pin and x.nbytes > staging.ASYNC and not (x.is_pinned() and x.is_contiguous()):
            x = _pinned(x)
        sent.append(x.cuda(device, True))
    return [x.to(dtype) for x in sent] if dtype else sent


def _pinned(x: Any) -> Any:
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
