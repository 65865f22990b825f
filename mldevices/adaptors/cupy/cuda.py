"""CuPy's side of the copies to, from and between GPUs.

CuPy's pool takes memory back as soon as its array is dropped, while kernels may be still to
read it. That is safe only for later work on the same stream. The pool keeps an arena for each
stream, though. So uploads allocate in arenas of their own, and pass over one that has had
memory back until the caller's stream has caught up. Dropped memory stays the pool's to free.

Only so many arenas are made. When all are waiting, memory comes from one more, and once dropped
is withheld from the pool until a later move sees that the stream has caught up.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import Event, MemoryPointer, Stream

from mldevices.adaptors.transfer import gpu as staging
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import leads

_MOST = 8
_lock = threading.RLock()


def record(stream: Stream) -> Event:
    return stream.record(cupy.cuda.Event(disable_timing=True))


class _Arena:
    def __init__(self) -> None:
        self._key = cupy.cuda.Stream(non_blocking=True)  # Nothing runs on it.
        # Whether memory has come back since `event` was recorded.
        self.refilled = False
        # Whether memory has come back since a move last chose it.
        self.has_room = False
        self._event: Event | None = None

    def start_waiting(self, user: Stream) -> None:
        if self.refilled:
            self.refilled, self.has_room = False, True
            self._event = record(user)

    def is_ready(self, user: Stream) -> bool:
        self.start_waiting(user)
        return self._event is None or bool(self._event.done)

    def allocate(self, size: int) -> MemoryPointer:
        with self._key:
            return cupy.cuda.alloc(size)


class _Lease:
    """Owns an array's memory, and calls `dropped` just before it lets go."""

    def __init__(self, memory: MemoryPointer, dropped: Callable[[], object]) -> None:
        self._memory, self._dropped = memory, dropped

    # A finalizer that is written in Python could swallow Ctrl-C.
    __del__ = property(attrgetter("_dropped"))


class _Arenas:
    """Those of one caller's stream."""

    def __init__(self) -> None:
        self._arenas: list[_Arena] = []
        self.last = _Arena()
        # Memory that came from `last` and was dropped. `release` moves it to `withheld`, with an
        # event after which the pool may have it back.
        self.dropped: list[MemoryPointer] = []
        self.withheld: deque[tuple[Event, list[MemoryPointer]]] = deque()

    def choose(self, user: Stream) -> _Arena:
        """Give each move its own if that can be, so that a dropped batch holds up no other."""
        ready = [arena for arena in self._arenas if arena.is_ready(user)]
        chosen = next((arena for arena in ready if arena.has_room), None)
        if chosen is None and len(self._arenas) < _MOST:
            chosen = _Arena()
        chosen = chosen or next(iter(ready), None)
        if chosen is None:
            return self.last
        chosen.has_room = False
        # The latest comes first, as its free memory is the likeliest to fit.
        self._arenas = [chosen, *(arena for arena in self._arenas if arena is not chosen)]
        return chosen

    def release(self, user: Stream) -> None:
        for arena in self._arenas:  # Later, there may be more work to wait for.
            arena.start_waiting(user)
        count = len(self.dropped)
        if count:
            self.withheld.append((record(user), self.dropped[:count]))
            del self.dropped[:count]
        while self.withheld and self.withheld[0][0].done:
            self.withheld.popleft()


# For each GPU and caller's stream.
_arenas: dict[tuple[int, int], _Arenas] = defaultdict(_Arenas)


def are_usable() -> bool:
    """Return whether CuPy's allocator is a pool of its own kind. Others have no arenas."""
    return type(getattr(cupy.cuda.get_allocator(), "__self__", None)) is cupy.cuda.MemoryPool


class Allocator:
    """Gives one move memory, on the current GPU, that no work on the stream `user` still needs."""

    def __init__(self, gpu: int, user: Stream) -> None:
        self._gpu, self._user = gpu, user
        self._arena: _Arena | None = None

    def __call__(self, size: int) -> MemoryPointer:
        with _lock:
            arenas = _arenas[self._gpu, self._user.ptr]
            while True:
                if self._arena is None or not self._arena.is_ready(self._user):
                    self._arena = arenas.choose(self._user)
                arena = self._arena
                memory = arena.allocate(size)
                if not arena.refilled:  # If it was, this may be memory that is still in use.
                    break
        if arena is arenas.last:
            lease = _Lease(memory, partial(arenas.dropped.append, memory))
        else:
            lease = _Lease(memory, partial(setattr, arena, "refilled", True))
        owned = cupy.cuda.UnownedMemory(memory.ptr, size, lease, self._gpu)
        return cupy.cuda.MemoryPointer(owned, 0)


def release(gpu: int, user: Stream) -> None:
    """Give the pool what the stream `user` is done with. Its GPU must be current."""
    if (gpu, user.ptr) in _arenas:
        with _lock:
            _arenas[gpu, user.ptr].release(user)


def release_all(gpu: int) -> None:
    with _lock:
        for (index, _), arenas in _arenas.items():
            count = len(arenas.dropped)
            if index == gpu and (count or arenas.withheld):
                cupy.cuda.Device(gpu).synchronize()
                del arenas.dropped[:count]
                arenas.withheld.clear()


runtime = cupy.cuda.runtime
# Each array of a pack starts at a multiple of this many bytes, as it would on its own.
_ALIGNMENT = 256


@cache
def _side_stream(gpu: int) -> Stream:
    return cupy.cuda.Stream(non_blocking=True)


def _axes(x: np.ndarray | cupy.ndarray) -> list[int]:
    """Return the axes in the order that a dense copy of `x` keeps them in, outermost first."""
    if x.flags.c_contiguous or host.is_broadcast(x.shape, x.strides):
        return list(range(x.ndim))
    return host.memory_order(x.strides)[0]


def _strides(like: np.ndarray | cupy.ndarray, itemsize: int) -> tuple[int, ...] | None:
    if like.flags.c_contiguous:
        return None
    strides = [0] * like.ndim
    for axis in reversed(_axes(like)):
        strides[axis] = itemsize
        itemsize *= like.shape[axis]
    return tuple(strides)


def densify(x: cupy.ndarray) -> cupy.ndarray:
    """Return `x` without gaps, repeats or reversed axes. Its GPU must be current."""
    if x.flags.c_contiguous or host.is_dense(x.shape, x.strides, x.itemsize):
        return x
    return x.copy(order="C" if host.is_broadcast(x.shape, x.strides) else "K")


class Link(staging.Link[Any, np.dtype]):
    is_hip = bool(cupy.cuda.runtime.is_hip)

    def __init__(self, gpu: int, may_overtake: bool, non_blocking: bool) -> None:
        self.device = cupy.cuda.Device(gpu)
        with self.device:
            super().__init__(gpu, may_overtake and are_usable(), non_blocking)
            release(gpu, self.current)
        self._allocate = Allocator(gpu, self.current) if self.overtakes else cupy.cuda.alloc

    def current_stream(self) -> Stream:
        return cupy.cuda.get_current_stream(self.gpu)

    def side_stream(self) -> Stream:
        return _side_stream(self.gpu)

    def call(self, work: Callable[[Any], staging.T]) -> staging.T:
        with self.device, self.stream:
            return work(self)

    # A default stream is that of whichever GPU is current.

    def record(self, stream: Stream) -> Event:
        with self.device:
            return record(stream)

    @staticmethod
    def is_done(stream_or_event: Stream | Event) -> bool:
        return bool(stream_or_event.done)

    def is_capturing(self) -> bool:
        return not runtime.is_hip and bool(self.current.is_capturing())

    def follow(self, event: Event) -> None:
        with self.device:
            self.current.wait_event(event)

    def wait(self) -> None:
        with self.device:
            self.stream.synchronize()

    def pinned(self, size: int) -> np.ndarray:
        pinned: np.ndarray = cupyx.empty_pinned(size, np.uint8)
        return pinned

    @staticmethod
    def is_pinned(x: np.ndarray) -> bool:
        """Return whether the GPU can read `x` where it is, and as it is."""
        if not (x.size and x.dtype.isnative and host.dtype_name(x.dtype) in _SENDABLE):
            return False
        return bool(runtime.pointerGetAttributes(x.ctypes.data).type == runtime.memoryTypeHost)

    def is_contiguous(self, x: np.ndarray | cupy.ndarray) -> bool:
        return bool(x.flags.c_contiguous)

    def empty(self, like: np.ndarray | cupy.ndarray, dtype: np.dtype) -> cupy.ndarray:
        memory = self._allocate(like.size * dtype.itemsize)
        return cupy.ndarray(like.shape, dtype, memory, _strides(like, dtype.itemsize))

    def empty_on_host(self, like: np.ndarray | cupy.ndarray, dtype: np.dtype) -> np.ndarray:
        return np.ndarray(like.shape, dtype, strides=_strides(like, dtype.itemsize))

    def in_memory_order(self, dense: Any, other: Any) -> tuple[Any, Any]:
        axes = _axes(dense)
        return dense.transpose(axes), other.transpose(axes)

    def copy(self, target: Any, source: Any) -> None:
        if isinstance(target, np.ndarray):
            source = source if source.flags.c_contiguous else source.copy()
            source.data.copy_to_host_async(target.ctypes.data, target.nbytes, self.stream)
        elif target.dtype == source.dtype:
            target.data.copy_from_host_async(source.ctypes.data, source.nbytes, self.stream)
        else:
            arrived = cupy.empty(source.shape, source.dtype)
            self.copy(arrived, source)
            target[...] = arrived

    def send(self, x: np.ndarray, dtype: np.dtype) -> cupy.ndarray:
        x = host.densify(x, dtype)
        result = self.empty(x, dtype)
        self.copy(result, x)  # The driver takes a pageable source in before it returns.
        return result

    def fetch(self, x: cupy.ndarray, dtype: np.dtype) -> np.ndarray:
        result = self.empty_on_host(x, x.dtype)
        if x.size:
            self.copy(*self.in_memory_order(result, x))  # Into pageable memory, this waits.
        return result.astype(dtype, order="K", copy=False)

    def upload_pack(self, xs: list[np.ndarray], dtype: np.dtype) -> Sequence[cupy.ndarray]:
        """The results share one allocation, since CuPy has no call that splits and copies."""
        unit = _ALIGNMENT // dtype.itemsize
        *starts, total = accumulate((-(-x.size // unit) * _ALIGNMENT for x in xs), initial=0)
        if total > staging.STAGE:  # Padding has made tiny arrays that much larger.
            half = len(xs) // 2
            return [*self.upload_pack(xs[:half], dtype), *self.upload_pack(xs[half:], dtype)]
        staged, memory = self.stage((total,), np.dtype("uint8")), self._allocate(total)
        for x, start in zip(xs, starts):
            np.ndarray(x.shape, dtype, staged, start)[...] = x
        memory.copy_from_host_async(staged.ctypes.data, total, self.stream)
        return [cupy.ndarray(x.shape, dtype, memory + start) for x, start in zip(xs, starts)]

    def download_pack(self, xs: list[cupy.ndarray], dtype: np.dtype) -> Sequence[np.ndarray]:
        def unpack(staged: np.ndarray) -> None:
            start = 0
            for result in results:
                result[...] = staged[start : start + len(result)]
                start += len(result)

        results = [np.empty(x.shape, dtype) for x in xs]
        self.receive(cupy.concatenate(xs), unpack)
        return results


_SENDABLE = host.STANDARD | {"bfloat16"}


def between(xs: list[cupy.ndarray], gpu: int) -> list[cupy.ndarray]:
    """Start to copy arrays to another GPU."""
    with xs[0].device:
        xs = list(map(densify, xs))
        ready = cupy.cuda.get_current_stream().record()

    def copy_all(link: Link) -> list[cupy.ndarray]:
        link.hold(xs)
        link.stream.wait_event(ready)
        results = [link.empty(x, x.dtype) for x in xs]
        for result, x in zip(results, xs):
            result.data.copy_from_device_async(x.data, x.nbytes, link.stream)
        return results

    return Link.run(gpu, copy_all)


def empty_cache(gpu: int) -> None:
    release_all(gpu)
    leads[Link, gpu].release(Link.is_done)
