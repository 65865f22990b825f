import pytest
from support import GPU_TARGETS, need


@pytest.fixture(autouse="torch@metal:0" in GPU_TARGETS)
def nothing_on_metal(request, monkeypatch):
    """What an earlier test has left on Metal would keep the CPU's loaders from having threads."""
    if "place" not in request.fixturenames:
        monkeypatch.setattr(need("torch").mps, "current_allocated_memory", lambda: 0)
