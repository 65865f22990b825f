"""Device memory: buffers that know when they are released, and a bounded pool of large ones."""

import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool, PooledBuffer

from mldevices import interrupts
from mldevices.devices.libraries.pyopencl import DRIVER
from mldevices.errors import LeafError

# From this size, a new buffer costs more in page faults than the copy into it.
LARGE = 1 << 20
_MAX_POOL = 1 << 30
# By the id of each released buffer that is still referred to.
_released: dict[int, Any] = {}


class Buffer(cl.Buffer):
    """Touching a released buffer crashes the process, and PyOpenCL's own don't tell."""

    __slots__ = ("__weakref__",)

    def release(self) -> None:
        interrupts.keep_weakly(_released, self)
        super().release()


class _Pooled(PooledBuffer):
    """Once released, its memory is another array's. It can't have weak references."""

    __slots__ = ()

    def release(self) -> None:
        self.__dict__["token"] = token = _Token()
        _released[id(self)] = weakref.ref(token, partial(_released.pop, id(self)))
        super().release()


class _Token:
    """Lives as long as the buffer that has it."""


def check_alive(xs: Sequence[Any]) -> None:
    if _released and not _released.keys().isdisjoint(id(x.base_data) for x in xs):
        raise LeafError("is an OpenCL array whose buffer was released. Make the array again.")


class Pool:
    """Large buffers of one queue. What it manages, lent or idle, stays under a limit."""

    def __init__(self, queue: Any) -> None:
        self.memory = MemoryPool(ImmediateAllocator(queue))
        self.limit = min(queue.device.global_mem_size // 4, _MAX_POOL)
        self._total = queue.device.global_mem_size
        # The live buffers that didn't fit under the limit.
        self.unpooled: dict[int, weakref.ref[Buffer]] = {}
        self._lock = threading.Lock()
        # For each buffer, the event list of its last array, which that array's views share.
        self._events: dict[int, list[Any]] = {}

    def make_room(self, nbytes: int) -> int:
        """Free the idle buffers if `nbytes` more would not fit. Return the bytes in use."""
        with self._lock:
            alive = (ref() for ref in list(self.unpooled.values()))
            used = sum(b.size for b in alive if b is not None and id(b) not in _released)
            if used + self.memory.managed_bytes + nbytes > self._total:
                self._empty()
            return int(used + self.memory.active_bytes)

    def take(self, nbytes: int, events: list[Any]) -> Any:
        """Return a buffer for the array that has `events`, or None if the pool is full."""
        memory = self.memory
        with self._lock:
            size = memory.alloc_size(memory.bin_number(nbytes))
            if memory.active_bytes + size > self.limit:
                return None
            idle = memory.held_blocks
            buffer = memory.allocate(nbytes)
            buffer.__class__ = _Pooled
            reused = memory.held_blocks < idle
            if memory.managed_bytes > self.limit:
                self._empty()
                if memory.managed_bytes > self.limit:  # Sizes were rounded up.
                    del buffer
                    memory.free_held()
                    return None
            earlier = self._events.pop(buffer.int_ptr, ())
            self._events[buffer.int_ptr] = events
            if len(self._events) > 2 * self.limit // LARGE:  # The oldest are of freed buffers.
                del self._events[next(iter(self._events))]
        # A dropped array may still be in use by a kernel on another queue, or by a sub-buffer.
        for event in list(earlier):
            event.wait()
        for _ in range(20):  # A driver lets go of a buffer a moment after its last command ends.
            if not reused or buffer.reference_count == 1:
                return buffer
            time.sleep(0.0001)
        return None

    def _empty(self) -> None:
        self.memory.free_held()
        if not self.memory.active_blocks:
            self._events.clear()

    def empty(self) -> None:
        with self._lock:
            self._empty()


_pools: dict[Any, Pool] = {}


def pool_of(queue: Any) -> Pool | None:
    """Return the pool of one of our own queues. A user's context is not kept alive by one."""
    if queue not in _pools and queue in DRIVER.queues.values():
        _pools.setdefault(queue, Pool(queue))
    return _pools.get(queue)


def empty_pool(queue: Any) -> None:
    for own, pool in list(_pools.items()):
        if own.device == queue.device:
            pool.empty()


def allocate(queue: Any, nbytes: int, events: list[Any]) -> Any:
    """Return a large, empty buffer."""
    pool = pool_of(queue)
    # Some drivers hand out more than the device has, and fail in a later kernel or never.
    total, used = queue.device.global_mem_size, pool.make_room(nbytes) if pool else 0
    if used + nbytes > total:
        raise MemoryError(f"the device has {total} bytes, and {used} are in use")
    if pool and (pooled := pool.take(nbytes, events)) is not None:
        return pooled
    buffer = Buffer(queue.context, cl.mem_flags.READ_WRITE, nbytes)
    if pool:
        interrupts.keep_weakly(pool.unpooled, buffer)
    return buffer
