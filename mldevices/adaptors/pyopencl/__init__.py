"""PyOpenCL arrays.

Random numbers come from the Philox generator that PyOpenCL ships. Its own draws have no 16-bit
floats, and round a uniform float up to 1 now and then.
"""

import threading
from collections.abc import Hashable, Sequence

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.clrandom import PhiloxGenerator

from mldevices.adaptors.arrays import Dense
from mldevices.adaptors.pyopencl import transfers
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Layout, Shape
from mldevices.adaptors.transfer.mover import Mover, Random, Sampler, Views, grouped
from mldevices.devices.drivers.pyopencl import DRIVER
from mldevices.devices.places import Place, Target

_SOURCE = """
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#include <pyopencl-random123/philox.cl>

// The top `bits` bits of a word, as a fraction in [0, 1).
#define UNIT(word, bits) ((REAL)((word) >> (64 - (bits))) / (REAL)(1UL << (bits)))

kernel void draw(global OUT *out, ulong seed, ulong call, long low, ulong span) {
    ulong i = get_global_id(0);
    philox4x32_key_t key = {{(uint)seed, (uint)(seed >> 32)}};
    philox4x32_ctr_t counter = {{(uint)i, (uint)(i >> 32), (uint)call, (uint)(call >> 32)}};
    philox4x32_ctr_t words = philox4x32(counter, key);
    ulong a = upsample(words.v[0], words.v[1]), b = upsample(words.v[2], words.v[3]);
    STORE(VALUE);
}
"""
_VALUES = {
    "uniform": "UNIT(a, BITS)",
    "normal": "(sqrt(-2 * log(1 - UNIT(a, REAL_BITS))) * cospi(2 * UNIT(b, REAL_BITS)))",
    "integers": "(long)((ulong)low + mul_hi(a, span))",
}
_STORES = {
    "float16": ("half", "vstore_half(v, i, out)"),
    "bfloat16": ("ushort", "out[i] = (as_uint(v) + 0x8000) >> 16"),
    "float32": ("float", "out[i] = v"),
    "float64": ("double", "out[i] = v"),
    "int64": ("long", "out[i] = v"),
}


class OpenCLSampler(Sampler):
    def __init__(self, queue: cl.CommandQueue, seed: int) -> None:
        self.native = PhiloxGenerator(queue.context, seed=seed)
        self._queue, self._seed, self._calls = queue, seed, 0
        self._kernels: dict[tuple[str, str], cl.Kernel] = {}
        self._lock = threading.Lock()

    def _kernel(self, law: str, dtype: str) -> cl.Kernel:
        if (law, dtype) not in self._kernels:
            real, real_bits = ("double", 53) if dtype == "float64" else ("float", 24)
            macros = {
                "OUT": _STORES[dtype][0],
                "STORE(v)": _STORES[dtype][1],
                "VALUE": _VALUES[law],
                "REAL": real,
                "REAL_BITS": real_bits,
                "BITS": host.PRECISION.get(dtype, 24),
            }
            header = "".join(f"#define {name} {value}\n" for name, value in macros.items())
            program = cl.Program(self._queue.context, header + _SOURCE).build()
            self._kernels[law, dtype] = cl.Kernel(program, "draw")
        return self._kernels[law, dtype]

    def _draw(self, law: str, shape: Shape, dtype: str, low: int = 0, span: int = 0) -> Array:
        out = Array(self._queue, shape, host.numpy_dtype(dtype))
        with self._lock:
            self._calls += 1
            if out.size:
                state = np.uint64(self._seed), np.uint64(self._calls)
                arguments = (out.data, *state, np.int64(low), np.uint64(span))
                out.add_event(self._kernel(law, dtype)(self._queue, (out.size,), None, *arguments))
        return out

    def uniform(self, shape: Shape, dtype: str) -> Array:
        return self._draw("uniform", shape, dtype)

    def normal(self, shape: Shape, dtype: str) -> Array:
        return self._draw("normal", shape, dtype)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Array:
        return self._draw("integers", shape, dtype, low, high - low)


class OpenCLMover(Mover, Random, Views):
    pickles = False
    transposes = False

    def dtype(self, x: Array) -> str:
        return host.dtype_name(x.dtype)

    def place(self, x: Array) -> Place:
        transfers.check_alive([x])
        return DRIVER.place_of(x.context.devices[0] if x.queue is None else x.queue.device)

    def handle(self, x: Array) -> cl.CommandQueue:
        return transfers.queue_of(x)

    def groups(self, xs: list[Array]) -> dict[Hashable, list[Array]]:
        transfers.check_alive(xs)
        return grouped([(x.dtype, x.queue or x.context) for x in xs], xs)

    def places(self, xs: Sequence[Array]) -> set[Place]:
        return {self.place(group[0]) for group in self.groups(list(xs)).values()}

    def resides(self, xs: Sequence[Array], target: Target) -> bool:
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

    def to(self, xs: list[Array], target: Target, dtype: str | None) -> list[Array]:
        # OpenCL can't copy between contexts, and has no casts for 16-bit floats.
        queue = (
            self.native(target) if target.place.backend == "opencl" else transfers.queue_of(xs[0])
        )
        hosts = transfers.download(xs)
        return transfers.upload(hosts, queue, host.target_dtype(hosts[0], dtype))

    def export(self, xs: list[Array], leaving: bool) -> list[np.ndarray]:
        return transfers.download(xs)

    def upload(self, hosts: list[np.ndarray], target: Target, dtype: str | None) -> list[Array]:
        return transfers.upload(hosts, self.native(target), host.target_dtype(hosts[0], dtype))

    def copy(self, x: Array) -> Array:
        queue = transfers.queue_of(x)
        if not x.flags.c_contiguous:
            return transfers.upload(transfers.download([x]), queue, x.dtype)[0]
        copied = x.copy(queue=queue)
        copied.finish()
        return copied

    def has_layout(self, x: Array, target: Target) -> bool:
        return target.memory_format != "contiguous" or bool(x.flags.c_contiguous)

    def with_layout(self, x: Array, target: Target) -> Array:
        (values,) = transfers.download([x])
        return transfers.upload([values], transfers.queue_of(x), x.dtype)[0]

    def computes(self, dtype: str, place: Place) -> bool:
        # Its kernels can't be made for 16-bit floats.
        return self.holds(dtype, place) and dtype in host.STANDARD and dtype != "float16"

    def may_overlap(self, xs: Sequence[Array]) -> bool:
        return len({id(x.base_data) for x in xs}) < len(xs)

    def layout(self, x: Array) -> Layout | None:
        return Layout(id(x.base_data), x.offset, x.shape, x.strides, x.dtype.itemsize)

    def can_view(self, layout: Layout, offset: int) -> bool:
        # `Array.get` and users' kernels read from a buffer's start, and all uploads are in C order.
        steps = [step for step, n in zip(layout.strides, layout.shape, strict=True) if n > 1]
        return not offset and steps == sorted(steps, reverse=True) and host.is_dense(*layout[2:])

    def view(self, base: Array, shape: Shape, strides: Shape, offset: int) -> Array:
        steps = tuple(step * base.dtype.itemsize for step in strides)
        return Array(
            base.queue, shape, base.dtype, strides=steps, data=base.base_data, events=base.events
        )

    def sampler(self, target: Target, seed: int) -> Sampler:
        return OpenCLSampler(self.native(target), seed)


MOVER = OpenCLMover(DRIVER)
DRIVER.caches.append(lambda place: transfers.empty_pool(DRIVER.native(place)))
KINDS = {Array: Dense(MOVER)}
