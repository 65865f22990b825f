"""A stand-in for CUDA, under the real CUDA builds of torch and CuPy. `make test-cuda` uses it.

It is a shared library that must be preloaded. machine.hpp says how it behaves. Import this
before CuPy, and call `install_kernels` before anything is cast or computed.
"""

import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(os.environ["TEST_CUDA_STANDIN"])
lib = ctypes.CDLL(FOLDER / "libstandin.so")
lib.standin_take_log.restype = ctypes.c_char_p
lib.standin_set_room.restype = ctypes.c_size_t


class Entry(NamedTuple):
    """A line of the log, such as `copy pinned>gpu 4096` or `wait stream`."""

    action: str
    what: str
    size: int = 0


def take_log():
    """Return what has happened since the last call."""
    lines = map(str.split, lib.standin_take_log().decode().splitlines())
    return [Entry(action, what, *map(int, size)) for action, what, *size in lines]


def take_refused():
    """Return how many kernels could not be run since the last call."""
    return lib.standin_take_refused()


def has_context(gpu):
    return bool(lib.standin_has_context(gpu))


def set_room(gpu, size):
    """Leave `size` bytes free on a GPU, and return how many were free before."""
    return lib.standin_set_room(gpu, ctypes.c_size_t(size))


def queue_compute(stream):
    lib.standin_queue_compute(ctypes.c_void_p(stream))


def catch_up(stream):
    lib.standin_catch_up(ctypes.c_void_p(stream))


def install_kernels():
    from cuda_standin import cupy_kernels, torch_kernels

    cupy_kernels.install()
    torch_kernels.install()


def _redirect_cupy():
    """CuPy's wheel has a private copy of CUDA's runtime, which preloading doesn't replace."""
    package = Path(importlib.util.find_spec("cupy_backends").origin).parent
    (path,) = package.glob("cuda/api/runtime.*.so")
    listing = subprocess.check_output(["nm", "--defined-only", path], text=True)
    offsets = {name: int(offset, 16) for offset, _, name in map(str.split, listing.splitlines())}
    base = ctypes.cast(ctypes.CDLL(path).PyInit_runtime, ctypes.c_void_p).value
    base -= offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(lib, name):
            if lib.standin_redirect(ctypes.c_void_p(base + offset), getattr(lib, name)):
                raise OSError(f"CuPy's {name} could not be redirected")


_redirect_cupy()
