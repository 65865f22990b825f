"""Copies between the host and a CUDA or ROCm GPU, for any library.

All the copies of one move go on one stream, and the host waits for them once, at the end; with
`non_blocking`, the caller's stream waits in its place. While the GPU is busy, uploads overtake its
work on a side stream. A download follows that work.
"""

import math
import operator
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import EllipsisType
from typing import Any, Protocol, Self, TypeVar

from mldevices.adaptors.transfer import host, pending
from mldevices.errors import LeafError


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def wait_event(self, event: Event, /) -> None: ...


class Dtype(Protocol):
    @property
    def itemsize(self) -> int: ...


class DeviceArray(Protocol):
    """What staging uses of a library's array, on the GPU or on the host."""

    shape: tuple[int, ...]
    dtype: Any
    itemsize: int
    nbytes: int

    def __getitem__(self, index: slice, /) -> Self: ...
    def __setitem__(self, index: EllipsisType, values: Self, /) -> None: ...
    def view(self, dtype: Dtype, /) -> Self: ...
    def reshape(self, shape: tuple[int, ...], /) -> Self: ...


# A library's arrays and dtypes.
A = TypeVar("A", bound=DeviceArray)
D = TypeVar("D", bound=Dtype, contravariant=True)

# Memory that was filled ahead of the GPU's work can't be used again until that work is done, so a
# loop that never waits would fill the GPU. It may be this many bytes, or this many moves, ahead.
AHEAD = 64 << 20
_MOVES = 2

IsDone = Callable[[Event], bool]


class Lead:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Events on the caller's stream, each with the bytes sent since the one before.
        self._marks: deque[tuple[Event, int]] = deque()
        self._bytes = self._unmarked = 0
        # Host memory that copies still read, each with the event that follows them.
        self.kept: deque[tuple[Event, object]] = deque()

    def add(self, size: int, record: Callable[[], Event]) -> None:
        with self._lock:
            self._unmarked += size
            if self._unmarked >= AHEAD // 16:  # An event costs as much as a small copy.
                self._marks.append((record(), self._unmarked))
                self._bytes, self._unmarked = self._bytes + self._unmarked, 0

    def is_full(self, is_done: IsDone) -> bool:
        with self._lock:
            while self._bytes > AHEAD and len(self._marks) > _MOVES:
                event, size = self._marks[0]
                if not is_done(event):
                    return True
                del self._marks[0]
                self._bytes -= size
            return False

    def wait_for_room(self, is_done: IsDone) -> None:
        """Wait for the oldest work only, so that the GPU always has more to do."""
        with self._lock:
            while self.is_full(is_done):
                self._marks[0][0].synchronize()

    def release(self, is_done: IsDone) -> None:
        """Drop the host memory whose copies have ended."""
        with self._lock:
            while self.kept and is_done(self.kept[0][0]):
                self.kept.popleft()


# By the class of link, which stands for a library, and the GPU.
leads: dict[tuple[type, int], Lead] = defaultdict(Lead)


SMALL = 256 << 10
PACK = 4 << 20
FEWEST = 16


def packs_enabled(default: bool) -> bool:
    return {"0": False, "1": True}.get(os.environ.get("MLDEVICES_PACKED", "").strip(), default)


def packs(
    shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]
) -> tuple[list[list[int]], list[int]]:
    """Given each array's shape and bytes, return the indices in each pack, and those left alone.

    The arrays of a pack differ only in their first axis, so that one call can join or split
    them. A size of 0 keeps an array out.
    """
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    alone: list[int] = []
    for i, (shape, size) in enumerate(zip(shapes, sizes)):
        (alike[shape] if shape and 0 < size <= SMALL else alone).append(i)
    joinable: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for shape, members in alike.items():
        joinable[shape[1:]].append(members)
    groups: list[list[int]] = []
    for kinds in joinable.values():
        room = 0
        for members in kinds:
            size = sizes[members[0]]
            while members:
                if size > room:
                    groups.append([])
                    room = PACK
                taken, members = members[: room // size], members[room // size :]
                groups[-1] += taken
                room -= size * len(taken)
    alone += [i for group in groups if len(group) < FEWEST for i in group]
    return [group for group in groups if len(group) >= FEWEST], alone


_ALIGNMENT = 256


@dataclass
class _Buffer:
    memory: DeviceArray
    used: int = 0
    # Waits for the copies that use the memory, once it is full.
    wait: Callable[[], object] | None = None
    # What the host does with the memory after those copies.
    readers: list[Callable[[], object]] = field(default_factory=list)

    def empty(self) -> None:
        for read in self.readers:
            read()
        self.used, self.wait, self.readers = 0, None, []


class Ring:
    """Hands out pieces of two buffers of `size` bytes, which are made when first needed.

    `allocate(size)` gives an array of bytes. `mark()` gives a function that waits for all the
    copies that were started before it.
    """

    def __init__(
        self,
        size: int,
        allocate: Callable[[int], Any],
        mark: Callable[[], Callable[[], object]],
    ) -> None:
        self._size, self._allocate, self._mark = size, allocate, mark
        # The last is the one in use.
        self._buffers: list[_Buffer] = []

    def take(self, shape: tuple[int, ...], dtype: Dtype) -> Any:
        """Return a contiguous array. Start its copy before taking the next."""
        size = math.prod(shape) * dtype.itemsize
        if not self._buffers or self._buffers[-1].used + size > self._size:
            self._turn()
        buffer = self._buffers[-1]
        start = buffer.used
        buffer.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return buffer.memory[start : start + size].view(dtype).reshape(shape)

    def _turn(self) -> None:
        if self._buffers:
            self._buffers[-1].wait = self._mark()
        if len(self._buffers) < 2:
            self._buffers.append(_Buffer(self._allocate(self._size)))
            return
        older = self._buffers[0]
        assert older.wait is not None
        older.wait()
        older.empty()
        self._buffers.reverse()

    def then(self, read: Callable[[], object]) -> None:
        """Call `read` once the copy into the last piece has ended."""
        self._buffers[-1].readers.append(read)

    def close(self) -> None:
        """Call the remaining readers, and free the buffers. All copies must have ended."""
        while self._buffers:
            self._buffers.pop(0).empty()


T = TypeVar("T")
# The size of each of the two pinned buffers, and of one copy through them.
STAGE = 16 << 20
PIECE = 4 << 20
# Up to this size, the driver's own staging of pageable memory is the quicker.
DIRECT = 1 << 20
# A larger upload from pageable memory may make the host wait for its stream. With HIP, any does.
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


def is_small(xs: Sequence[DeviceArray]) -> bool:
    """Return whether a copy for each array is quicker than any staging or packing."""
    return len(xs) < FEWEST and sum(map(_NBYTES, xs)) <= DIRECT


class Runtime(Protocol[A, D]):
    """What each library supplies to a `Link`."""

    def current_stream(self) -> Stream: ...

    def side_stream(self) -> Stream:
        """Return a stream that waits for no other."""

    def call(self, work: Callable[[Self], T]) -> T:
        """Return `work(self)`, with the GPU and `stream` current meanwhile.

        Only calls into C may put the caller's back, as Ctrl-C can stop any other before it starts.
        """

    def record(self, stream: Stream) -> Event:
        """Return an event, whose `synchronize` waits for all that is now on `stream`."""

    @staticmethod
    def is_done(stream_or_event: Stream | Event) -> bool: ...

    def is_capturing(self) -> bool:
        """Return whether `current` is being captured into a graph. A query would spoil that."""

    def follow(self, event: Event) -> None:
        """Make `current` wait for `event`."""

    def wait(self) -> None:
        """Wait for `stream`."""

    def pinned(self, size: int) -> A:
        """Return an array of bytes in pinned memory."""

    @staticmethod
    def is_pinned(x: A) -> bool: ...
    def is_contiguous(self, x: A) -> bool: ...

    def empty(self, like: A, dtype: D) -> A:
        """Return a dense array in the memory format of `like`, for use on `current`."""

    def empty_on_host(self, like: A, dtype: D) -> A: ...

    def in_memory_order(self, dense: A, other: A) -> tuple[A, A]:
        """Return views of both, with their axes in the order that makes `dense` contiguous."""

    def copy(self, target: A, source: A) -> None:
        """Start a copy between the GPU and contiguous, pinned memory."""

    def send(self, x: A, dtype: D) -> A:
        """Start to upload a small array, with any cast done on the host."""

    def fetch(self, x: A, dtype: D) -> A:
        """Download a small array, and wait for it."""

    def upload_pack(self, xs: list[A], dtype: D) -> Sequence[A]: ...
    def download_pack(self, xs: list[A], dtype: D) -> Sequence[A]: ...


class Link(Runtime[A, D]):
    """One move's copies to or from one GPU."""

    # True for a library whose packs have won on a real GPU.
    packs_by_default = False
    is_hip: bool
    # The caller's stream, and the one that the copies go on. Both are of the library's own class.
    current: Any
    stream: Any

    def __init__(self, gpu: int, may_overtake: bool, non_blocking: bool) -> None:
        self.gpu, self.non_blocking = gpu, non_blocking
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
        self._held: list[object] = []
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
    def start_upload(cls, gpu: int, xs: list[A], dtype: D, non_blocking: bool) -> list[A]:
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

    def hold(self, arrays: object) -> None:
        """Keep memory from being used again until the work on this link has ended."""
        self._held.append(arrays)

    @property
    def ring(self) -> Ring:
        if self._ring is None:
            self._ring = Ring(STAGE, self.pinned, lambda: self.record(self.stream).synchronize)
        return self._ring

    # To the GPU.

    def upload(self, xs: list[A], dtype: D) -> list[A]:
        if self.non_blocking:
            self._held += [x for x in xs if self.is_pinned(x)]
        follows = self.follow_writes(xs)
        if self._may_pack(xs) and not (follows or self.is_pinned(xs[0])):
            results = self._packed(xs, dtype, self.upload_pack, self._upload_one)
        else:
            results = [self._upload_one(x, dtype) for x in xs]
        self._sent += sum(map(_NBYTES, results))
        return results

    def follow_writes(self, xs: list[A]) -> bool:
        """Stay behind the queued work if that may still write to `xs`, and return whether so.

        It may, if they are pinned: they could be the result of ``.to("cpu", non_blocking=True)``.
        """
        is_whole = thread.prefetching or thread.has_pinned_batch
        if is_whole or not self.overtakes or not any(map(self.is_pinned, xs)):
            return False
        self.stream.wait_event(self.record(self.current))
        return True

    def _upload_one(self, x: A, dtype: D) -> A:
        without_waiting = 0 if self.is_hip else ASYNC
        limit = without_waiting if self.non_blocking else DIRECT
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

    def stage(self, shape: tuple[int, ...], dtype: D) -> Any:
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

    def download(self, xs: list[A], dtype: D) -> list[A]:
        if not self._may_pack(xs):
            return [self._download_one(x, dtype) for x in xs]
        return self._packed(xs, dtype, self.download_pack, self._download_one)

    def _download_one(self, x: A, dtype: D) -> A:
        if x.nbytes <= DIRECT:
            return self.fetch(x, dtype)
        result = self.empty_on_host(x, dtype)
        whole = x.nbytes <= PIECE and self.is_contiguous(x)
        for into, piece in [(result, x)] if whole else _pieces(*self.in_memory_order(result, x)):
            self.receive(piece, partial(into.__setitem__, ...))
        return result

    def receive(self, x: A, read: Callable[[A], object]) -> None:
        """Start to bring `x` into pinned memory, and have `read` called with that on arrival."""
        staged = self.ring.take(x.shape, x.dtype)
        self.copy(staged, x)
        self.ring.then(partial(read, staged))

    # Packs.

    def _may_pack(self, xs: list[A]) -> bool:
        return len(xs) >= FEWEST and packs_enabled(self.packs_by_default)

    def _packed(
        self,
        xs: list[A],
        dtype: D,
        together: Callable[[list[A], D], Sequence[A]],
        singly: Callable[[A, D], A],
    ) -> list[A]:
        sizes = [x.nbytes if self.is_contiguous(x) else 0 for x in xs]
        joined, alone = packs([x.shape for x in xs], sizes)
        results = {i: singly(xs[i], dtype) for i in alone}
        for pack in joined:
            results.update(zip(pack, together([xs[i] for i in pack], dtype)))
        return [results[i] for i in range(len(xs))]


def _pieces(target: A, source: A) -> Iterator[tuple[A, A]]:
    count = PIECE // max(target.itemsize, source.itemsize)
    return (
        zip(host.chunks(target, count), host.chunks(source, count)) if source.nbytes else iter(())
    )
