"""PyOpenCL's private names, each with a public way that is slower. It imports PyOpenCL."""

from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from mldevices.devices.drivers import find


def wrap_publicly(queue: Any, context: Any, like: Any, data: Any) -> Any:
    return Array(queue, like.shape, like.dtype, strides=like.strides, data=data)


def wrap_quickly(queue: Any, context: Any, like: Any, data: Any) -> Any:
    """Use the constructor's private path, which skips 20 µs of checks."""
    return Array(
        None, like.shape, like.dtype, "C", None, data, 0, like.strides, None,
        None, True, like.size, context, queue,
    )  # fmt: skip


def read_publicly(queue: Any, data: Any, into: Any, offset: int, after: Any, block: bool) -> Any:
    """Read from a buffer, or from shared virtual memory, which takes no offset.

    The arguments are those of `read_buffer`, which it stands in for.
    """
    if isinstance(data, cl.MemoryObjectHolder):
        return cl.enqueue_copy(
            queue, into, data, src_offset=offset, wait_for=after, is_blocking=block
        )
    window = cl.SVM(np.frombuffer(data.buf, np.uint8, into.nbytes, offset))
    return cl.enqueue_copy(queue, into, window, wait_for=after, is_blocking=block)


_ARGUMENTS = ("events", "_flags", "_fast", "_size", "_context", "_queue")
_takes_them = Array.__init__.__code__.co_varnames[9:15] == _ARGUMENTS
# Makes an array like a NumPy array over a buffer.
wrap = wrap_quickly if _takes_them else wrap_publicly
# What `enqueue_copy` calls for a plain buffer, after its dispatch.
read_buffer = find("pyopencl._cl", "_enqueue_read_buffer") or read_publicly
