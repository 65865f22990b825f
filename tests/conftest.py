import os
import signal
import tempfile
from pathlib import Path

# No test may touch the user's own folders. The caches of all packages are kept in the checkout.
CONFIG_FOLDER = ("XDG_CONFIG_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA")
_config, _cache = tempfile.TemporaryDirectory(), Path(__file__).parents[1] / "build" / "cache"
os.environ.update(dict.fromkeys(CONFIG_FOLDER, _config.name), XDG_CACHE_HOME=str(_cache))
os.environ["CUPY_CACHE_DIR"] = str(_cache / "cupy")

# These must be set before the libraries start.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("POCL_DEVICES", "pthread pthread")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Idle OpenMP threads otherwise spin, on the cores that pytest's other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
from hypothesis import HealthCheck, settings
from support import (
    CUDA_STANDIN,
    GPU_TARGETS,
    SECOND_TORCH,
    SIM_TARGET,
    SIMULATED,
    TARGETS,
    TORCH_TARGETS,
    device_or_skip,
)

import mldevices
from mldevices.adaptors import fast
from mldevices.devices.config import user_file

if not user_file().startswith(_config.name):
    raise pytest.UsageError("The tests would write to your own config file. Upgrade platformdirs.")

# A shell's background job starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

if SECOND_TORCH:
    mldevices.as_device("sim", library="torch")
if CUDA_STANDIN:
    import cuda_standin

    cuda_standin.install_kernels()

has_streams = any("@cuda" in target for target in GPU_TARGETS) and not SIMULATED
collect_ignore = [] if has_streams else ["cuda"]
collect_ignore += [] if SECOND_TORCH or SIMULATED == "cuda" else ["sim"]
collect_ignore += [f"sim_{like}" for like in ("cuda", "metal", "rocm") if like != SIMULATED]
collect_ignore += [] if os.environ.get("TEST_ECOSYSTEM") else ["ecosystem"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu-only", action="store_true", help="run only the cases that use a GPU")
    parser.addoption(
        "--few-pairs",
        metavar="TARGETS",
        help="run the cases of these targets only, and pair two libraries only if one is NumPy",
    )


def _targets_of(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [value for value in values if isinstance(value, str) and value in TARGETS]


def _gpus_of(item):
    return [target for target in _targets_of(item) if target in (*GPU_TARGETS, SIM_TARGET)]


def _uses_a_gpu(item):
    if _gpus_of(item) or item.path.parent.name in ("cuda", "sim"):
        return True
    # A test that takes no device may still use `sim`, if its file asks whether that is loaded.
    return SECOND_TORCH and not _targets_of(item) and hasattr(item.module, "SECOND_TORCH")


def _is_among_few_pairs(item, wanted):
    """Arrays pass between two libraries through NumPy, so NumPy's pairs cover both halves."""
    targets = _targets_of(item)
    libraries = {target.partition("@")[0] for target in targets}
    return set(targets) <= set(wanted) and (len(libraries) < 2 or "numpy" in libraries)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu-only"):
        items[:] = filter(_uses_a_gpu, items)
    if wanted := config.getoption("--few-pairs"):
        items[:] = [item for item in items if _is_among_few_pairs(item, wanted.split())]


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not CUDA_STANDIN:
        pytest.skip("it reads the stand-in's log, or uses its controls")
    if CUDA_STANDIN and (marker := item.get_closest_marker("hardware")):
        if any(gpu.startswith(marker.args or "") for gpu in _gpus_of(item)):
            pytest.skip("it needs a real GPU's kernels")


@pytest.fixture(autouse=CUDA_STANDIN)
def no_kernel_was_refused():
    """The error of such a kernel might be caught, and the test then pass on garbage."""
    yield
    assert not cuda_standin.take_refused(), "this test needs a real kernel: mark it `hardware`"


@pytest.fixture(autouse=True)
def no_configuration(tmp_path, monkeypatch):
    """Each test starts in an empty folder, with an empty home and no settings."""
    for name in list(os.environ):
        if name.startswith("MLDEVICES_") and name != "MLDEVICES_PACKED":
            monkeypatch.delenv(name)
    for name in CONFIG_FOLDER:
        monkeypatch.setenv(name, str(tmp_path / "config"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    mldevices.set_device(None)


@pytest.fixture(scope="session", autouse=True)
def one_cache_for_mypy(tmp_path_factory):
    """Several tests run mypy, which takes half a minute to read torch."""
    os.environ["MYPY_CACHE_DIR"] = str(tmp_path_factory.mktemp("mypy"))


@pytest.fixture
def fresh():
    """Detection is forgotten before and after."""
    mldevices.reset_gpu_device()
    yield
    mldevices.reset_gpu_device()


@pytest.fixture(params=TARGETS)
def dev(request):
    """Each pair of library and device that is present."""
    return device_or_skip(request.param)


@pytest.fixture(params=TARGETS)
def source(request):
    return device_or_skip(request.param)


@pytest.fixture(params=TORCH_TARGETS)
def place(request):
    """Each of torch's devices."""
    return device_or_skip(request.param)


@pytest.fixture
def opencl():
    return device_or_skip("pyopencl@opencl:0")


@pytest.fixture
def general_path(monkeypatch):
    """The fast path declines everything."""
    monkeypatch.setattr(fast, "try_move", lambda *args: fast.DECLINED)


@pytest.fixture(params=["fast", "general"])
def either_path(request):
    if request.param == "general":
        request.getfixturevalue("general_path")
