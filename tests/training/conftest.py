import pytest


@pytest.fixture
def wide(place):
    """A device that differs from a float32 tensor on the CPU, in place or in dtype."""
    return place.with_options(dtype=None if place.backend == "metal" else "float64")
