"""CuPy arrays, on CUDA and ROCm."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import pairwise
from typing import Any

import cupy
import numpy as np

from mldevices.adaptors.arrays import Dense
from mldevices.adaptors.cupy import cuda
from mldevices.adaptors.numpy import GeneratorSampler
from mldevices.adaptors.transfer import host, pending
from mldevices.adaptors.transfer.host import Layout, Shape
from mldevices.adaptors.transfer.mover import (
    MANAGED_MEMORY,
    Lending,
    Mover,
    Random,
    Sampler,
    Threaded,
    Views,
    grouped,
)
from mldevices.adaptors.walk.kinds import A_DEVICE, GENERATOR
from mldevices.devices import detection
from mldevices.devices.drivers.cupy import DRIVER
from mldevices.devices.places import Place, Target


class CuPySampler(GeneratorSampler):
    def __init__(self, device: cupy.cuda.Device, seed: int) -> None:
        self._device = device
        with device:
            super().__init__(cupy.random.default_rng(seed))

    def uniform(self, shape: Shape, dtype: str) -> cupy.ndarray:
        with self._device:
            return super().uniform(shape, dtype)

    def normal(self, shape: Shape, dtype: str) -> cupy.ndarray:
        with self._device:
            return super().normal(shape, dtype)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> cupy.ndarray:
        with self._device:
            return super().integers(low, high, shape, dtype)


class CuPyMover(Mover, Lending, Random, Threaded, Views):
    def dtype(self, x: cupy.ndarray) -> str:
        return host.dtype_name(x.dtype)

    def place(self, x: cupy.ndarray) -> Place:
        return Place(DRIVER.backend, x.device.id)

    def groups(self, xs: list[cupy.ndarray]) -> dict[Hashable, list[cupy.ndarray]]:
        return grouped([(x.dtype, x.device.id) for x in xs], xs)

    def holds(self, dtype: str, place: Place) -> bool:
        if dtype == "bfloat16":
            recent = np.lib.NumpyVersion(np.__version__) >= "2.1.2"  # CuPy's own condition.
            return DRIVER.backend == "cuda" and recent and host.numpy_holds(dtype)
        return dtype in host.STANDARD

    def why_not_held(self, dtype: str) -> str:
        return host.why_numpy_lacks(dtype)

    def to(self, xs: list[cupy.ndarray], target: Target, dtype: str | None) -> list[cupy.ndarray]:
        source = xs[0].device
        native = source if target.place.backend == "unknown" else self.native(target)
        if dtype is not None:
            with source:
                xs = [x.astype(host.numpy_dtype(dtype), order="K") for x in xs]
        return xs if native == source else cuda.between(xs, native.id)

    def export(self, xs: list[cupy.ndarray], leaving: bool) -> list[np.ndarray]:
        hosts = self.download(xs, None)
        pending.finish()
        return hosts

    def download(self, xs: list[cupy.ndarray], dtype: str | None) -> list[np.ndarray]:
        wanted = host.target_dtype(xs[0], dtype)
        return cuda.Link.run(xs[0].device.id, lambda link: link.download(xs, wanted))

    def upload(
        self, hosts: list[np.ndarray], target: Target, dtype: str | None
    ) -> list[cupy.ndarray]:
        wanted = host.target_dtype(hosts[0], dtype)
        return cuda.Link.start_upload(self.native(target).id, hosts, wanted, target.non_blocking)

    def copy(self, x: cupy.ndarray) -> cupy.ndarray:
        with x.device:
            return x.copy(order="K")

    def has_layout(self, x: cupy.ndarray, target: Target) -> bool:
        return host.has_format(x, target.memory_format)

    def with_layout(self, x: cupy.ndarray, target: Target) -> cupy.ndarray:
        with x.device:
            return host.with_format(x, target.memory_format)

    def lending(self, x: cupy.ndarray) -> AbstractContextManager[object]:
        return x.device  # type: ignore[no-any-return]

    def lend(self, x: cupy.ndarray, shared: bool) -> cupy.ndarray | None:
        if not x.size or x.__dlpack_device__()[0] == MANAGED_MEMORY:
            return None
        if not shared:
            return x.copy()
        # torch aborts on a negative stride, and DLPack counts strides in elements.
        if any(step < 0 or step % x.itemsize for step in x.strides):
            return x.copy(order="K")
        return x.copy() if host.is_broadcast(x.shape, x.strides) else x

    def borrow(self, lent: object) -> cupy.ndarray:
        return cupy.from_dlpack(lent)

    def hold(self, lent: list[Any], target: Target) -> None:
        cuda.Link.run(self.native(target).id, lambda link: link.hold(lent))

    def may_overlap(self, xs: Sequence[cupy.ndarray]) -> bool:
        if len({x.data.mem.ptr for x in xs}) == len(xs):
            return False
        if not all(x.flags.c_contiguous for x in xs):
            return True
        spans = sorted([(x.data.ptr, x.nbytes or 1) for x in xs])  # As in a pack, side by side.
        return any(start + size > later for (start, size), (later, _) in pairwise(spans))

    def layout(self, x: cupy.ndarray) -> Layout | None:
        return Layout(0, x.data.ptr, x.shape, x.strides, x.itemsize)

    def can_view(self, layout: Layout, offset: int) -> bool:
        return min(layout.strides, default=0) >= 0

    def view(self, base: cupy.ndarray, shape: Shape, strides: Shape, offset: int) -> cupy.ndarray:
        steps = tuple(step * base.itemsize for step in strides)
        return cupy.ndarray(shape, base.dtype, base.data + offset * base.itemsize, steps)

    def sampler(self, target: Target, seed: int) -> Sampler:
        return CuPySampler(self.native(target), seed)

    def prefetching(self, target: Target) -> AbstractContextManager[object]:
        wanted = target.place.backend != "unknown" and target.library in (None, self.name)
        reached = wanted and not detection.why_not(self.name, target.place)
        gpu = self.native(target).id if reached else DRIVER.current(DRIVER.backend)
        return nullcontext() if gpu is None else _as_caller(gpu, cupy.cuda.get_current_stream(gpu))


@contextmanager
def _as_caller(gpu: int, stream: cupy.cuda.Stream) -> Iterator[None]:
    """Give a new thread the caller's GPU and stream, for good.

    Leaving a `with device:` block would choose GPU 0 again, which opens a context there.
    """
    if gpu:
        cupy.cuda.Device(gpu).use()
    with stream:
        yield


MOVER = CuPyMover(DRIVER)
DRIVER.caches.append(lambda place: cuda.empty_cache(place.index))
KINDS = {cupy.ndarray: Dense(MOVER), cupy.cuda.Device: A_DEVICE, cupy.random.RandomState: GENERATOR}
with suppress(ImportError, AttributeError):  # These load cuRAND, which may be missing.
    KINDS |= dict.fromkeys((cupy.random.BitGenerator, cupy.random.Generator), GENERATOR)
