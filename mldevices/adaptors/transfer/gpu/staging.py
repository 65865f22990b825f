"""Copies between the host and a CUDA or ROCm GPU, for any library.

All the copies of one move go on one stream, and the host waits for them once, at the end; with
`non_blocking`, the caller's stream waits in its place. While the GPU is busy, uploads overtake its
work on a side stream. A download follows that work.
"""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import packing, pending
from mldevices.adaptors.transfer.gpu.lead import leads
from mldevices.adaptors.transfer.gpu.ring import Ring
from mldevices.errors import LeafError

T = TypeVar("T")
# The size of each of the two pinned buffers, and of one copy through them.
STAGE = 16 << 20
PIECE = 4 << 20
# Up to this size, the driver's own staging of pageable memory is the quicker.
DIRECT = 1 << 20
# A larger upload from pageable memory may make the host wait for its stream.
ASYNC = 64 << 10

CAPTURING = (
    "can't be copied to or from the host while a CUDA graph is captured. Only the upload of a "
    "pinned, dense torch tensor can. Move it before the capture."
)
_NBYTES = operator.attrgetter("nbytes")


class _Thread(threading.local):
    # Another thread feeds the GPU, so it may be busy at any moment.
    prefetching = False
    # The move is of a batch that its loader has pinned, on the host.
    has_pinned_batch = False


thread = _Thread()


def is_small(xs: list[Any]) -> bool:
    """Return whether a copy for each array is quicker than any staging or packing."""
    return len(xs) < packing.FEWEST and sum(map(_NBYTES, xs)) <= DIRECT


class Runtime(Protocol):
    """What each library supplies to a `Link`."""

    def current_stream(self) -> Any: ...

    def side_stream(self) -> Any:
        """Return a stream that waits for no other."""

    def call(self, work: Callable[[Any], T]) -> T:
        """Return `work(self)`, with the GPU and `stream` current meanwhile.

        Only calls into C may put the caller's back, as Ctrl-C can stop any other before it starts.
        """

    def record(self, stream: Any) -> Any:
        """Return an event, whose `synchronize` waits for all that is now on `stream`."""

    @staticmethod
    def is_done(stream_or_event: Any) -> bool: ...

    def is_capturing(self) -> bool:
        """Return whether `current` is being captured into a graph. A query would spoil that."""

    def follow(self, event: Any) -> None:
        """Make `current` wait for `event`."""

    def wait(self) -> None:
        """Wait for `stream`."""

    def pinned(self, size: int) -> Any:
        """Return an array of bytes in pinned memory."""

    @staticmethod
    def is_pinned(x: Any) -> bool: ...
    def is_contiguous(self, x: Any) -> bool: ...

    def empty(self, like: Any, dtype: Any) -> Any:
        """Return a dense array in the memory format of `like`, for use on `current`."""

    def empty_on_host(self, like: Any, dtype: Any) -> Any: ...

    def in_memory_order(self, dense: Any, other: Any) -> tuple[Any, Any]:
        """Return views of both, with their axes in the order that makes `dense` contiguous."""

    def copy(self, target: Any, source: Any) -> None:
        """Start a copy between the GPU and contiguous, pinned memory."""

    def send(self, x: Any, dtype: Any) -> Any:
        """Start to upload a small array, with any cast done on the host."""

    def fetch(self, x: Any, dtype: Any) -> Any:
        """Download a small array, and wait for it."""

    def upload_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]: ...
    def download_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]: ...


class Link(Runtime):
    """One move's copies to or from one GPU."""

    # True for a library whose packs have won on a real GPU.
    packs_by_default = False

    def __init__(self, gpu: int, may_overtake: bool, non_blocking: bool) -> None:
        self.gpu, self.non_blocking = gpu, non_blocking
        # The caller's stream, and the one that the copies go on.
        self.current = self.stream = self.current_stream()
        if self.is_capturing():
            raise LeafError(CAPTURING)
        self._lead = leads[type(self), gpu]
        self.overtakes = may_overtake and (thread.prefetching or not self.is_done(self.current))
        if self.overtakes:
            self.stream = self.side_stream()
            self._lead.wait_for_room(self.is_done)
        if self._lead.kept:
            self._lead.release(self.is_done)
        self._sent = self._staged = 0
        self._held: list[Any] = []
        self._ring: Ring | None = None

    @classmethod
    def run(
        cls,
        gpu: int,
        work: Callable[[Self], T],
        may_overtake: bool = False,
        non_blocking: bool = False,
    ) -> T:
        """Return `work(link)` for this move's link. `pending.finish` ends that."""
        started, key = pending.thread.started, (cls, gpu, may_overtake, non_blocking)
        link: Any = started.get(key) or cls(gpu, may_overtake, non_blocking)
        try:
            # While it is in use, a move made by the user's own code must not finish it.
            started.pop(key, None)
            return link.call(work)  # type: ignore[no-any-return]
        finally:
            started[key] = link

    @classmethod
    def start_upload(cls, gpu: int, xs: list[Any], dtype: Any, non_blocking: bool) -> list[Any]:
        # A prefetching thread can afford to wait, and its loader may refill the sources.
        non_blocking = non_blocking and not thread.prefetching
        # On the caller's stream memory is reused in order, so that needs no wait for room.
        in_order = non_blocking and (
            is_small(xs) or (cls.is_pinned(xs[0]) and leads[cls, gpu].is_full(cls.is_done))
        )
        return cls.run(gpu, lambda link: link.upload(xs, dtype), not in_order, non_blocking)

    def finish(self) -> None:
        ring, self._ring = self._ring, None
        if self.non_blocking:
            if self.overtakes:
                self.follow(self.record(self.stream))
            if self._held:
                self._lead.kept.append((self.record(self.stream), (self._held, ring)))
        else:
            if thread.prefetching:  # torch's sync debug mode would report a wait for a stream.
                self.record(self.stream).synchronize()
            else:
                self.wait()
            if ring:
                ring.close()
        tied_up = self._sent if self.overtakes else self._staged
        if tied_up:
            self._lead.add(tied_up, partial(self.record, self.current))

    def hold(self, arrays: Any) -> None:
        """Keep memory from being used again until the work on this link has ended."""
        self._held.append(arrays)

    @property
    def ring(self) -> Ring:
        if self._ring is None:
            self._ring = Ring(STAGE, self.pinned, lambda: self.record(self.stream).synchronize)
        return self._ring

    # To the GPU.

    def upload(self, xs: list[Any], dtype: Any) -> list[Any]:
        """Here and in `download`, the arrays have one dtype, or with None each keeps its own."""
        if self.non_blocking:
            self._held += filter(self.is_pinned, xs)
        follows = self.follow_writes(xs)
        if self._may_pack(xs, dtype) and not (follows or self.is_pinned(xs[0])):
            results = self._packed(xs, dtype, self.upload_pack, self._upload_one)
        else:
            results = [self._upload_one(x, x.dtype if dtype is None else dtype) for x in xs]
        self._sent += sum(map(_NBYTES, results))
        return results

    def follow_writes(self, xs: list[Any]) -> bool:
        """Stay behind the queued work if that may still write to `xs`, and return whether so.

        It may, if they are pinned: they could be the result of ``.to("cpu", non_blocking=True)``.
        """
        is_whole = thread.prefetching or thread.has_pinned_batch
        if is_whole or not self.overtakes or not any(map(self.is_pinned, xs)):
            return False
        self.stream.wait_event(self.record(self.current))
        return True

    def _upload_one(self, x: Any, dtype: Any) -> Any:
        limit = ASYNC if self.non_blocking else DIRECT
        small = x.nbytes // x.itemsize * dtype.itemsize <= limit
        if small and (x.dtype == dtype or not self.is_pinned(x)):
            return self.send(x, dtype)
        result = self.empty(x, dtype)
        target, source = self.in_memory_order(result, x)
        ready = self.is_pinned(x) and self.is_contiguous(source)
        if ready and x.dtype == dtype:
            self.copy(target, source)
            return result
        for into, piece in _pieces(target, source):
            if ready:
                self.copy(into, piece)  # The GPU casts it.
            else:
                staged = self.stage(piece.shape, dtype)
                staged[...] = piece
                self.copy(into, staged)
        return result

    def stage(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a pinned array to fill. Start its upload before asking for the next."""
        if not self.non_blocking or self._staged >= 2 * STAGE:
            return self.ring.take(shape, dtype)
        # It is in use until the GPU gets there, so it is no larger than it must be.
        if not self._staged:
            self._lead.wait_for_room(self.is_done)
        memory = self.pinned(math.prod(shape) * dtype.itemsize)
        self._staged += memory.nbytes
        self.hold(memory)
        return memory.view(dtype).reshape(shape)

    # To the host.

    def download(self, xs: list[Any], dtype: Any) -> list[Any]:
        if not self._may_pack(xs, dtype):
            return [self._download_one(x, x.dtype if dtype is None else dtype) for x in xs]
        return self._packed(xs, dtype, self.download_pack, self._download_one)

    def _download_one(self, x: Any, dtype: Any) -> Any:
        if x.nbytes <= DIRECT:
            return self.fetch(x, dtype)
        result = self.empty_on_host(x, dtype)
        whole = x.nbytes <= PIECE and self.is_contiguous(x)
        for into, piece in [(result, x)] if whole else _pieces(*self.in_memory_order(result, x)):
            self.receive(piece, partial(operator.setitem, into, ...))
        return result

    def receive(self, x: Any, read: Callable[[Any], Any]) -> None:
        """Start to bring `x` into pinned memory, and have `read` called with that on arrival."""
        staged = self.ring.take(x.shape, x.dtype)
        self.copy(staged, x)
        self.ring.then(partial(read, staged))

    # Packs.

    def _may_pack(self, xs: list[Any], dtype: Any) -> bool:
        many = len(xs) >= packing.FEWEST and dtype is not None
        return many and packing.enabled(self.packs_by_default)

    def _packed(
        self,
        xs: list[Any],
        dtype: Any,
        together: Callable[[list[Any], Any], Sequence[Any]],
        singly: Callable[[Any, Any], Any],
    ) -> list[Any]:
        sizes = [x.nbytes if self.is_contiguous(x) else 0 for x in xs]
        packs, alone = packing.packs([x.shape for x in xs], sizes)
        results = {i: singly(xs[i], dtype) for i in alone}
        for pack in packs:
            results.update(zip(pack, together([xs[i] for i in pack], dtype)))
        return [results[i] for i in range(len(xs))]


def _pieces(target: Any, source: Any) -> Iterator[tuple[Any, Any]]:
    count = PIECE // max(target.itemsize, source.itemsize)
    return (
        zip(host.chunks(target, count), host.chunks(source, count)) if source.nbytes else iter(())
    )
