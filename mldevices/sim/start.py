"""Compiling the simulator's runtime, and starting it in step with a process's import of torch."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path

from mldevices.devices.drivers.torch import DRIVER
from mldevices.devices.hooks import when_imported
from mldevices.errors import DeviceError, printable
from mldevices.sim.settings import note_loaded, settings

_SOURCE = Path(__file__).with_name("runtime.cpp")


def library_for(torch_folder: str, cache: str) -> Path:
    """Return the compiled library. Of processes that start together, one compiles and all wait."""
    import fcntl  # Windows lacks it, and must get as far as the launcher's message.

    torch = Path(torch_folder).resolve()
    key = hashlib.sha256(
        os.fsencode(torch) + _SOURCE.read_bytes() + (torch / "version.py").read_bytes()
    )
    library = Path(cache, f"{key.hexdigest()[:24]}.so")
    if not _is_whole(library):
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(library):
                    _compile(torch, library.with_suffix(".draft"))
                    library.with_suffix(".draft").replace(library)
        except OSError as error:
            raise DeviceError(
                f"The simulator can't be compiled into {printable(cache)}: {error.strerror}. "
                "XDG_CACHE_HOME chooses another folder."
            ) from error
    return library


def _is_whole(library: Path) -> bool:
    """A crash or a full disk can leave an empty file."""
    return library.exists() and library.stat().st_size > 0


def _compile(torch: Path, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise DeviceError(
            f"The simulator needs a C++ compiler once, and there is no {printable(compiler[0])}. "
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
            f"The simulator does not compile for the torch in {printable(str(torch))}. It needs a "
            f"recent torch and a compiler for C++20, which said: {printable(reason[:400])}"
        )


_loaded: list[ctypes.PyDLL] = []


def follow_the_import() -> None:
    DRIVER.uses_system_gpus = False
    when_imported("torch._C", _after_the_core)
    when_imported("torch", _after_torch)


def _after_the_core() -> None:
    """torch.cuda is written on `torch._C`, and reads some of its names as it is imported."""
    if settings().profile.backend == "metal":
        from mldevices.sim.metal.bindings import install
    else:
        from mldevices.sim.cuda.bindings import install
    install(_loaded[0])


def _after_torch() -> None:
    from mldevices.sim.torch import compile

    if settings().profile.backend == "metal":
        from mldevices.sim.metal.kernels import install
        from mldevices.sim.metal.patches import patch
    else:
        from mldevices.sim.cuda.kernels import install
        from mldevices.sim.cuda.patches import patch
    install(_loaded[0])
    patch()
    when_imported("torch._inductor.compile_fx", compile.replace_inductor)


@cache
def load_runtime(torch_folder: str) -> None:
    given = settings()
    runtime = ctypes.PyDLL(str(library_for(torch_folder, given.cache)))
    pointer, number, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    for name, arguments, result in (
        ("install", [ctypes.c_char_p, number, size], None),
        ("set_default_generator", [number, pointer], None),
        ("highest_use", [number], size),
        ("adopt", [pointer, pointer, number], ctypes.c_char_p),
        ("expose", [pointer, pointer], ctypes.c_char_p),
        ("set_fraction", [number, ctypes.c_double], None),
        ("get_fraction", [number], ctypes.c_double),
        ("reserve", [pointer, size], ctypes.c_char_p),
        ("hold_back", [pointer, number], ctypes.c_char_p),
        ("deliver_to", [pointer], None),
        ("wait_for_current_stream", [number], None),
        ("follow", [pointer, pointer], ctypes.c_char_p),
    ):
        function = getattr(runtime, name)
        function.argtypes, function.restype = arguments, result
    runtime.install(given.profile.runtime.encode(), len(given.visible_gpus()), given.memory)
    note_loaded()
    _loaded.append(runtime)
