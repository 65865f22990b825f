"""Copies between NumPy and OpenCL. For small arrays the cost is Python's, so it is kept low."""

import operator
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import ImmediateAllocator, MemoryPool, PooledBuffer

from mldevices import interrupts
from mldevices.adaptors.pyopencl import private
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import Ring
from mldevices.adaptors.transfer.host import Layout
from mldevices.devices.drivers.pyopencl import DRIVER
from mldevices.errors import LeafError

# From this size, a new buffer costs more in page faults than the copy into it.
LARGE = 1 << 20
_MAX_POOL = 1 << 30
# By the id of each released buffer that is still referred to.
_released: dict[int, Any] = {}


class Buffer(cl.Buffer):
    """A buffer that records its release. Touching a released buffer crashes the process."""

    __slots__ = ("__weakref__",)

    def release(self) -> None:
        interrupts.keep_weakly(_released, self)
        super().release()


class _Pooled(PooledBuffer):
    """A pooled buffer that records its release, by a token, as it can have no weak reference."""

    __slots__ = ()

    def release(self) -> None:
        self.__dict__["token"] = token = _Token()
        _released[id(self)] = weakref.ref(token, partial(_released.pop, id(self)))
        super().release()


class _Token:
    """Lives as long as the buffer that has it."""


def check_alive(xs: Sequence[Array]) -> None:
    if _released and not _released.keys().isdisjoint(id(x.base_data) for x in xs):
        raise LeafError("is an OpenCL array whose buffer was released. Make the array again.")


class Pool:
    """Large buffers of one queue. What it manages, lent or idle, stays under a limit."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.memory = MemoryPool(ImmediateAllocator(queue))
        self.limit = min(queue.device.global_mem_size // 4, _MAX_POOL)
        self._total = queue.device.global_mem_size
        # The live buffers that didn't fit under the limit.
        self.unpooled: dict[int, weakref.ref[Buffer]] = {}
        self._lock = threading.Lock()
        # For each buffer, the event list of its last array, which that array's views share.
        self._events: dict[int, list[cl.Event]] = {}

    def make_room(self, nbytes: int) -> int:
        """Free the idle buffers if `nbytes` more would not fit. Return the bytes in use."""
        with self._lock:
            alive = (ref() for ref in list(self.unpooled.values()))
            used = sum(b.size for b in alive if b is not None and id(b) not in _released)
            if used + self.memory.managed_bytes + nbytes > self._total:
                self._empty()
            return int(used + self.memory.active_bytes)

    def take(self, nbytes: int, events: list[cl.Event]) -> PooledBuffer | None:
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


_pools: dict[cl.CommandQueue, Pool] = {}


def pool_of(queue: cl.CommandQueue) -> Pool | None:
    """Return the pool of one of our own queues. A user's context is not kept alive by one."""
    if queue not in _pools and queue in DRIVER.queues.values():
        _pools.setdefault(queue, Pool(queue))
    return _pools.get(queue)


def empty_pool(queue: cl.CommandQueue) -> None:
    for own, pool in list(_pools.items()):
        if own.device == queue.device:
            pool.empty()


def allocate(queue: cl.CommandQueue, nbytes: int, events: list[cl.Event]) -> PooledBuffer | Buffer:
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


_COPY = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
# The host memory that a cast or a strided read may use at a time.
CHUNK = 2 << 20


def queue_of(x: Array) -> cl.CommandQueue:
    if x.queue is not None:
        return x.queue
    own = (queue for queue in list(DRIVER.queues.values()) if queue.context == x.context)
    return next(own, None) or cl.CommandQueue(x.context)


def upload(hosts: list[np.ndarray], queue: cl.CommandQueue, dtype: np.dtype) -> list[Array]:
    """Return arrays in C order. PyOpenCL's arithmetic pairs elements by their place in memory."""
    try:
        return _upload(hosts, queue, dtype)
    except cl.Error:
        empty_pool(queue)  # Idle buffers may be what filled the device.
    return _upload(hosts, queue, dtype)


def _upload(hosts: list[np.ndarray], queue: cl.CommandQueue, dtype: np.dtype) -> list[Array]:
    context, results = queue.context, []
    limit = LARGE // max(dtype.itemsize, 1)
    for x in hosts:
        if x.size >= limit:
            results.append(_upload_large(x, queue, dtype))
            continue
        if (x.dtype is not dtype and x.dtype != dtype) or not x.flags.c_contiguous:
            x = x.astype(dtype, order="C")
        data = Buffer(context, _COPY, 0, x) if x.nbytes else None
        results.append(private.wrap(queue, context, x, data))
    return results


def _upload_large(x: np.ndarray, queue: cl.CommandQueue, dtype: np.dtype) -> Array:
    events: list[cl.Event] = []
    data = allocate(queue, x.size * dtype.itemsize, events)
    result = Array(queue, x.shape, dtype, data=data, events=events)
    if x.dtype == dtype and x.flags.c_contiguous:
        cl.enqueue_copy(queue, data, x)
        return result
    # One piece is cast while the last is sent. Dropping an event would wait for it.
    sent: list[cl.Event] = []
    count = max(CHUNK // 2 // dtype.itemsize, 1)
    ring = Ring(count * dtype.itemsize, partial(np.empty, dtype=np.uint8), lambda: sent[-1].wait)
    offset = 0
    for piece in host.chunks(x, count):
        staged = ring.take(piece.shape, dtype)
        staged[...] = piece
        sent.append(cl.enqueue_copy(queue, data, staged, dst_offset=offset, is_blocking=False))
        offset += staged.nbytes
    cl.wait_for_events(sent)
    return result


def download(xs: list[Array]) -> list[np.ndarray]:
    """Queue all the reads, then wait once."""
    queue, results, reads = queue_of(xs[0]), [], []
    read_buffer = private.buffer_reader()
    for x in xs:
        if x.events:  # Waiting here is quicker than passing the events to the read.
            x.finish()
        into = result = np.empty(x.shape, x.dtype)
        if not x.nbytes:
            results.append(result)
            continue
        if result.strides != x.strides:
            if not host.is_dense(x.shape, x.strides, result.itemsize):
                results.append(_download_strided(x, queue))
                continue
            result = np.ndarray(x.shape, x.dtype, into.reshape(-1).view(np.uint8), 0, x.strides)
        results.append(result)
        is_plain = type(x.base_data) in (cl.Buffer, Buffer)
        read = read_buffer if is_plain else _read
        reads.append((read, queue, x.base_data, into, x.offset, None, False))
    # The closer the reads follow each other, the less often the driver's thread has to be woken.
    events = list(starmap(operator.call, reads))
    cl.enqueue_marker(queue).wait()
    del events  # Dropping one earlier would have waited for it.
    return results


def _read(
    queue: cl.CommandQueue, data: Any, into: np.ndarray, offset: int, after: None, block: bool
) -> cl.Event:
    """Read from any buffer, or from shared virtual memory. The arguments are `read_buffer`'s."""
    if isinstance(data, cl.MemoryObjectHolder):
        return cl.enqueue_copy(
            queue, into, data, src_offset=offset, wait_for=after, is_blocking=block
        )
    window = cl.SVM(np.frombuffer(data.buf, np.uint8, into.nbytes, offset))
    return cl.enqueue_copy(queue, into, window, wait_for=after, is_blocking=block)


def _download_strided(x: Array, queue: cl.CommandQueue) -> np.ndarray:
    result = np.empty(x.shape, x.dtype)
    read = partial(_read, queue, x.base_data, after=None, block=True)
    pending = [(result, x.offset)]
    while pending:
        part, offset = pending.pop()
        low, high = host.extent(Layout(0, offset, part.shape, x.strides, part.itemsize))
        if high - low <= CHUNK or part.size == 1:
            span = np.empty(high - low, np.uint8)
            read(span, low)
            part[...] = np.ndarray(part.shape, x.dtype, span, offset - low, x.strides)
        else:  # Halve it along the axis that reaches furthest.
            axis = max(range(part.ndim), key=lambda i: (part.shape[i] - 1) * abs(x.strides[i]))
            first, second = np.array_split(part, 2, axis)
            pending += [(first, offset), (second, offset + first.shape[axis] * x.strides[axis])]
    return result
