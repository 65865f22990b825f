import pytest
from support import TORCH_TARGETS, device_or_skip


@pytest.fixture(params=TORCH_TARGETS)
def place(request):
    """Each of torch's devices."""
    return device_or_skip(request.param)


@pytest.fixture
def wide(place):
    """A device that differs from a float32 tensor on the CPU, in place or in dtype."""
    return place.with_options(dtype=None if place.backend == "metal" else "float64")
