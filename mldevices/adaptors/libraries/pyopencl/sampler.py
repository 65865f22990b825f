"""Random numbers on an OpenCL device, from the Philox generator that PyOpenCL ships.

PyOpenCL's own draws have no 16-bit floats, and round a uniform float up to 1 now and then.
"""

import threading
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.clrandom import PhiloxGenerator

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Sampler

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
    def __init__(self, queue: Any, seed: int) -> None:
        self.native = PhiloxGenerator(queue.context, seed=seed)
        self._queue, self._seed, self._calls = queue, seed, 0
        self._kernels: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def _kernel(self, law: str, dtype: str) -> Any:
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

    def _draw(self, law: str, shape: Shape, dtype: str, low: int = 0, span: int = 0) -> Any:
        out = Array(self._queue, shape, host.numpy_dtype(dtype))
        with self._lock:
            self._calls += 1
            if out.size:
                state = np.uint64(self._seed), np.uint64(self._calls)
                arguments = (out.data, *state, np.int64(low), np.uint64(span))
                out.add_event(self._kernel(law, dtype)(self._queue, (out.size,), None, *arguments))
        return out

    def uniform(self, shape: Shape, dtype: str) -> Any:
        return self._draw("uniform", shape, dtype)

    def normal(self, shape: Shape, dtype: str) -> Any:
        return self._draw("normal", shape, dtype)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        return self._draw("integers", shape, dtype, low, high - low)
