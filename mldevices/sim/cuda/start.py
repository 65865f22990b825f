"""Starting simulated CUDA in one process, in step with its import of torch."""

import ctypes
import importlib
from functools import cache
from typing import Any

from mldevices.devices.hooks import when_imported
from mldevices.sim.cuda import build, settings

_loaded: list[Any] = []


def follow_the_import() -> None:
    # torch.cuda is written on `torch._C`, and reads some of its names as it is imported.
    when_imported("torch._C", lambda: _install("bindings"))
    when_imported("torch", lambda: _install("kernels", "patches"))


def _install(*modules: str) -> None:
    for name in modules:
        importlib.import_module(f"mldevices.sim.cuda.{name}").install(_loaded[0])


@cache
def load_runtime(torch_folder: str) -> None:
    given = settings.current()
    runtime = ctypes.PyDLL(str(build.library_for(torch_folder, given.cache)))
    pointer, number, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    for name, arguments, result in (
        ("install", [number, size], None),
        ("set_default_generator", [number, pointer], None),
        ("highest_use", [number], size),
        ("adopt", [pointer, pointer, number], ctypes.c_char_p),
        ("expose", [pointer, pointer], ctypes.c_char_p),
        ("follow", [pointer, pointer], ctypes.c_char_p),
    ):
        function = getattr(runtime, name)
        function.argtypes, function.restype = arguments, result
    runtime.install(given.visible_gpus(), given.memory)
    _loaded.append(runtime)
