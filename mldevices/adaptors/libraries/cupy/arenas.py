"""Memory that a side stream can fill at once, for use on the caller's stream.

CuPy's pool takes memory back as soon as its array is dropped, while kernels may be still to
read it. That is safe only for later work on the same stream. The pool keeps an arena for each
stream, though. So uploads allocate in arenas of their own, and pass over one that has had
memory back until the caller's stream has caught up. Dropped memory is always the pool's to free.
"""

import threading
from collections import defaultdict
from functools import partial
from operator import attrgetter
from typing import Any

import cupy

_lock = threading.RLock()


class _Arena:
    def __init__(self) -> None:
        self.key = cupy.cuda.Stream(non_blocking=True)  # Nothing runs on it.
        # Whether memory has come back since `event` was recorded.
        self.refilled = False
        self.event: Any = None

    def is_ready(self, user: Any) -> bool:
        if self.refilled:
            self.refilled = False
            self.event = user.record(cupy.cuda.Event(disable_timing=True))
        return self.event is None or bool(self.event.done)


class _Lease:
    """Owns an array's memory, and tells its arena just before the pool gets it back."""

    def __init__(self, memory: Any, arena: _Arena) -> None:
        self._memory, self._tell = memory, partial(setattr, arena, "refilled", True)

    # A finalizer that is written in Python could swallow Ctrl-C.
    __del__ = property(attrgetter("_tell"))


# For each GPU and caller's stream.
_arenas: dict[tuple[int, int], list[_Arena]] = defaultdict(list)


def are_usable() -> bool:
    """Return whether CuPy's allocator is a pool of its own kind. Others have no arenas."""
    return type(getattr(cupy.cuda.get_allocator(), "__self__", None)) is cupy.cuda.MemoryPool


def allocate(size: int, gpu: int, user: Any) -> Any:
    """Return memory on the current GPU that no work on the stream `user` still needs."""
    with _lock:
        arenas = _arenas[gpu, user.ptr]
        while True:
            arena = next((arena for arena in arenas if arena.is_ready(user)), None)
            if arena is None:
                arena = _Arena()
                arenas.append(arena)
            with arena.key:
                memory = cupy.cuda.alloc(size)
            if not arena.refilled:  # Or another thread may have dropped this very memory.
                break
    owned = cupy.cuda.UnownedMemory(memory.ptr, size, _Lease(memory, arena), gpu)
    return cupy.cuda.MemoryPointer(owned, 0)
