"""PyOpenCL's private names. Where one is missing, the copy that needs it raises a `DeviceError`."""

from collections.abc import Callable

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from mldevices.devices.drivers import find, lacking

_ARGUMENTS = ("events", "_flags", "_fast", "_size", "_context", "_queue")
_takes_them = Array.__init__.__code__.co_varnames[9:15] == _ARGUMENTS
_read_buffer = find("pyopencl._cl", "_enqueue_read_buffer")


def wrap(
    queue: cl.CommandQueue, context: cl.Context, like: np.ndarray, data: "cl.Buffer | None"
) -> Array:
    """Return an array like `like` over a buffer. This skips the constructor's 20 µs of checks."""
    if not _takes_them:
        raise lacking("PyOpenCL", "Array(_fast=)", "upload a small array")
    return Array(
        None, like.shape, like.dtype, "C", None, data, 0, like.strides, None,
        None, True, like.size, context, queue,
    )  # fmt: skip


def buffer_reader() -> Callable[..., cl.Event]:
    """Return what `enqueue_copy` calls to read a plain buffer, after its slow dispatch."""
    if _read_buffer is None:
        raise lacking("PyOpenCL", "_enqueue_read_buffer", "download an array")
    return _read_buffer  # type: ignore[no-any-return]
