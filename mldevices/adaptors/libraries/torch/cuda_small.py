"""Small moves between the host and a CUDA or ROCm GPU: a plain `to` for each tensor."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import pending, staging
from mldevices.adaptors.transfer.gpu.lead import Lead
from mldevices.devices.libraries.torch import private
from mldevices.errors import LeafError

is_capturing = torch.cuda.is_current_stream_capturing
_HELD = 32
_pinned_addresses: set[int] = set()


class Queue:
    """A stream of the caller's. Making torch's objects costs as much as a copy, so it is kept."""

    def __init__(self, gpu: int) -> None:
        self.stream = torch.cuda.current_stream(gpu)
        self._is_default = not self.stream.cuda_stream  # That one can't be captured.
        # The sources of the latest uploads, and those of earlier ones, behind their events.
        self._held: list[Any] = []
        self._earlier = Lead()

    def is_capturing(self) -> bool:
        return not self._is_default and bool(is_capturing())

    def is_free(self) -> bool:
        """Return whether a move may copy on it and wait: it holds no work but this move's."""
        if self.is_capturing():
            return False
        return self.stream.query() or self in pending.thread.started

    def finish(self) -> None:
        self.stream.synchronize()

    def send_later(self, x: Any, device: Any) -> Any:
        """Start an upload that the host won't wait for. The stream must not be capturing."""
        if x.nbytes > staging.ASYNC and not (_seems_pinned(x) and x.is_contiguous()):
            x = _pinned(x)
        # torch keeps only its own pinned memory until the copy has run. Asking whether memory is
        # pinned, or for an event, costs as much as the copy, so small sources share one event.
        memory, sent = x.untyped_storage(), x.cuda(device, True)
        is_large = memory.nbytes() > staging.DIRECT
        if not is_large or x.is_pinned():
            self._held.append(memory)
            if is_large or len(self._held) >= _HELD:
                self.release()
        return sent

    def release(self) -> None:
        """Drop the sources whose uploads have ended, and have the rest follow when theirs do."""
        held, self._held = self._held, []
        if held:
            self._earlier.kept.append((self.stream.record_event(), held))
        self._earlier.release(torch.cuda.Event.query)


# By GPU, and then by handle.
_queues: dict[int, dict[int, Queue]] = defaultdict(dict)


def current_queue(gpu: int) -> Queue:
    queues = _queues[gpu]
    if not queues:
        torch.cuda.init()  # Asking for a handle would start the driver without torch's settings.
    handle = private.current_stream_handle(gpu)
    return queues.get(handle) or queues.setdefault(handle, Queue(gpu))


def release(gpu: int) -> None:
    for queue in list(_queues[gpu].values()):
        queue.release()
    _pinned_addresses.clear()


@cache
def device_of(gpu: int) -> Any:
    return torch.device("cuda", gpu)


def upload(xs: list[Any], gpu: int, dtype: Any, non_blocking: bool) -> list[Any] | None:
    """Start the copies on the current stream. Return None if they are for a `Link`."""
    if staging.thread.prefetching or not staging.is_small(xs):
        return None
    queue = current_queue(gpu)
    if non_blocking and not queue.is_capturing():
        return _send(xs, gpu, dtype, queue.send_later)
    if not queue.is_free():
        return None
    try:
        return _send(xs, gpu, dtype, _send_now)
    finally:
        pending.thread.started[queue] = queue


def _send(xs: list[Any], gpu: int, dtype: Any, send: Callable[[Any, Any], Any]) -> list[Any]:
    device, sent = device_of(gpu), []
    for x in xs:
        wanted = dtype or x.dtype
        if x.dtype is not wanted and not x.is_pinned():  # A pinned one is cast on the GPU.
            x = x.to(wanted)
        x = send(x, device)
        sent.append(x if x.dtype is wanted else x.to(wanted))
    return sent


def _send_now(x: Any, device: Any) -> Any:
    return x.cuda(device, True)


def _seems_pinned(x: Any) -> bool:
    """Pinned memory is used again and again. A stale answer could only make the host wait."""
    address = x.data_ptr()
    if address not in _pinned_addresses and x.is_pinned():
        if len(_pinned_addresses) > 1024:
            _pinned_addresses.clear()
        _pinned_addresses.add(address)
    return address in _pinned_addresses


def _pinned(x: Any) -> Any:
    """Return a pinned copy, which leaves the driver no reason to wait for the stream."""
    if not x.is_cpu or x.is_quantized or x.is_nested or private.is_traced():
        return x
    return torch.empty_like(x, pin_memory=True).copy_(x)


def capture(xs: list[Any], gpu: int, dtype: Any) -> list[Any]:
    for x in xs:
        check_capturable(x)
    return _send(xs, gpu, dtype, _send_now)


def check_capturable(x: Any) -> None:
    """Each replay of the graph reads the source again, so nothing may be staged."""
    if not (x.is_cpu and x.is_pinned() and host.is_dense(x.shape, x.stride(), 1)):
        raise LeafError(staging.CAPTURING)
