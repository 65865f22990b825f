"""torch to CuPy and back, on one GPU."""

import numpy as np
import pytest
from support import assert_same, need, read
from support.gpus import LIBRARIES, count, logged

BASE = np.arange(120, dtype="float32").reshape(2, 3, 4, 5)
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x[0, 0].T,
    "channels_last": lambda x: x.swapaxes(1, 3).swapaxes(2, 3),
    "gapped": lambda x: x[:, 1:, ::2],
}


@pytest.fixture
def other(gpu):
    with LIBRARIES["cupy" if gpu.library == "torch" else "torch"](str(gpu.dev)) as chosen:
        yield chosen


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("view", VIEWS)
def test_memory_is_shared_and_the_host_does_not_wait(gpu, other, view, dtype):
    a = BASE.astype(getattr(need("ml_dtypes"), dtype, dtype))
    x = VIEWS[view](a | gpu.dev)
    gpu.queue_compute()
    out = x | other.dev
    assert gpu.is_busy()
    assert other.address(out) == gpu.address(x)
    assert_same(out, VIEWS[view](a))


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_the_borrowers_stream_follows_the_lenders(gpu, other, dtype):
    x, written = gpu.put(BASE * 0), gpu.put(BASE)
    with gpu.new_stream(), other.new_stream():
        gpu.queue_compute()
        gpu.copy_later(x, written)
        assert np.array_equal(other.read(x | other.dev.with_options(dtype=dtype)), BASE)


def test_a_cast_is_complete_and_its_source_free(gpu, other):
    x, zeros = gpu.put(BASE), gpu.put(BASE * 0)
    with other.new_stream():
        other.queue_compute()
        out = x | other.dev.with_options(dtype="float16")
    gpu.copy_later(x, zeros)
    gpu.read(x)
    assert np.array_equal(other.read_elsewhere(out), BASE)


def test_what_dlpack_cannot_share_is_copied_on_the_gpu(gpu, other):
    x = gpu.put(BASE[0, 0])
    if gpu.library == "cupy":
        cases = [(x[::-1], BASE[0, 0, ::-1]), (gpu.cupy.broadcast_to(x[0], (2, 5)), [range(5)] * 2)]
    else:
        cases = [(x[0].expand(2, 5), [range(5)] * 2)]
    for view, expected in cases:
        gpu.queue_compute()
        out = view | other.dev
        with other.new_stream():
            assert np.array_equal(read(out), expected)
        assert other.address(out) != gpu.address(view)


@pytest.mark.standin
@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
@pytest.mark.parametrize("view", VIEWS)
def test_nothing_passes_through_the_host_or_waits_for_the_whole_gpu(gpu, other, view, dtype):
    arrays = [VIEWS[view](BASE.astype(name) | gpu.dev) for name in ("float32", "float64")]
    with other.new_stream(), logged() as log:
        gpu.queue_compute()
        arrays | other.dev.with_options(dtype=dtype)
    assert [entry for entry in log if entry.action == "copy" and entry.what != "gpu>gpu"] == []
    assert count(log, "wait") == count(log, "wait", "stream") == (dtype is not None)
