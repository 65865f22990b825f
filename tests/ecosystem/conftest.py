import pytest
from support.twins import WAYS, torch


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


@pytest.fixture
def like_cuda():
    """Let `x.data = y` cross to the second device, as it does to CUDA. Some own ways need that."""
    with torch.library._scoped_library("aten", "IMPL") as operators:
        operators.impl("_has_compatible_shallow_copy_type", lambda a, b: True, "PrivateUse1")
        yield
