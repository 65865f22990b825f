"""Detection. Where a GPU is needed, only the driver's answers are made up."""

import contextlib
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MLX_PIPES, TARGETS, need, oclgrind_python, python

import mldevices as md
from mldevices.devices import free

pytestmark = [
    pytest.mark.usefixtures("fresh"),
    pytest.mark.skipif(len(TARGETS) > 7, reason="these assume a machine with no GPU"),
]


@pytest.fixture
def gpus(monkeypatch):
    """Return a function that makes torch's driver report GPUs, and the calls to `set_device`."""
    torch, current = need("torch"), []

    def install(count, hip=None):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "set_device", current.append)
        monkeypatch.setattr(torch.version, "hip", hip)
        md.reset_gpu_device()
        return current

    return install


def test_no_accelerator_gives_the_cpu_and_one_warning():
    need("torch")
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(8) as pool:
        warnings.simplefilter("always")
        devices = list(pool.map(lambda _: md.gpu_device(dtype="float16"), range(16)))
        devices += [md.as_device("auto", dtype="float16"), md.gpu_device(0, dtype="float16")]
    assert {repr(dev) for dev in devices} == {"CPUDevice('cpu', dtype='float16')"}
    (warning,) = caught
    _, reasons, advice = str(warning.message).splitlines()
    why = "no GPU or no driver found" if need("torch").version.cuda else "this is a CPU-only build"
    assert f"torch: {why}" in reasons and "not installed" not in reasons
    assert "`mldevices`" in advice and "MLDEVICES_BACKEND=cpu" in advice
    with pytest.raises(md.DeviceError, match="No accelerator works"):
        md.gpu_device(force=True)
    with pytest.raises(md.DeviceError, match="Cannot use cuda"):
        md.gpu_device(backend="cuda")
    with pytest.warns(md.DeviceWarning):
        assert md.gpu_device(library="cupy").adaptor.library == "numpy"


def test_cuda_and_rocm_builds_of_torch(gpus):
    torch = need("torch")
    for hip, cls in ((None, md.CUDADevice), ("7.0", md.ROCmDevice)):
        gpus(2, hip)
        assert repr(md.gpu_device(1)) == repr(md.as_device(torch.device("cuda:1"))) == repr(cls(1))
        assert md.gpu_device().native("torch") == torch.device("cuda:0")
        assert torch.device(f"{cls(1)}") == md.as_device(str(cls(1))) == cls(1)
        assert md.available_devices()[:2] == [cls(0), cls(1)]
        assert (md.functional("cuda"), md.functional("hip")) == (not hip, bool(hip))
        with pytest.raises(md.DeviceError, match="out of range"):
            md.gpu_device(2)


def test_the_automatic_order(gpus, monkeypatch):
    torch, chosen = need("torch"), []
    for enable in (
        lambda: monkeypatch.setattr(torch.xpu, "device_count", lambda: 1),
        lambda: monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True),
        lambda: gpus(1),
    ):
        enable()
        md.reset_gpu_device()
        chosen.append(str(md.gpu_device().native("torch")))
    assert chosen == ["xpu:0", "mps:0", "cuda:0"]


def test_an_intel_gpu_that_cannot_tell_its_free_memory(monkeypatch):
    xpu = need("torch").xpu

    def refuse(index):
        raise RuntimeError("The device (Arc) doesn't support querying the available free memory. ")

    monkeypatch.setattr(xpu, "device_count", lambda: 1)
    monkeypatch.setattr(xpu, "mem_get_info", refuse)
    monkeypatch.setattr(
        xpu, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=99)
    )
    assert md.OneAPIDevice().memory_info() == (None, 99)
    assert md.as_device("xpu:free") == md.OneAPIDevice(0)


@pytest.mark.parametrize(
    "text",
    [
        "[malloc] Unable to allocate 8 bytes.",
        "[metal::malloc] Attempting to allocate 8 bytes which is greater than the maximum",
    ],
)
def test_mlx_runs_out_of_memory(monkeypatch, text):
    def refuse(*args, **options):
        raise RuntimeError(text)

    mx, dev = need("mlx.core"), md.cpu_device(library="mlx")
    np.ones(1, "float32") | dev
    monkeypatch.setattr(mx, "array", refuse)
    with pytest.raises(md.DeviceError, match=r"x\[0\] needs 8 bytes, and cpu is out of memory"):
        [np.ones(2, "float32")] | dev


def test_a_rocm_build_of_cupy(monkeypatch):
    runtime = need("cupy").cuda.runtime
    monkeypatch.setattr(runtime, "getDeviceCount", lambda: 1)
    monkeypatch.setattr(runtime, "is_hip", True)
    assert md.gpu_device(library="cupy") == md.ROCmDevice(0)


def test_a_gpu_that_jax_reaches(monkeypatch):
    jax = need("jax")
    cpus, gpu = jax.local_devices(), types.SimpleNamespace(local_hardware_id=3)
    monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu] if backend == "cuda" else cpus)
    assert md.gpu_device(library="jax").native() is gpu
    assert md.gpu_device(library="jax") == md.CUDADevice(3)


@pytest.mark.parametrize("backend", ["cuda", "rocm", "oneapi"])
def test_jax_calls_every_makers_gpu_a_gpu(monkeypatch, backend):
    jax = need("jax")

    class Gpu:
        platform = "gpu"
        client = types.SimpleNamespace(platform_version=f"PJRT C API\n{backend} 1")

        def __init__(self, index):
            self.local_hardware_id = index

    cpus, gpus = jax.local_devices(), [Gpu(0), Gpu(1)]
    found = {None: gpus, backend: gpus, "cpu": cpus}
    monkeypatch.setattr(jax, "Device", Gpu)
    monkeypatch.setattr(jax, "local_devices", lambda backend: found.get(backend, []))
    assert md.xla_device(gpus[1]) == md.as_device(f"{backend}:1", library="jax")
    assert md.gpu_device(library="jax") == f"{backend}:0"
    monkeypatch.setattr(type(jax.config), "jax_default_device", gpus[1])
    assert md.gpu_device(library="jax") == f"{backend}:1"


def test_a_tpu_is_listed_and_chosen(monkeypatch):
    jax = need("jax")
    with pytest.raises(md.DeviceError, match="Cannot use tpu"):
        md.as_device("tpu")

    class Tpu:
        platform = "tpu"

    cpus, tpus = jax.local_devices(), [Tpu(), Tpu()]
    found = {None: tpus, "tpu": tpus, "cpu": cpus}
    monkeypatch.setattr(jax, "Device", Tpu)
    monkeypatch.setattr(jax, "local_devices", lambda backend: found.get(backend, []))
    md.reset_gpu_device()
    chosen = [md.gpu_device(), md.as_device("tpu:1")]
    assert [dev.native() for dev in chosen] == tpus
    assert md.available_devices()[:2] == md.available_devices("tpu") == chosen


@pytest.mark.slow
def test_an_imported_torch_plug_in_is_listed_and_chosen():
    need("torch")
    python("""
        import torch, mldevices as md
        assert md.gpu_device(quiet=True) == md.cpu_device()
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
        _setup_privateuseone_for_python_backend("npu")
        dev = md.gpu_device()
        assert (str(dev), dev.type, torch.device(dev)) == ("npu:0", "npu", torch.device("npu:0"))
        assert md.available_devices()[:1] == md.available_devices("npu") == [dev]
    """)


def test_no_wheel_for_cuda_is_advised_for_rocm():
    code = "import mldevices as md\ntry: md.as_device('rocm')\nexcept md.DeviceError as e: print(e)"
    printed = python(code, oclgrind_python())
    assert "install its build for rocm" in printed and "cuda" not in printed


def test_mlx_on_metal(monkeypatch):
    mx = need("mlx.core")
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    dev = md.gpu_device(library="mlx")
    assert (dev, dev.native()) == (md.MetalDevice(), mx.Device(mx.gpu))
    x = mx.ones(2)
    assert md.get_device(dev(x)) == dev
    assert md.get_device(x) == md.get_device([x] | dev | md.cpu_device()) == md.cpu_device()
    with pytest.raises(md.DeviceError, match="preserve"):
        dev(x.astype(mx.float64), dtype="preserve")


def test_detection_is_cached_until_reset(gpus, monkeypatch):
    gpus(1)
    assert md.gpu_device() == md.CUDADevice()
    monkeypatch.setattr(need("torch").cuda, "device_count", lambda: 0)
    assert md.gpu_device(dtype="float16") == "cuda:0"
    md.reset_gpu_device()
    assert md.gpu_device(quiet=True) == md.cpu_device()


RANKS = "LOCAL_RANK SLURM_LOCALID OMPI_COMM_WORLD_LOCAL_RANK PALS_LOCAL_RANKID FLUX_TASK_LOCAL_ID"


@pytest.mark.parametrize("variable", RANKS.split())
@pytest.mark.parametrize(("count", "index"), [(1, 0), (4, 3), (2, 1)])
def test_local_device(gpus, monkeypatch, variable, count, index):
    current = gpus(count)
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv(variable, "3")
    shared = pytest.warns(md.DeviceWarning, match="rank 3 shares cuda:1 .* only 2 devices")
    with shared if count == 2 else contextlib.nullcontext():
        dev = md.local_device(dtype="float16")
    assert (dev, dev.adaptor.dtype, current) == (f"cuda:{index}", "float16", [index])
    assert md.local_device(quiet=True) == str(dev)
    monkeypatch.setenv(variable, "three")
    with pytest.raises(md.DeviceError, match=variable):
        md.local_device()


def test_an_opencl_cpu_is_used_only_by_name(opencl):
    assert md.gpu_device(quiet=True) == md.cpu_device()
    assert md.gpu_device(backend="opencl") == opencl
    assert md.loaded("opencl")
    assert md.functional(md.OpenCLDevice)
    assert opencl in md.available_devices()


def test_an_opencl_gpu_is_picked_unless_the_users_library_cannot_reach_it():
    code = """
        import sys, types, warnings, mldevices as md
        assert not md.loaded("opencl")
        if {stranded}:
            sys.modules["torch"] = types.ModuleType("torch")
        warnings.showwarning = lambda message, *_: print(message)
        print(md.gpu_device(), md.gpu_device(backend="opencl"))
    """
    assert python(code.format(stranded=False), oclgrind_python()) == "opencl:0 opencl:0\n"
    printed = python(code.format(stranded=True), oclgrind_python())
    assert printed.endswith("cpu opencl:0\n")
    assert "the program uses torch" in printed


@pytest.mark.slow
def test_a_torch_user_starts_no_jax():
    need("torch"), need("jax")
    python("""
        import sys, torch, mldevices as md
        def use():
            dev = md.local_device(quiet=True)
            md.get_device({"x": torch.ones(1)} | dev), dev.synchronize(), dev.empty_cache()
            list(md.DeviceIterator(dev, [torch.ones(1)], 1))
        use(), md.available_devices(), md.functional("cuda")
        assert "jax" not in sys.modules
        import jax
        md.reset_gpu_device(), use()
        assert not jax._src.xla_bridge.backends_are_initialized()
    """)


def test_a_broken_library_is_a_reason(tmp_path):
    need("cupy")
    (tmp_path / "work" / "pyopencl.py").write_text("raise OSError('libOpenCL.so is damaged')")
    printed = python("""
        import warnings, mldevices as md, numpy as np
        warnings.showwarning = lambda message, *_: print(message)
        print((np.ones(1) | md.gpu_device(dtype="float16")).dtype)
    """)
    assert "cupy: CUDARuntimeError" in printed
    assert "pyopencl: OSError: libOpenCL.so is damaged" in printed
    assert printed.endswith("float16\n")


def test_importing_loads_no_library_and_starts_no_driver():
    python("""
        import sys
        from mldevices import *
        cpu_device(dtype="float16"), loaded("cuda")
        libraries = {"torch", "jax", "cupy", "pyopencl", "mlx", "scipy"}
        assert not libraries & set(sys.modules)
    """)
    python("""
        import sys
        from mldevices import gpu_device
        gpu_device(backend="cpu", dtype="float16")
        assert "numpy" not in sys.modules
    """)


def test_a_first_move_imports_no_slow_module_of_its_own_accord():
    python("""
        import sys, numpy
        before = set(sys.modules)
        from mldevices import cpu_device
        [numpy.ones(2)] | cpu_device(dtype="float16")
        slow = {"pathlib", "random", "mldevices.adaptors.transaction"}
        assert slow.isdisjoint({*sys.modules} - before)
    """)


def test_importing_changes_nothing_in_the_process():
    need("scipy")
    python("""
        import atexit, logging, os, sys, warnings, numpy, scipy.sparse
        os.register_at_fork = lambda **hooks: forks.append(sys._getframe(1).f_globals["__name__"])
        def state():
            pipe = scipy.sparse.dok_array.__or__
            return [*sys.meta_path], [*warnings.filters], {**os.environ}, atexit._ncallbacks(), pipe
        forks, before = [], state()
        from mldevices import *
        from mldevices import dispatch, plugins
        assert state() == before
        assert not [name for name in forks if name.startswith("mldevices")]
        cpu_device()
        assert scipy.sparse.dok_array.__or__ is not before[-1]
    """)


def test_the_spec_of_a_watched_module_can_be_copied():
    need("scipy")
    python("""
        import copy, importlib.util, sys, numpy as np, mldevices
        dev = mldevices.cpu_device(dtype="float32")
        spec = copy.deepcopy(importlib.util.find_spec("scipy.sparse"))
        sparse = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sparse)
        assert (sparse.dok_array(np.eye(2)) | dev).dtype == "float32"
    """)


def test_mlx_on_cuda_is_called_cuda(monkeypatch):
    mx = need("mlx.core")
    x = mx.ones(2)
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    assert str(md.get_device(x)) == "cuda:0"
    assert str(md.get_device(md.cpu_device()(x))) == "cpu"
    with pytest.raises(md.DeviceError, match="MLX's GPU is a CUDA one"):
        md.as_device(mx.gpu)


@pytest.mark.parametrize(
    ("rocr", "hip", "keys"),
    [("2,3", "1,0", "3 2"), ("4,5", "1,0", "5 4"), ("", "1,0", "1 0"), ("6,7", "", "6 7")],
)
def test_hips_mask_counts_within_rocrs(monkeypatch, rocr, hip, keys):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", rocr)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", hip)
    monkeypatch.setattr(md.ROCmDevice, "memory_info", lambda dev: (None, None))
    found = free.survey([md.ROCmDevice(0), md.ROCmDevice(1)])
    assert [candidate.key for candidate in found] == [f"rocm-{key}" for key in keys.split()]


@pytest.mark.skipif(MLX_PIPES, reason="the pipe works here")
def test_an_mlx_array_that_cannot_be_piped_says_what_to_write():
    x, half = need("mlx.core").ones(1), md.cpu_device(dtype="float16")
    with pytest.raises(md.DeviceError, match=r"Write dev\(x\)"):
        x | half
    assert half(x).itemsize == ([x] | half)[0].itemsize == 2


@pytest.mark.slow
def test_the_pipe_works_for_a_tensorclass_that_is_older_than_any_device():
    need("tensordict")
    python("""
        import mldevices as md, tensordict, torch

        @tensordict.tensorclass
        class Sample:
            a: torch.Tensor

        assert (Sample(torch.ones(2)) | md.cpu_device(dtype="float16")).a.dtype == torch.float16
        flags = Sample(torch.tensor([True, False]))
        assert (flags | flags).a.tolist() == [True, False]
    """)
