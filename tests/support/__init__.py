"""What the tests share. Arrays are read here with each library's own calls, not with ours."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest

import mldevices as md
from mldevices.sim.settings import is_under_the_command, settings

ROOT = Path(__file__).parents[2]
REQUIRED = os.environ.get("TEST_REQUIRE", "").split()
SECOND_TORCH = bool(os.environ.get("TEST_SECOND_TORCH"))
SIM_TARGET = "torch@sim:0"
CUDA_STANDIN = bool(os.environ.get("TEST_CUDA_STANDIN"))
# If the tests were started by `mldevices sim`: what its GPU is like.
SIMULATED = settings().like if is_under_the_command() else None
MLX_PIPES = sys.version_info < (3, 15)
PLUGIN_TARGETS = os.environ.get("TEST_PLUGIN", "").split()
PLUGINS = [target.partition("@")[0] for target in PLUGIN_TARGETS]
HOME = md.cpu_device(library="numpy")

_STAND_INS = "numpy@cpu torch@cpu jax@cpu jax@xla:1 mlx@cpu pyopencl@opencl:0 pyopencl@opencl:1"
_HARDWARE = [
    f"{library}@{backend}:{index}"
    for backend, libraries in {
        "cuda": ("torch", "cupy", "jax"),
        "rocm": ("torch", "cupy", "jax"),
        "metal": ("torch", "mlx"),
        "oneapi": ("torch",),
    }.items()
    for library in libraries
    for index in (0, 1)
]


def missing(what, reason):
    if what in REQUIRED:
        pytest.fail(f"{what} is required, but {reason}")
    pytest.skip(f"{what}: {reason}", allow_module_level=True)


@functools.cache
def _device(target):
    library, spec = target.split("@")
    if library == "mlx" and not MLX_PIPES:
        return md.DeviceError("on this Python, its arrays can't be piped on their own")
    try:
        return md.as_device(spec, library=library)
    except md.DeviceError as error:
        return error


def _is_present(target):
    """On ROCm, "cuda" is a second name of the same GPU."""
    found = _device(target)
    return isinstance(found, md.Device) and f"@{found.backend}:" in target


def device_or_skip(target):
    found = _device(target)
    return missing(target, found) if isinstance(found, md.DeviceError) else found


if CUDA_STANDIN:
    importlib.import_module("cuda_standin")  # It must come before CuPy.
if SECOND_TORCH:
    GPU_TARGETS = []
    TARGETS = ["numpy@cpu", "torch@cpu", SIM_TARGET]
elif PLUGIN_TARGETS:
    GPU_TARGETS = []
    TARGETS = ["numpy@cpu", "torch@cpu", "jax@xla:1", *PLUGIN_TARGETS]
else:
    GPU_TARGETS = [t for t in _HARDWARE if t in REQUIRED or _is_present(t)]
    TARGETS = (
        ["numpy@cpu", "torch@cpu"] if CUDA_STANDIN or SIMULATED else _STAND_INS.split()
    ) + GPU_TARGETS
md.reset_gpu_device()  # torch may have been imported to look for GPUs. It is the tests' own too.
TORCH_TARGETS = [target for target in TARGETS if target.startswith("torch")]


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return missing("packages", error)


def torch_version():
    return tuple(map(int, need("torch").__version__.split(".")[:2]))


def script(module, *example):
    """Return `module` in TorchScript, by tracing if there is an example. torch 2.16 has neither."""
    jit = need("torch").jit
    if not hasattr(jit, "script"):
        return module
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return jit.trace(module, example) if example else jit.script(module)


def needs_the_old_format():
    if torch_version() >= (2, 16):
        pytest.skip("this torch's safe reader refuses the format from before 1.6")


def library_of(x):
    name = type(x).__module__.partition(".")[0]
    return {"jaxlib": "jax", "scipy": "numpy", "cupyx": "cupy"}.get(name, name)


def read(x):
    """Return a NumPy copy of a dense array of any library."""
    library = library_of(x)
    if library == "torch":
        x = x.detach().cpu()
        if "bfloat16" in str(x.dtype):
            return x.float().numpy().astype(need("ml_dtypes").bfloat16)
        return x.numpy().copy()
    if library == "mlx" and "bfloat16" in str(x.dtype):
        return np.array(x.astype(need("mlx.core").float32)).astype(need("ml_dtypes").bfloat16)
    return x.get() if library in ("pyopencl", "cupy") else np.array(x)


def computing_on(x):
    """CuPy computes on the current GPU, wherever its arrays are."""
    return x.device if library_of(x) == "cupy" else contextlib.nullcontext()


def dtype_of(x):
    return str(x.dtype).rpartition(".")[2]


def holds(dev, dtype):
    try:
        np.zeros(1, dtype) | dev.with_options(dtype="preserve")
    except md.DeviceError:
        return False
    return True


def widest(dev):
    """Return the widest float that a device of torch's has."""
    return "float32" if dev.backend == "metal" else "float64"


def other_float(dev):
    """Return a float that a device of torch's has, and that a new tensor has not."""
    return "bfloat16" if dev.backend == "metal" else "float64"


def assert_same(x, expected):
    got = read(x)
    assert got.shape == expected.shape
    assert got.dtype.name == expected.dtype.name
    assert got.astype(expected.dtype).tobytes() == expected.tobytes()


def run(*command, env=None, timeout=240, cwd=None):
    inherited = [os.environ["PYTHONPATH"]] if SIMULATED else []
    paths = os.pathsep.join([*inherited, str(ROOT), str(ROOT / "tests")])
    return subprocess.run(
        list(map(str, command)),
        env={**os.environ, "PYTHONPATH": paths, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )


def succeed(*command, **how):
    done = run(*command, **how)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


def python(code, executable=sys.executable, **how):
    """Run a script in a new interpreter, and return what it printed."""
    Path("script.py").write_text(textwrap.dedent(code))
    return succeed(executable, "script.py", **how)


def oclgrind_python():
    executable = ROOT / ".venv-oclgrind" / "bin" / "python"
    if sys.platform != "linux" or not executable.exists():
        missing("oclgrind", "run `make test` on Linux to install it")
    return executable
