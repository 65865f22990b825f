import os

# These must be set before the libraries start.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("POCL_DEVICES", "pthread pthread")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import pytest
from hypothesis import HealthCheck, settings
from support import SECOND_TORCH, TARGETS, device_or_skip

import mldevices

if SECOND_TORCH:
    import support.second_torch_device  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_configuration(tmp_path, monkeypatch):
    """Each test starts in an empty folder, with an empty home and no settings."""
    for name in list(os.environ):
        if name.startswith("MLDEVICES_") and name != "MLDEVICES_PACKED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield
    mldevices.set_device(None)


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


@pytest.fixture
def opencl():
    return device_or_skip("pyopencl@opencl:0")
