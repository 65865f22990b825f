"""PyOpenCL arrays."""

from collections.abc import Hashable, Sequence
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from mldevices.adaptors.arrays.kinds import Dense
from mldevices.adaptors.libraries.pyopencl import buffers, transfers
from mldevices.adaptors.libraries.pyopencl.sampler import OpenCLSampler
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Layout, Shape
from mldevices.adaptors.transfer.mover import Mover, Random, Sampler, Views, grouped
from mldevices.devices.hardware.places import Place, Target
from mldevices.devices.libraries.pyopencl import DRIVER


class OpenCLMover(Mover, Random, Views):
    pickles = False
    transposes = False

    def dtype(self, x: Any) -> str:
        return host.dtype_name(x.dtype)

    def place(self, x: Any) -> Place:
        buffers.check_alive([x])
        return DRIVER.place_of(x.context.devices[0] if x.queue is None else x.queue.device)

    def handle(self, x: Any) -> Any:
        return transfers.queue_of(x)

    def groups(self, xs: list[Any]) -> dict[Hashable, list[Any]]:
        buffers.check_alive(xs)
        return grouped([(x.dtype, x.queue or x.context) for x in xs], xs)

    def places(self, xs: Sequence[Any]) -> set[Place]:
        return {self.place(group[0]) for group in self.groups(list(xs)).values()}

    def resides(self, xs: Sequence[Any], target: Target) -> bool:
        queue = target.handle
        # PyOpenCL won't combine arrays of two queues, even on one device.
        foreign = isinstance(queue, cl.CommandQueue) and any(
            x.context != queue.context or x.queue not in (None, queue) for x in xs
        )
        return not foreign and super().resides(xs, target)

    def holds(self, dtype: str, place: Place) -> bool:
        if dtype in ("float64", "complex128") and place.backend == "opencl":
            return "cl_khr_fp64" in DRIVER.devices()[place.index].extensions
        return host.numpy_holds(dtype) and dtype not in ("float128", "complex256")

    def why_not_held(self, dtype: str) -> str:
        return host.why_numpy_lacks(dtype)

    def to(self, xs: list[Any], target: Target, dtype: str | None) -> list[Any]:
        # OpenCL can't copy between contexts, and has no casts for 16-bit floats.
        queue = (
            self.native(target) if target.place.backend == "opencl" else transfers.queue_of(xs[0])
        )
        hosts = transfers.download(xs)
        return transfers.upload(hosts, queue, host.target_dtype(hosts[0], dtype))

    def export(self, xs: list[Any], leaving: bool) -> list[Any]:
        return transfers.download(xs)

    def upload(self, hosts: list[Any], target: Target, dtype: str | None) -> list[Any]:
        return transfers.upload(hosts, self.native(target), host.target_dtype(hosts[0], dtype))

    def copy(self, x: Any) -> Any:
        queue = transfers.queue_of(x)
        if not x.flags.c_contiguous:
            return transfers.upload(transfers.download([x]), queue, x.dtype)[0]
        copied = x.copy(queue=queue)
        copied.finish()
        return copied

    def has_layout(self, x: Any, target: Target) -> bool:
        return target.memory_format != "contiguous" or bool(x.flags.c_contiguous)

    def with_layout(self, x: Any, target: Target) -> Any:
        (values,) = transfers.download([x])
        return transfers.upload([values], transfers.queue_of(x), x.dtype)[0]

    def computes(self, dtype: str, place: Place) -> bool:
        # Its kernels can't be made for 16-bit floats.
        return self.holds(dtype, place) and dtype in host.STANDARD and dtype != "float16"

    def may_overlap(self, xs: Sequence[Any]) -> bool:
        return len({id(x.base_data) for x in xs}) < len(xs)

    def layout(self, x: Any) -> Layout | None:
        return Layout(id(x.base_data), x.offset, x.shape, x.strides, x.dtype.itemsize)

    def can_view(self, layout: Layout, offset: int) -> bool:
        # `Array.get` and users' kernels read from a buffer's start, and all uploads are in C order.
        steps = [step for step, n in zip(layout.strides, layout.shape, strict=True) if n > 1]
        return not offset and steps == sorted(steps, reverse=True) and host.is_dense(*layout[2:])

    def view(self, base: Any, shape: Shape, strides: Shape, offset: int) -> Any:
        steps = tuple(step * base.dtype.itemsize for step in strides)
        return Array(
            base.queue, shape, base.dtype, strides=steps, data=base.base_data, events=base.events
        )

    def sampler(self, target: Target, seed: int) -> Sampler:
        return OpenCLSampler(self.native(target), seed)


MOVER = OpenCLMover(DRIVER)
DRIVER.caches.append(lambda place: buffers.empty_pool(DRIVER.native(place)))
KINDS = {Array: Dense(MOVER)}
