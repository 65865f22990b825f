"""Memory that a side stream can fill at once, for use on the caller's stream.

CuPy's pool takes memory back as soon as its array is dropped, while kernels may be still to
read it. That is safe only for later work on the same stream. The pool keeps an arena for each
stream, though. So uploads allocate in arenas of their own, and pass over one that has had
memory back until the caller's stream has caught up. Dropped memory stays the pool's to free.

Only so many arenas are made. When all are waiting, memory comes from one more, and once dropped
is withheld from the pool until a later move sees that the stream has caught up.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import cupy

_MOST = 8
_lock = threading.RLock()


def record(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))


class _Arena:
    def __init__(self) -> None:
        self._key = cupy.cuda.Stream(non_blocking=True)  # Nothing runs on it.
        # Whether memory has come back since `event` was recorded.
        self.refilled = False
        # Whether memory has come back since a move last chose it.
        self.has_room = False
        self._event: Any = None

    def start_waiting(self, user: Any) -> None:
        if self.refilled:
            self.refilled, self.has_room = False, True
            self._event = record(user)

    def is_ready(self, user: Any) -> bool:
        self.start_waiting(user)
        return self._event is None or bool(self._event.done)

    def allocate(self, size: int) -> Any:
        with self._key:
            return cupy.cuda.alloc(size)


class _Lease:
    """Owns an array's memory, and calls `dropped` just before it lets go."""

    def __init__(self, memory: Any, dropped: Callable[[], object]) -> None:
        self._memory, self._dropped = memory, dropped

    # A finalizer that is written in Python could swallow Ctrl-C.
    __del__ = property(attrgetter("_dropped"))


class _Arenas:
    """Those of one caller's stream."""

    def __init__(self) -> None:
        self._arenas: list[_Arena] = []
        self.last = _Arena()
        # The last arena's dropped memory: first with no event, and then with one.
        self.dropped: list[Any] = []
        self.withheld: deque[tuple[Any, list[Any]]] = deque()

    def choose(self, user: Any) -> _Arena:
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

    def release(self, user: Any) -> None:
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

    def __init__(self, gpu: int, user: Any) -> None:
        self._gpu, self._user = gpu, user
        self._arena: _Arena | None = None

    def __call__(self, size: int) -> Any:
        with _lock:
            arenas = _arenas[self._gpu, self._user.ptr]
            while True:
                if self._arena is None or not self._arena.is_ready(self._user):
                    self._arena = arenas.choose(self._user)
                arena = self._arena
                memory = arena.allocate(size)
                if not arena.refilled:  # Or another thread may have dropped this very memory.
                    break
        if arena is arenas.last:
            lease = _Lease(memory, partial(arenas.dropped.append, memory))
        else:
            lease = _Lease(memory, partial(setattr, arena, "refilled", True))
        owned = cupy.cuda.UnownedMemory(memory.ptr, size, lease, self._gpu)
        return cupy.cuda.MemoryPointer(owned, 0)


def release(gpu: int, user: Any) -> None:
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
