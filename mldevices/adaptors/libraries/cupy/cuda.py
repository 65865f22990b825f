"""CuPy's side of the copies to, from and between GPUs."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import cupy
import cupyx
import numpy as np

from mldevices.adaptors.libraries.cupy import arenas
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import staging
from mldevices.adaptors.transfer.gpu.lead import leads

runtime = cupy.cuda.runtime
# Each array of a pack starts at a multiple of this many bytes, as it would on its own.
_ALIGNMENT = 256


@cache
def _side_stream(gpu: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)


def _axes(x: Any) -> list[int]:
    """Return the axes in the order that a dense copy of `x` keeps them in, outermost first."""
    if x.flags.c_contiguous or host.is_broadcast(x.shape, x.strides):
        return list(range(x.ndim))
    return host.memory_order(x.strides)[0]


def _strides(like: Any, itemsize: int) -> tuple[int, ...] | None:
    if like.flags.c_contiguous:
        return None
    strides = [0] * like.ndim
    for axis in reversed(_axes(like)):
        strides[axis] = itemsize
        itemsize *= like.shape[axis]
    return tuple(strides)


def densify(x: Any) -> Any:
    """Return `x` without gaps, repeats or reversed axes. Its GPU must be current."""
    if x.flags.c_contiguous or host.is_dense(x.shape, x.strides, x.itemsize):
        return x
    return x.copy(order="C" if host.is_broadcast(x.shape, x.strides) else "K")


class Link(staging.Link):
    def __init__(self, gpu: int, may_overtake: bool, non_blocking: bool) -> None:
        self.device = cupy.cuda.Device(gpu)
        with self.device:
            super().__init__(gpu, may_overtake and arenas.are_usable(), non_blocking)
            arenas.release(gpu, self.current)
        self._allocate = arenas.Allocator(gpu, self.current) if self.overtakes else cupy.cuda.alloc

    def current_stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.gpu)

    def side_stream(self) -> Any:
        return _side_stream(self.gpu)

    def call(self, work: Callable[[Any], staging.T]) -> staging.T:
        with self.device, self.stream:
            return work(self)

    # A default stream is that of whichever GPU is current.

    def record(self, stream: Any) -> Any:
        with self.device:
            return arenas.record(stream)

    @staticmethod
    def is_done(stream_or_event: Any) -> bool:
        return bool(stream_or_event.done)

    def is_capturing(self) -> bool:
        return not runtime.is_hip and bool(self.current.is_capturing())

    def follow(self, event: Any) -> None:
        with self.device:
            self.current.wait_event(event)

    def wait(self) -> None:
        with self.device:
            self.stream.synchronize()

    def pinned(self, size: int) -> Any:
        return cupyx.empty_pinned(size, np.uint8)

    @staticmethod
    def is_pinned(x: Any) -> bool:
        """Return whether the GPU can read `x` where it is, and as it is."""
        if not (x.size and x.dtype.isnative and host.dtype_name(x.dtype) in _SENDABLE):
            return False
        return bool(runtime.pointerGetAttributes(x.ctypes.data).type == runtime.memoryTypeHost)

    def is_contiguous(self, x: Any) -> bool:
        return bool(x.flags.c_contiguous)

    def empty(self, like: Any, dtype: Any) -> Any:
        memory = self._allocate(like.size * dtype.itemsize)
        return cupy.ndarray(like.shape, dtype, memory, _strides(like, dtype.itemsize))

    def empty_on_host(self, like: Any, dtype: Any) -> Any:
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

    def send(self, x: Any, dtype: Any) -> Any:
        x = host.densify(x, dtype)
        result = self.empty(x, dtype)
        self.copy(result, x)  # The driver takes a pageable source in before it returns.
        return result

    def fetch(self, x: Any, dtype: Any) -> Any:
        result = self.empty_on_host(x, x.dtype)
        if x.size:
            self.copy(*self.in_memory_order(result, x))  # Into pageable memory, this waits.
        return result.astype(dtype, order="K", copy=False)

    def upload_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]:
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

    def download_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]:
        def unpack(staged: Any) -> None:
            start = 0
            for result in results:
                result[...] = staged[start : start + len(result)]
                start += len(result)

        results = [np.empty(x.shape, dtype) for x in xs]
        self.receive(cupy.concatenate(xs), unpack)
        return results


_SENDABLE = host.STANDARD | {"bfloat16"}


def between(xs: list[Any], gpu: int) -> list[Any]:
    """Start to copy arrays to another GPU."""
    with xs[0].device:
        xs = list(map(densify, xs))
        ready = cupy.cuda.get_current_stream().record()

    def copy_all(link: Link) -> list[Any]:
        link.hold(xs)
        link.stream.wait_event(ready)
        results = [link.empty(x, x.dtype) for x in xs]
        for result, x in zip(results, xs):
            result.data.copy_from_device_async(x.data, x.nbytes, link.stream)
        return results

    return Link.run(gpu, copy_all)


def empty_cache(gpu: int) -> None:
    arenas.release_all(gpu)
    leads[Link, gpu].release(Link.is_done)
