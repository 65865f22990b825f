"""Compiling `runtime.cpp` for one installed torch, once."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from mldevices.errors import DeviceError, printable

_SOURCE = Path(__file__).with_name("runtime.cpp")


def library_for(torch_folder: str, cache: str) -> Path:
    """Return the compiled library. Of processes that start together, one compiles and all wait."""
    torch = Path(torch_folder).resolve()
    key = hashlib.sha256(
        os.fsencode(torch) + _SOURCE.read_bytes() + (torch / "version.py").read_bytes()
    )
    library = Path(cache, f"{key.hexdigest()[:24]}.so")
    if not library.exists():
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    _compile(torch, library.with_suffix(".draft"))
                    library.with_suffix(".draft").replace(library)
        except OSError as error:
            raise DeviceError(
                f"Simulated CUDA can't be compiled into {printable(cache)}: {error.strerror}. "
                "XDG_CACHE_HOME chooses another folder."
            ) from error
    return library


def _compile(torch: Path, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise DeviceError(
            f"Simulated CUDA needs a C++ compiler once, and there is no {printable(compiler[0])}. "
            "Install g++ or clang, or name one in CXX."
        )
    libraries = torch / "lib"
    flags = ["-std=c++20", "-O1", "-w", "-fPIC", "-shared", f"-I{torch / 'include'}"]
    # With all of torch linked, a CUDA build registers its own hooks before ours replace them.
    linked = [
        f"-L{libraries}",
        "-Xlinker",
        f"-rpath={libraries}",
        "-Wl,--no-as-needed,--no-undefined",
    ]
    command = [
        *compiler,
        *flags,
        str(_SOURCE),
        *linked,
        "-ltorch",
        "-ltorch_cpu",
        "-lc10",
        "-o",
        str(output),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or ["it printed nothing"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise DeviceError(
            f"Simulated CUDA does not compile for the torch in {printable(str(torch))}. It needs a "
            f"recent torch and a compiler for C++20, which said: {printable(reason[:400])}"
        )
