import gc

import pytest
from support import CUDA_STANDIN, GPU_TARGETS
from support.gpus import LIBRARIES, settle


@pytest.fixture(params=[t for t in GPU_TARGETS if t.startswith(("torch@cuda", "cupy@cuda"))])
def gpu(request):
    """Each library on each GPU, with its own calls for streams and pinned memory."""
    library, _, spec = request.param.partition("@")
    with LIBRARIES[library](spec) as chosen:
        yield chosen


@pytest.fixture(params=["packed", "not packed"])
def packed(request, monkeypatch):
    monkeypatch.setenv("MLDEVICES_PACKED", "1" if request.param == "packed" else "0")
    return request.param == "packed"


@pytest.fixture(autouse=True)
def idle_gpus():
    settle()
    yield
    if CUDA_STANDIN:
        gc.collect(1)
    settle()
