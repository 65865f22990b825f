"""CuPy arrays, on CUDA and ROCm."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import cupy
import cupyx
import numpy as np

from mldevices.adaptors import host, packing, staging
from mldevices.adaptors.classify import GENERATOR
from mldevices.adaptors.libraries.numpy import GeneratorSampler
from mldevices.adaptors.mover import MANAGED_MEMORY, Layout, Mover, Sampler, Shape
from mldevices.devices import detection
from mldevices.devices.driver import Place
from mldevices.devices.libraries.cupy import DRIVER
from mldevices.devices.values import Device

_streams: dict[int, Any] = {}
_thread = threading.local()


class Link(staging.Link):
    """Copies on the current device, on its current stream or else on `side`."""

    def __init__(self, side: Any = None) -> None:
        self._current = cupy.cuda.get_current_stream()
        self._stream = side if side and side.device_id == cupy.cuda.Device().id else self._current

    def staging(self, count: int, dtype: Any) -> Any:
        return cupyx.empty_pinned(count, dtype)

    def empty(self, count: int, dtype: Any) -> Any:
        array = cupy.empty(count, dtype)
        if self._stream is not self._current:
            # The pool gives out memory that kernels on the current stream may still be using.
            self._stream.wait_event(self._current.record())
        return array

    def send(self, target: Any, staged: Any) -> None:
        target.set(staged, stream=self._stream)

    def receive(self, staged: Any, source: Any) -> None:
        source.get(stream=self._stream, out=staged, blocking=False)

    def join(self, arrays: list[Any]) -> Any:
        return cupy.concatenate(arrays)

    def mark(self) -> Any:
        return self._stream.record()


class CuPySampler(GeneratorSampler):
    def __init__(self, device: Any, seed: int) -> None:
        self._device = device
        with device:
            super().__init__(cupy.random.default_rng(seed))

    def uniform(self, shape: Shape, dtype: str) -> Any:
        with self._device:
            return super().uniform(shape, dtype)

    def normal(self, shape: Shape, dtype: str) -> Any:
        with self._device:
            return super().normal(shape, dtype)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        with self._device:
            return super().integers(low, high, shape, dtype)


class CuPyMover(Mover):
    name = "cupy"

    def dtype(self, x: Any) -> str:
        return host.dtype_name(x.dtype)

    def place(self, x: Any) -> Place:
        return Place(DRIVER.backend, x.device.id)

    def signatures(self, xs: Sequence[Any]) -> Iterable[Hashable]:
        return [(x.dtype, x.device.id) for x in xs]

    def holds(self, dtype: str, dev: Device) -> bool:
        if dtype == "bfloat16":
            recent = np.lib.NumpyVersion(np.__version__) >= "2.1.2"  # CuPy's own condition.
            return DRIVER.backend == "cuda" and recent and host.numpy_holds(dtype)
        return dtype in host.STANDARD

    def why_not_held(self, dtype: str) -> str:
        return host.why_numpy_lacks(dtype)

    def move(self, xs: list[Any], dev: Device, dtype: str | None) -> list[Any]:
        source = xs[0].device
        target = source if dev.backend == "unknown" else DRIVER.native(dev)
        if dtype is not None:
            with source:
                xs = [x.astype(host.numpy_dtype(dtype), order="K") for x in xs]
        if target == source:
            return xs
        with source:
            flat = [staging.flatten(x) for x in xs]
            cupy.cuda.get_current_stream().synchronize()
        with target:
            copies = [cupy.empty(x.shape, x.dtype) for x in flat]
            for copy, x in zip(copies, flat, strict=True):
                copy.data.copy_from_device_async(x.data, x.nbytes)
            cupy.cuda.get_current_stream().synchronize()
        return [staging.unflatten(copy, x) for copy, x in zip(copies, xs, strict=True)]

    def export(self, xs: list[Any], leaving: bool) -> list[Any]:
        with xs[0].device:
            if packing.enabled():
                return staging.download(xs, Link())
            return [staging.unflatten(staging.flatten(x).get(), x) for x in xs]

    def upload(self, hosts: list[Any], dev: Device, dtype: str | None) -> list[Any]:
        staged = host.target_dtype(hosts[0], dtype)
        with DRIVER.native(dev):
            if (side := getattr(_thread, "side", None)) or packing.enabled():
                return staging.upload(hosts, staged, Link(side), packing.enabled())
            hosts = [host.densify(x, staged) for x in hosts]
            results = [staging.unflatten(cupy.asarray(staging.flatten(x)), x) for x in hosts]
            # `asarray` may still be reading a source that is in pinned memory.
            cupy.cuda.get_current_stream().synchronize()
            return results

    def copy(self, x: Any) -> Any:
        with x.device:
            return x.copy(order="K")

    def lending(self, x: Any) -> AbstractContextManager[Any]:
        return x.device  # type: ignore[no-any-return]

    def lend(self, x: Any, shared: bool) -> Any:
        if not (x.flags.c_contiguous and x.size) or x.__dlpack_device__()[0] == MANAGED_MEMORY:
            return None
        return x if shared else x.copy()

    def borrow(self, lent: Any) -> Any:
        return cupy.from_dlpack(lent)

    def may_overlap(self, xs: Sequence[Any]) -> bool:
        return len({x.data.mem.ptr for x in xs}) < len(xs)

    def layout(self, x: Any) -> Layout | None:
        return Layout(0, x.data.ptr, x.shape, x.strides, x.itemsize)

    def can_view(self, layout: Layout, offset: int) -> bool:
        return min(layout.strides, default=0) >= 0

    def view(self, base: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        steps = tuple(step * base.itemsize for step in strides)
        return cupy.ndarray(shape, base.dtype, base.data + offset * base.itemsize, steps)

    def sparse(self) -> Any:
        from mldevices.adaptors.libraries.cupy.sparse import SPARSE

        return SPARSE

    def sampler(self, dev: Device, seed: int) -> Sampler:
        return CuPySampler(DRIVER.native(dev), seed)

    def prefetching(self, dev: Device) -> AbstractContextManager[Any]:
        wanted = dev.backend != "unknown" and dev.adaptor.library in (None, self.name)
        if not wanted or detection.why_not(self.name, dev._place):
            return nullcontext()
        with DRIVER.native(dev) as device:
            if device.id not in _streams:
                _streams.setdefault(device.id, cupy.cuda.Stream(non_blocking=True))
            return _prefetching(device.id, cupy.cuda.get_current_stream())


@contextmanager
def _prefetching(index: int, callers_stream: Any) -> Iterator[None]:
    _thread.side = _streams[index]
    try:
        # Memory then comes from the pool of the stream that will use it.
        with cupy.cuda.Device(index), callers_stream:
            yield
    finally:
        _thread.side = None


MOVER = CuPyMover()
KINDS = {cupy.ndarray: MOVER, cupy.random.RandomState: GENERATOR}
with suppress(ImportError, AttributeError):  # These load cuRAND, which may be missing.
    KINDS |= dict.fromkeys((cupy.random.BitGenerator, cupy.random.Generator), GENERATOR)
