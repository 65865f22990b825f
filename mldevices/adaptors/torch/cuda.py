"""torch's side of the copies to, from and between CUDA or ROCm GPUs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from mldevices.adaptors.torch import private
from mldevices.adaptors.transfer import gpu as staging
from mldevices.adaptors.transfer import host, pending
from mldevices.adaptors.transfer.gpu import Lead, leads
from mldevices.adaptors.walk.kinds import ATOMS
from mldevices.errors import LeafError
from mldevices.interrupts import raise_if_interrupt

# For each dtype that is to change: the function that casts it.
Casts = Mapping[torch.dtype, Callable[[Tensor], Tensor]]
# These skip the argument parsing of `Tensor.to`, which costs as much as a small cast.
_CASTS = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}
is_capturing = torch.cuda.is_current_stream_capturing
_HELD = 32
_IS_HIP = bool(torch.version.hip)
_pinned_addresses: set[int] = set()


class Queue:
    """A stream of the caller's. Making torch's objects costs as much as a copy, so it is kept."""

    def __init__(self, gpu: int) -> None:
        self.device, self.stream = device_of(gpu), torch.cuda.current_stream(gpu)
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

    def send_later(self, x: Tensor, device: torch.device, non_blocking: bool) -> Tensor:
        """Start an upload that the host won't wait for. The stream must not be capturing."""
        may_wait = _IS_HIP or x.nbytes > staging.ASYNC
        if may_wait and not (_seems_pinned(x) and x.is_contiguous()):
            x = _pinned(x)
        # torch keeps only its own pinned memory until the copy has run. Asking whether memory is
        # pinned, or for an event, costs as much as the copy, so small sources share one event.
        memory, sent = x.untyped_storage(), x.cuda(device, non_blocking)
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
def device_of(gpu: int) -> torch.device:
    return torch.device("cuda", gpu)


def is_small_and_unshared(xs: list[Tensor]) -> bool:
    """Return whether `upload_small` and `download_small` may take a few tensors as they are.

    This is `TorchMover.may_overlap` and the sum of `gpu.is_small` in one pass, for speed.
    """
    if type(xs[0]) is not Tensor or private.is_recorded():
        return False
    size, addresses = 0, {0}  # Memory that is empty or was freed is at 0.
    try:
        for x in xs:
            size += x.nbytes
            addresses.add(x.untyped_storage().data_ptr())
    except RuntimeError as error:  # It is sparse or wrapped.
        raise_if_interrupt(error)
        return False
    return size <= staging.DIRECT and len(addresses) > len(xs)


def upload_small(
    xs: list[Tensor], gpu: int, casts: Casts, non_blocking: bool
) -> list[Tensor] | None:
    """Start a plain copy for each, on the current stream. Return None if they are for a `Link`."""
    if staging.thread.prefetching:
        return None
    queue = current_queue(gpu)
    if non_blocking and not queue.is_capturing():
        return _upload_each(xs, queue.device, casts, queue.send_later)
    if not queue.is_free():
        return None
    # A blocking last copy won't do for a wait: it may be empty, or end with a kernel.
    pending.thread.started[queue] = queue
    xs = _cast_each(xs, casts) if casts else xs  # No queued work is left to write a pinned one.
    device = queue.device
    return [x.cuda(device, True) for x in xs]


def _upload_each(
    xs: list[Tensor], device: torch.device, casts: Casts, send: Callable[..., Tensor]
) -> list[Tensor]:
    sent = []
    for x in xs:
        cast = casts.get(x.dtype) if casts else None
        if cast is None:
            sent.append(send(x, device, True))
        elif x.is_pinned():  # Queued work may still be writing it, so the GPU casts it.
            sent.append(cast(send(x, device, True)))
        else:
            sent.append(send(cast(x), device, True))
    return sent


def download_small(xs: list[Tensor], casts: Casts) -> list[Tensor] | None:
    """Copy each to the host, and wait. Return None while a graph is captured."""
    if current_queue(xs[0].get_device()).is_capturing():
        return None
    arrived = list(map(Tensor.cpu, xs))
    return _cast_each(arrived, casts) if casts else arrived


def cast_to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return _CASTS.get(dtype) or partial(Tensor.to, dtype=dtype)


def _cast_each(xs: list[Tensor], casts: Casts) -> list[Tensor]:
    return [cast(x) if (cast := casts.get(x.dtype)) else x for x in xs]


def _casts_for(xs: list[Tensor], dtype: torch.dtype) -> Casts:
    return {} if xs[0].dtype is dtype else {xs[0].dtype: cast_to(dtype)}


def _seems_pinned(x: Tensor) -> bool:
    """Pinned memory is used again and again. A stale answer could only make the host wait."""
    address = x.data_ptr()
    if address not in _pinned_addresses and x.is_pinned():
        if len(_pinned_addresses) > 1024:
            _pinned_addresses.clear()
        _pinned_addresses.add(address)
    return address in _pinned_addresses


def _pinned(x: Tensor) -> Tensor:
    """Return a pinned copy, which leaves the driver no reason to wait for the stream."""
    if not x.is_cpu or x.is_quantized or x.is_nested or private.is_traced():
        return x
    return torch.empty_like(x, pin_memory=True).copy_(x)


def capture(xs: list[Tensor], gpu: int, dtype: torch.dtype) -> list[Tensor]:
    for x in xs:
        check_capturable(x)
    return _upload_each(xs, device_of(gpu), _casts_for(xs, dtype), Tensor.cuda)


def check_capturable(x: Tensor) -> None:
    """Each replay of the graph reads the source again, so nothing may be staged."""
    if not (x.is_cpu and x.is_pinned() and host.is_dense(x.shape, x.stride(), 1)):
        raise LeafError(staging.CAPTURING)


_CPU = torch.device("cpu")
_SHAPE = attrgetter("shape")
_has_names = getattr(Tensor, "has_names", None)  # Newer versions have no named tensors.


@cache
def _side_stream(gpu: int) -> torch.Stream:
    # With priority, a cast on it needn't wait until the caller's kernels leave room.
    return torch.cuda.Stream(gpu, priority=-1)


class Link(staging.Link[Tensor, torch.dtype]):
    packs_by_default = True
    is_hip = _IS_HIP

    def __init__(self, gpu: int, may_overtake: bool, non_blocking: bool) -> None:
        self.device = device_of(gpu)
        super().__init__(gpu, may_overtake, non_blocking)

    def current_stream(self) -> torch.Stream:
        return current_queue(self.gpu).stream

    def side_stream(self) -> torch.Stream:
        return _side_stream(self.gpu)

    def call(self, work: Callable[[Any], staging.T]) -> staging.T:
        if not self.overtakes:
            return work(self)
        return private.call_on_stream(self.stream, self.current, partial(work, self))

    def record(self, stream: torch.Stream) -> torch.Event:
        return stream.record_event()

    @staticmethod
    def is_done(stream_or_event: Any) -> bool:
        return bool(stream_or_event.query())

    def is_capturing(self) -> bool:
        return bool(is_capturing())

    def follow(self, event: Any) -> None:
        self.current.wait_event(event)

    def wait(self) -> None:
        self.stream.synchronize()

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=_CPU, pin_memory=True)

    is_pinned = staticmethod(Tensor.is_pinned)
    is_contiguous = staticmethod(Tensor.is_contiguous)

    def empty(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(like, device=self.device, dtype=dtype)

    def empty_on_host(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty_like(like, device=_CPU, dtype=dtype)

    def in_memory_order(self, dense: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        if dense.is_contiguous():
            return dense, other
        axes = host.memory_order(dense.stride())[0]
        return dense.permute(axes), other.permute(axes)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def send(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return (x if x.dtype is dtype else x.to(dtype)).to(self.device, non_blocking=True)

    def fetch(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.cpu().to(dtype)

    def upload(self, xs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        results: list[Tensor] = super().upload(xs, dtype)
        if self.overtakes:
            for x in results:
                x.record_stream(self.current)
        return results

    # Each result owns its memory. Views of a pack would keep all of it alive, be saved whole,
    # and share one version counter in autograd.

    def upload_pack(self, xs: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        lengths = [x.shape[0] for x in xs]
        staged = self.stage((sum(lengths), *xs[0].shape[1:]), xs[0].dtype)
        arrived = torch.cat(xs, out=staged).to(self.device, non_blocking=True).to(dtype)
        results = _allocate(xs, self.device, dtype)
        torch.split_with_sizes_copy(arrived, lengths, out=results)
        return results

    def download_pack(self, xs: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
        def unpack(staged: Tensor) -> None:
            torch.split_with_sizes_copy(staged.to(dtype), [x.shape[0] for x in xs], out=results)

        results = _allocate(xs, _CPU, dtype)
        self.receive(torch.cat(xs), unpack)
        return results


def _allocate(xs: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Return an empty tensor for each of a pack. A call with no options is much the quickest."""
    results: list[Tensor] = []
    for _, alike in groupby(xs, _SHAPE):
        first, *rest = alike
        empty = torch.empty_like(first, device=device, dtype=dtype)
        results += [empty, *map(torch.empty_like, [empty] * len(rest))]
    return results


@contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Give a new thread the caller's stream, and touch no other GPU."""
    with torch.cuda.device(stream.device_index):
        torch.cuda.set_stream(stream)
        yield


def send(
    xs: list[Tensor], device: torch.device, dtype: torch.dtype, non_blocking: bool
) -> list[Tensor]:
    """Start to move tensors to another place, where both places are the host or a GPU."""
    if private.is_traced():
        return [x.to(device, dtype) for x in xs]
    torch.cuda.init()  # In a forked process this says what is wrong, and a stream's calls don't.
    source = xs[0].device
    if source.type == device.type:  # torch orders both GPUs' current streams.
        if _need_not_wait(non_blocking):
            return [x.to(device, dtype) for x in xs]
        return Link.run(device.index, lambda _: [x.to(device, dtype) for x in xs])
    gpu = device.index if source.type == "cpu" else source.index
    if _are_plain(xs):
        return _send_plain(xs, gpu, dtype, non_blocking)
    plain = [x for x in xs if _are_plain([x])]
    moved = dict(zip(map(id, plain), _send_plain(plain, gpu, dtype, non_blocking))) if plain else {}
    return [
        moved[id(x)] if id(x) in moved else _send_special(x, device, dtype, non_blocking)
        for x in xs
    ]


def _need_not_wait(non_blocking: bool) -> bool:
    return bool((non_blocking and not staging.thread.prefetching) or is_capturing())


def keep_pinned(xs: list[Tensor], gpu: int) -> None:
    """Keep other libraries' pinned memory until its upload has ended. torch only keeps its own."""
    pinned = list(filter(Tensor.is_pinned, xs))
    if pinned and not is_capturing():
        Link.run(gpu, lambda link: link.hold(pinned), non_blocking=True)


def _are_plain(xs: list[Tensor]) -> bool:
    """Return whether the tensors are only their values."""
    grads = torch.is_grad_enabled()
    for x in xs:
        if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or x.is_quantized:
            return False
        # torch resolves a lazy conjugate or negation on the host before an async copy has arrived.
        if x.is_conj() or x.is_neg() or (grads and x.requires_grad):
            return False
    return not (_has_names and any(map(_has_names, xs)))


def _send_plain(xs: list[Tensor], gpu: int, dtype: torch.dtype, non_blocking: bool) -> list[Tensor]:
    sent, casts = None, _casts_for(xs, dtype)
    if staging.is_small(xs):
        sent = (
            upload_small(xs, gpu, casts, non_blocking)
            if xs[0].is_cpu
            else download_small(xs, casts)
        )
    return sent or _by_link(xs, gpu, dtype, non_blocking)


def _by_link(xs: list[Tensor], gpu: int, dtype: torch.dtype, non_blocking: bool) -> list[Tensor]:
    if is_capturing():
        return capture(xs, gpu, dtype)
    if xs[0].is_cpu:
        return Link.start_upload(gpu, xs, dtype, non_blocking)
    return Link.run(gpu, lambda link: link.download(xs, dtype))


def _send_special(
    x: Tensor, device: torch.device, dtype: torch.dtype, non_blocking: bool
) -> Tensor:
    """Use the tensor's own `to`; on the side stream, if all its memory can be recorded."""

    def upload(link: Link) -> Any:
        link.follow_writes(_parts(x) or [])
        result = x.to(device, dtype, non_blocking=True)
        if link.overtakes:
            _record([result], link.current)
        return result

    if is_capturing():
        check_capturable(x)
    if device.type == "cpu":
        return x.to(device, dtype)
    if _need_not_wait(non_blocking):
        sent = x.to(device, dtype, non_blocking=True)
        keep_pinned(_parts(x) or [], device.index)
        return sent
    return Link.run(device.index, upload, may_overtake=_parts(x) is not None)


def _parts(root: Tensor) -> list[Tensor] | None:
    """Return plain tensors that hold all the memory of `root`, or None if they aren't known."""
    tensors, parts = [root], []
    for x in tensors:
        cls, attributes = type(x), list(vars(x).values())
        if cls.to is not Tensor.to or x.is_quantized:
            return None
        if x.is_sparse and not private.READS_UNCOALESCED:
            return None
        if hasattr(cls, "__tensor_flatten__"):
            attributes = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        elif cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
            parts += _own_parts(x)
        # Any other wrapper's memory is that of its attributes, if they hide none.
        elif not attributes or not all(isinstance(v, (Tensor, *ATOMS)) for v in attributes):
            return None
        inner = [value for value in attributes if isinstance(value, Tensor)]
        tensors += [value for value in inner if not any(value is seen for seen in tensors)]
    return parts


def _own_parts(x: Tensor) -> list[Tensor]:
    x = x.detach()
    if x.is_nested:
        return [x.values()]
    if x.layout == torch.strided or x.is_mkldnn:
        return [x if type(x) is Tensor else x.as_subclass(Tensor)]
    if x.layout == torch.sparse_coo:
        return list(private.coo_parts(x))
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [x.values(), x.crow_indices(), x.col_indices()]
    return [x.values(), x.ccol_indices(), x.row_indices()]


def _record(xs: list[Tensor], stream: torch.Stream) -> None:
    """Tell the allocator that `stream` uses memory which may have come from another."""
    for part in xs if _are_plain(xs) else [part for x in xs for part in _parts(x) or ()]:
        # Memory from DLPack can't be resized. It is another allocator's, and torch's may assert.
        if part.is_cuda and part.untyped_storage().resizable():
            part.record_stream(stream)


def claim(xs: list[Tensor]) -> None:
    """Take over prefetched tensors, on a stream that may not be the one they were sent for."""
    on_gpu = [x for x in xs if x.is_cuda]
    if on_gpu:
        _record(on_gpu, torch.cuda.current_stream(on_gpu[0].get_device()))


def empty_cache(gpu: int) -> None:
    leads[Link, gpu].release(Link.is_done)
    release(gpu)
    if torch.cuda.is_initialized():
        private.empty_pinned_cache()
