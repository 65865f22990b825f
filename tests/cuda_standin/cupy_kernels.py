"""CuPy's kernels, compiled from CuPy's own source for the CPU."""

import hashlib
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import cupy

from cuda_standin import FOLDER

_HEADERS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
# As in the Makefile, or g++ passes over the precompiled prelude.
_COMPILER = ["g++", "-std=c++17", "-O1", "-fPIC", "-w", "-isystem", _HEADERS]
_COMPILER += [
    "-shared",
    "-fno-gnu-unique",
    "-Wl,-Bsymbolic",
    "-include",
    FOLDER / "cupy_prelude.hpp",
]


def _compile(source, options, *_):
    """Return the path of a shared library, in the place of a GPU's machine code."""
    names = re.findall(r'extern "C" __global__ void (\w+)', source)
    elementwise = int("CUPY_FOR" in source)
    source += "".join(f"\nBIND({name}, {elementwise})" for name in names)
    source = re.sub(r"#include .cupy/atomics.cuh.", "", source)  # It needs a GPU's instructions.
    path = FOLDER / f"kernel-{hashlib.sha1(source.encode()).hexdigest()}.so"
    if not path.exists():
        includes = [option for option in options if option.startswith("-I")]
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:  # Other processes may race us.
            built = Path(folder, path.name)
            command = [*_COMPILER, *includes, "-x", "c++", "-", "-o", built]
            if subprocess.run(command, input=source, text=True).returncode == 0:
                built.replace(path)
    return bytes(path) + b"\0", {}


def install():
    cupy.cuda.compiler._compile_using_nvrtc_no_warning = _compile
