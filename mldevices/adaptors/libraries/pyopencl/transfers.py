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
from mldevices.devices.libraries.pyopencl import DRIVER, private

_COPY = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
# The host memory that a cast or a strided read may use at a time.
CHUNK = 2 << 20


def queue_of(x: Any) -> Any:
    if x.queue is not None:
        return x.queue
    own = (queue for queue in list(DRIVER.queues.values()) if queue.context == x.context)
    return next(own, None) or cl.CommandQueue(x.context)


def upload(hosts: list[Any], queue: Any, dtype: Any) -> list[Any]:
    """Return arrays in C order. PyOpenCL's arithmetic pairs elements by their place in memory."""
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
            x = x.astype(dtype, order="C")
        data = buffers.Buffer(context, _COPY, 0, x) if x.nbytes else None
        results.append(private.wrap(queue, context, x, data))
    return results


def _upload_large(x: Any, queue: Any, dtype: Any) -> Any:
    events: list[Any] = []
    data = buffers.allocate(queue, x.size * dtype.itemsize, events)
    result = Array(queue, x.shape, dtype, data=data, events=events)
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
        is_plain = type(x.base_data) in (cl.Buffer, buffers.Buffer)
        read = private.read_buffer if is_plain else private.read_publicly
        reads.append((read, queue, x.base_data, into, x.offset, None, False))
    # The closer the reads follow each other, the less often the driver's thread has to be woken.
    events = list(starmap(operator.call, reads))
    cl.enqueue_marker(queue).wait()
    del events  # Dropping one earlier would have waited for it.
    return results


def _download_strided(x: Any, queue: Any) -> Any:
    result = np.empty(x.shape, x.dtype)
    read = partial(private.read_publicly, queue, x.base_data, after=None, block=True)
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
