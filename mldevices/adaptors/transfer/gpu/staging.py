"""Copies between the host and a CUDA or ROCm GPU, for any library.

All the copies of one move go on one stream, and the host waits for them once, at the end.
While the GPU is busy, uploads overtake its work on a side stream. A download follows that work.
"""

import operator
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import packing, pending
from mldevices.adaptors.transfer.gpu.ring import Ring

T = TypeVar("T")
# The size of each of the two pinned buffers, and of one copy through them.
STAGE = 16 << 20
PIECE = 4 << 20
# Up to this size, the driver's own staging of pageable memory is the quicker.
DIRECT = 1 << 20
# How many bytes may be uploaded ahead of the GPU's work. Their memory can't be used again
# until that work is done, so a loop that never waits would otherwise fill the GPU.
AHEAD = 1 << 30


class _Thread(threading.local):
    # Another thread feeds the GPU, so it may be busy at any moment.
    prefetching = False


thread = _Thread()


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

    def is_done(self, stream_or_event: Any) -> bool: ...

    def wait(self) -> None:
        """Wait for `stream`."""

    def pinned(self, size: int) -> Any:
        """Return an array of bytes in pinned memory."""

    def is_pinned(self, x: Any) -> bool: ...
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

    def upload_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]: ...
    def download_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]: ...


class Link(Runtime):
    """One move's copies to or from one GPU."""

    # True for a library whose packs have won on a real GPU.
    packs_by_default = False

    def __init__(self, gpu: int, up: bool) -> None:
        self.gpu = gpu
        # The caller's stream, and the one that the copies go on.
        self.current = self.stream = self.current_stream()
        if up and (thread.prefetching or not self.is_done(self.current)):
            self.stream = self.side_stream()
        self.overtakes = self.stream is not self.current
        if self.overtakes:
            _leads[type(self), gpu].limit(self.is_done)
        self._sent = 0
        self._held: list[Any] = []
        self._ring: Ring | None = None

    @classmethod
    def run(cls, gpu: int, up: bool, work: Callable[[Self], T]) -> T:
        """Return `work(link)` for this move's link. `pending.finish` ends that."""
        started, key = pending.thread.started, (cls, gpu, up)
        link: Any = started.get(key) or cls(gpu, up)
        try:
            # While it is in use, a move made by the user's own code must not finish it.
            started.pop(key, None)
            return link.call(work)  # type: ignore[no-any-return]
        finally:
            started[key] = link

    def finish(self) -> None:
        ring, self._ring = self._ring, None
        self.wait()
        if ring:
            ring.close()
        if self.overtakes:
            _leads[type(self), self.gpu].add(self._sent, partial(self.record, self.current))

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
        self._sent += sum(map(operator.attrgetter("nbytes"), xs))
        if not self._may_pack(xs, dtype) or self.is_pinned(xs[0]):
            return [self._upload_one(x, x.dtype if dtype is None else dtype) for x in xs]
        return self._packed(xs, dtype, self.upload_pack, self._upload_one)

    def _upload_one(self, x: Any, dtype: Any) -> Any:
        if x.nbytes <= DIRECT and (x.dtype == dtype or not self.is_pinned(x)):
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
                staged = self.ring.take(piece.shape, dtype)
                staged[...] = piece
                self.copy(into, staged)
        return result

    # To the host. A copy straight into pageable memory would make the host wait each time.

    def download(self, xs: list[Any], dtype: Any) -> list[Any]:
        if not self._may_pack(xs, dtype):
            return [self.download_one(x, x.dtype if dtype is None else dtype) for x in xs]
        return self._packed(xs, dtype, self.download_pack, self.download_one)

    def download_one(self, x: Any, dtype: Any) -> Any:
        result = self.empty_on_host(x, dtype)
        whole = 0 < x.nbytes <= PIECE and self.is_contiguous(x)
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


class _Lead:
    """The bytes that were uploaded to one GPU while work from before them is still queued."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Events after work that was overtaken, each with the bytes sent since the one before.
        self._marks: deque[tuple[Any, int]] = deque()
        self._bytes = self._unmarked = 0

    def add(self, size: int, record: Callable[[], Any]) -> None:
        with self._lock:
            self._unmarked += size
            if self._unmarked >= AHEAD // 64:  # An event costs as much as a small copy.
                self._marks.append((record(), self._unmarked))
                self._bytes, self._unmarked = self._bytes + self._unmarked, 0

    def limit(self, is_done: Callable[[Any], bool]) -> None:
        with self._lock:
            while self._bytes > AHEAD and self._marks:
                event, size = self._marks[0]
                if not is_done(event):
                    event.synchronize()
                del self._marks[0]
                self._bytes -= size


_leads: dict[tuple[type, int], _Lead] = defaultdict(_Lead)
