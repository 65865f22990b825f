"""``non_blocking=True``: the caller's stream waits for an upload, and the host doesn't."""

import gc
import weakref

import numpy as np
import pytest
from support import GPU_TARGETS, assert_same, need
from support.gpus import CuPy, count, logged

import mldevices as md
from mldevices.adaptors.transfer import gpu as staging

torch = need("torch")
SIZES = {"tiny": (8, 2), "small": (50_000, 2), "packed": (64, 20), "large": (1 << 20, 2)}


@pytest.fixture(params=SIZES)
def arrays(request):
    length, leaves = SIZES[request.param]
    return [(np.arange(length, dtype="float32") + i) % 999 for i in range(leaves)]


@pytest.fixture
def strictly():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_stream_sees_the_values_of_dropped_sources(gpu, packed, arrays, busy, pinned, dtype):
    hosts = [gpu.host(a, pinned) for a in arrays]
    with gpu.new_stream():
        if busy:
            gpu.queue_compute()
        out = hosts | gpu.dev.with_options(non_blocking=True, dtype=dtype)
        for x in () if pinned else hosts:
            x[...] = 0
        hosts.clear()
        later = [gpu.host(a * 0, pinned) for a in arrays] | gpu.dev.with_options(non_blocking=True)
        for x, zeros, a in zip(out, later, arrays, strict=True):
            assert_same(x, a.astype(dtype))
            assert_same(zeros, a * 0)


@pytest.mark.standin
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_the_host_does_not_wait(gpu, either_path, packed, arrays, busy, pinned, dtype):
    hosts = [gpu.host(a, pinned) for a in arrays]
    if busy:
        gpu.queue_compute()
    with logged() as log:
        hosts | gpu.dev.with_options(non_blocking=True, dtype=dtype)
    assert not count(log, "wait")


@pytest.mark.standin
@pytest.mark.parametrize("pinned", [False, True])
def test_a_large_copy_overlaps_queued_work(gpu, pinned):
    a = np.arange(1 << 20, dtype="float32")
    gpu.queue_compute()
    out = gpu.host(a, pinned) | gpu.dev.with_options(non_blocking=True)
    a[:1] | gpu.dev  # This waits for the side stream alone.
    assert np.array_equal(gpu.read_elsewhere(out), a)
    assert gpu.is_busy()


def test_a_source_that_outgrows_its_staging_arrives(gpu, monkeypatch):
    for name, size in (("STAGE", 1024), ("PIECE", 512), ("DIRECT", 128), ("ASYNC", 64)):
        monkeypatch.setattr(staging, name, size)
    a, dev = np.arange(4000, dtype="float32"), gpu.dev.with_options(non_blocking=True)
    gpu.queue_compute()
    out = [gpu.host(a + i) | dev for i in range(3)]
    assert all(np.array_equal(gpu.read(x), a + i) for i, x in enumerate(out))


@pytest.mark.skipif("cupy@cuda:0" not in GPU_TARGETS, reason="it needs CuPy")
def test_torch_keeps_the_pinned_memory_of_another_library(arrays):
    cupy = CuPy("cuda:0")
    with cupy:
        cupy.queue_compute()
        dev = md.as_device("cuda:0", library="torch", non_blocking=True)
        out = [cupy.host(a, pinned=True) for a in arrays] | dev
        gc.collect(0)
        reused = [cupy.host(a * 0, pinned=True) for a in arrays]
    for x, a, _ in zip(out, arrays, reused, strict=True):
        assert_same(x, a)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("pinned", [False, True])
def test_it_passes_the_sync_debug_mode(strictly, arrays, prefetch, pinned):
    class Image(torch.Tensor):
        pass

    dev = md.as_device("cuda:0", non_blocking=True)
    hosts = [torch.tensor(a).pin_memory() if pinned else torch.tensor(a) for a in arrays]
    batch = [*hosts, torch.ones(2).as_subclass(Image), arrays[0]]
    assert md.get_device(list(md.DeviceIterator(dev, [batch] * 3, prefetch))) == dev
    assert md.get_device(torch.nn.Linear(2, 2) | dev) == dev
    if "torch@cuda:1" in GPU_TARGETS:
        hosts | dev | md.as_device("cuda:1", non_blocking=True)
    with pytest.raises(md.DeviceError, match="synchronizing"):
        hosts | md.as_device("cuda:0")


def test_a_move_to_the_host_still_waits(gpu, arrays):
    gpu.queue_compute()
    there = arrays | gpu.dev.with_options(non_blocking=True)
    back = there | md.cpu_device(non_blocking=True)
    assert all(map(np.array_equal, back, arrays))


def test_a_prefetched_loader_may_refill_a_pinned_buffer(gpu):
    def batches():
        for i in range(8):
            buffer[...] = i
            yield buffer

    buffer = gpu.host(np.zeros(8, "float32"), pinned=True)
    gpu.queue_compute()
    out = list(md.DeviceIterator(gpu.dev.with_options(non_blocking=True), batches(), prefetch=2))
    assert [gpu.read(x)[0] for x in out] == list(range(8))


@pytest.mark.skipif("cupy@cuda:0" not in GPU_TARGETS, reason="it needs CuPy")
@pytest.mark.parametrize("dtype", [None, "float32"])
@pytest.mark.parametrize("wrap", [torch.Tensor.detach, torch.Tensor.requires_grad_])
def test_a_dropped_tensor_over_such_memory_is_kept_too(either_path, arrays, dtype, wrap):
    dev = md.as_device("cuda:0", non_blocking=True, dtype=dtype)
    with CuPy("cuda:0") as cupy:
        cupy.queue_compute()
        out = [wrap(torch.from_numpy(cupy.host(a, pinned=True))) for a in arrays] | dev
        gc.collect(0)
        reused = [cupy.host(a * 0, pinned=True) for a in arrays]
    for x, a, _ in zip(out, arrays, reused, strict=True):
        assert_same(x, a)


def test_small_sources_are_not_kept_for_long():
    dev, sources = md.as_device("cuda:0", non_blocking=True), []
    for _ in range(200):
        x = torch.ones(4).pin_memory()
        sources.append(weakref.ref(x.untyped_storage()))
        (x | dev).cpu()
    del x
    assert sum(source() is not None for source in sources) <= 64
    dev.synchronize(), dev.empty_cache(), dev.synchronize(), dev.empty_cache()
    assert not any(source() is not None for source in sources)
