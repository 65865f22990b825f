"""Copies between NumPy and OpenCL. For small arrays the cost is Python's, so it is kept low."""

import operator
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from mldevices.adaptors.libraries.pyopencl import buffers
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu.ring import Ring
from mldevices.adaptors.transfer.host import Layout
from mldevices.devices.libraries.pyopencl import DRIVER

_COPY = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
# The host memory that a cast or a strided read may use at a time.
CHUNK = 2 << 20


def queue_of(x: Any) -> Any:
    if x.queue is not None:
        return x.queue
    own = (queue for queue in list(DRIVER.queues.values()) if queue.context == x.context)
    return next(own, None) or cl.CommandQueue(x.context)


def _wrap_publicly(queue: Any, context: Any, like: Any, data: Any) -> Any:
    return Array(queue, like.shape, like.dtype, strides=like.strides, data=data)


def _wrap_quickly(queue: Any, context: Any, like: Any, data: Any) -> Any:
    """Use the constructor's private path, which skips 20 µs of checks."""
    return Array(
        None, like.shape, like.dtype, "C", None, data, 0, like.strides, None,
        None, True, like.size, context, queue,
    )  # fmt: skip


_PRIVATE = ("events", "_flags", "_fast", "_size", "_context", "_queue")
_wrap = _wrap_quickly if Array.__init__.__code__.co_varnames[9:15] == _PRIVATE else _wrap_publicly
# What `enqueue_copy` calls for a buffer, after its dispatch.
_read_quickly = getattr(cl._cl, "_enqueue_read_buffer", None)


def upload(hosts: list[Any], queue: Any, dtype: Any) -> list[Any]:
    try:
        return _upload(hosts, queue, dtype)
    except cl.Error:
        buffers.empty_pool(queue)  # Idle buffers may be what filled the device.
    return _upload(hosts, queue, dtype)


def _upload(hosts: list[Any], queue: Any, dtype: Any) -> list[Any]:
    context, results = queue.context, []
    limit = buffers.LARGE // max(dtype.itemsize, 1)
    for x in hosts:
        if x.size >= limit:
            results.append(_upload_large(x, queue, dtype))
            continue
        if (x.dtype is not dtype and x.dtype != dtype) or not x.flags.c_contiguous:
            x = x.astype(dtype, order=_order(x))
        data = buffers.Buffer(context, _COPY, 0, x) if x.nbytes else None
        results.append(_wrap(queue, context, x, data))
    return results


def _order(x: Any) -> Any:
    """Return the nearer of the two orders that PyOpenCL works with."""
    steps = [abs(step) for step, n in zip(x.strides, x.shape, strict=True) if n > 1]
    return "F" if len(steps) > 1 and 0 not in steps and steps == sorted(steps) else "C"


def _upload_large(x: Any, queue: Any, dtype: Any) -> Any:
    events: list[Any] = []
    order = _order(x)
    data = buffers.allocate(queue, x.size * dtype.itemsize, events)
    result = Array(queue, x.shape, dtype, order, data=data, events=events)
    x = x.T if order == "F" else x
    if x.dtype == dtype and x.flags.c_contiguous:
        cl.enqueue_copy(queue, data, x)
        return result
    # One piece is cast while the last is sent. Dropping an event would wait for it.
    sent: list[Any] = []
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


def download(xs: list[Any]) -> list[Any]:
    """Queue all the reads, then wait once."""
    queue, results, reads = queue_of(xs[0]), [], []
    quick = (cl.Buffer, buffers.Buffer) if _read_quickly else ()
    for x in xs:
        if x.events:  # Giving them to the read would slow it, even once they have ended.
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
        read = _read_quickly if type(x.base_data) in quick else _read_publicly
        reads.append((read, queue, x.base_data, into, x.offset, None, False))
    # The closer the reads follow each other, the less often the driver's thread has to be woken.
    events = list(starmap(operator.call, reads))
    cl.enqueue_marker(queue).wait()
    del events  # Dropping one earlier would have waited for it.
    return results


def _read_publicly(queue: Any, data: Any, into: Any, offset: int, after: Any, block: bool) -> Any:
    """Read from a buffer, or from shared virtual memory, which takes no offset.

    The arguments are those of `_read_quickly`, so that `download` can call either.
    """
    if isinstance(data, cl.MemoryObjectHolder):
        return cl.enqueue_copy(
            queue, into, data, src_offset=offset, wait_for=after, is_blocking=block
        )
    window = cl.SVM(np.frombuffer(data.buf, np.uint8, into.nbytes, offset))
    return cl.enqueue_copy(queue, into, window, wait_for=after, is_blocking=block)


def _download_strided(x: Any, queue: Any) -> Any:
    result = np.empty(x.shape, x.dtype, _order(x))
    read = partial(_read_publicly, queue, x.base_data, after=None, block=True)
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
