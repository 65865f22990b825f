"""A result is complete on any stream, its source is free, and no memory is reused early."""

import numpy as np
import pytest
from support import GPU_TARGETS, assert_same, device_or_skip, need
from support.gpus import Torch
from support.private import NAMES, hidden

import mldevices as md
from mldevices.adaptors.transfer import gpu as packing
from mldevices.adaptors.transfer import gpu as staging

pytestmark = pytest.mark.usefixtures("packed")


@pytest.fixture
def arrays(monkeypatch):
    """Arrays of many layouts, and limits so small that they take every way, many times over."""
    for name, size in (("STAGE", 1024), ("PIECE", 512), ("DIRECT", 128)):
        monkeypatch.setattr(staging, name, size)
    for name, size in (("SMALL", 64), ("PACK", 256), ("FEWEST", 8)):
        monkeypatch.setattr(packing, name, size)
    rng = np.random.default_rng(0)
    shapes = [(2, 3), (), (0, 2), (5,), (1, 3), (3, 1, 2)] * 20 + [(40, 25), (3, 200), (4, 5, 60)]
    plain = [np.asarray(rng.random(shape, "float32")) for shape in shapes]
    turned = [plain[0].T, plain[5].transpose(2, 0, 1), plain[-2].T, plain[-1].transpose(1, 2, 0)]
    return [*plain, *(a.copy(order="K") for a in turned)]


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_upload_is_complete_and_its_source_free(gpu, arrays, busy, pinned, dtype):
    hosts = [gpu.host(a, pinned and a.size > 0) for a in arrays]
    if busy:
        gpu.queue_compute()
    out = hosts | gpu.dev.with_options(dtype=dtype)
    for x in hosts:
        x[...] = 0
    with gpu.new_stream():
        for x, a in zip(out, arrays, strict=True):
            assert_same(x, a.astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_download_follows_queued_work_and_keeps_the_layout(gpu, arrays, dtype):
    there, written = arrays | gpu.dev, gpu.put(arrays[0] + 1)
    gpu.queue_compute()
    gpu.copy_later(there[0], written)
    gapped = there[-5][:, ::2, 1:]
    back = [*there, gapped[::1]] | md.cpu_device(dtype=dtype)
    for x, a in zip(back, [arrays[0] + 1, *arrays[1:], arrays[-5][:, ::2, 1:]], strict=True):
        assert_same(x, a.astype(dtype))
    for x, a in zip(back[-5:-1], arrays[-4:], strict=True):
        assert np.argsort(np.asarray(x).strides).tolist()[0] == np.argsort(a.strides).tolist()[0]


def test_a_large_array_with_gaps_passes_both_ways(gpu, arrays):
    a = arrays[-5][:, ::2, 1:]
    for pinned in (False, True):
        assert_same(gpu.host(arrays[-5], pinned)[:, ::2, 1:] | gpu.dev, a)
    assert_same(gpu.put(arrays[-5])[:, ::2, 1:] | gpu.home, a)


def test_every_dtype_passes_in_bulk(gpu):
    names = "bool uint8 int16 uint16 uint32 uint64 float16 float64 complex64 complex128".split()
    dtypes = [*map(np.dtype, names), np.dtype(need("ml_dtypes").bfloat16)]
    arrays = [np.arange(i, 2 * i + 3).astype(dtype) for dtype in dtypes for i in range(20)]
    there = arrays | gpu.dev
    for x, back, a in zip(there, there | md.cpu_device(library="numpy"), arrays, strict=True):
        assert_same(x, a)
        assert_same(back, a)


def test_an_upload_overtakes_queued_compute(gpu):
    a = np.arange(2**20, dtype="float32")
    hosts = [gpu.host(a[:100]), gpu.host(a)]
    for _ in range(2):  # The first time, pinning and loading kernels may wait.
        gpu.dev.synchronize()
        gpu.queue_compute()
        out = hosts | gpu.dev
    assert gpu.is_busy()
    assert np.array_equal(gpu.read_elsewhere(out[1]), a)


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(("length", "leaves"), [(8, 1), (8, 20), (1 << 19, 1)])
def test_an_upload_follows_a_download_that_still_writes_its_source(non_blocking, length, leaves):
    torch = need("torch")
    with Torch("cuda:0") as gpu:
        values = np.random.default_rng(length + leaves + non_blocking).random(length, "float32")
        there = gpu.put(values)
        gpu.queue_compute()
        hosts = [*(torch.ones(8) for _ in range(leaves - 1)), there.to("cpu", non_blocking=True)]
        assert_same(gpu.dev(hosts, non_blocking=non_blocking)[-1], values)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("leaves", [1, 20])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_dropped_batch_stays_until_its_kernels_have_run(gpu, prefetch, leaves, own_stream):
    batches = [[gpu.host(np.full(256, i, "float32")) for _ in range(leaves)] for i in range(12)]
    seen = [gpu.put(np.zeros(256, "float32")) for _ in batches]

    def loop():
        gpu.queue_compute()
        for target, batch in zip(seen, md.DeviceIterator(gpu.dev, batches, prefetch), strict=True):
            gpu.copy_later(target, batch[-1])
        return [gpu.read(x).mean() for x in seen]

    if own_stream:
        with gpu.new_stream():
            assert loop() == list(range(12))
    else:
        assert loop() == list(range(12))


def test_an_upload_does_not_take_memory_that_queued_work_still_reads(gpu):
    ones, seen = (gpu.put(np.full(256, i, "float32")) for i in (1, 0))
    gpu.queue_compute()
    gpu.copy_later(seen, ones)
    del ones
    out = [gpu.host(np.full(256, 2, "float32")) | gpu.dev for _ in range(4)]
    assert (gpu.read(seen).mean(), gpu.read(out[0]).mean()) == (1, 2)


@pytest.mark.skipif("torch@cuda:1" not in GPU_TARGETS, reason="it needs two GPUs")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_move_between_gpus_follows_queued_work_and_is_complete(gpu, dtype):
    other = device_or_skip(f"{gpu.library}@cuda:{1 - gpu.index}")
    x, ones, twos = (gpu.put(np.full(64, i, "float32")) for i in range(3))
    gpu.queue_compute()
    gpu.copy_later(x, ones)
    out = x | other.with_options(dtype=dtype)
    with gpu.new_stream():
        gpu.copy_later(x, twos)
        gpu.read(x)
    with type(gpu)(str(other)) as there:
        assert there.read_elsewhere(out).tolist() == [1] * 64


def test_a_move_inside_a_move_does_not_cut_it_short(gpu):
    torch = need("torch")

    class Nosy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to:
                inner.append(np.ones(3, "float32") | gpu.dev)
            return super().__torch_function__(func, types, args, kwargs)

    inner, dev = [], gpu.dev.with_options(library=None)
    out = [torch.ones(3), torch.ones(3).as_subclass(Nosy)] | dev
    with torch.cuda.stream(torch.cuda.Stream()):
        assert [x.tolist() for x in out] == [[1, 1, 1]] * 2
    assert gpu.read_elsewhere(inner[0]).tolist() == [1, 1, 1]


@pytest.mark.parametrize("shape", [(2, 1, 4, 5), (2, 3, 1, 1)])
def test_a_download_arrives_before_it_is_given_a_memory_format(gpu, shape):
    a = np.random.default_rng(0).random(shape, "float32")
    home = md.cpu_device(library="torch", memory_format="channels_last")
    assert_same((gpu.put(a) + 1) | home, a + 1)  # No freed host memory has these values.


@pytest.mark.skipif("torch@cuda:1" not in GPU_TARGETS, reason="it needs two GPUs")
def test_a_dense_copy_stays_until_it_has_reached_the_other_gpu(gpu):
    torch = need("torch")

    class Nosy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to:
                with type(gpu)(str(gpu.dev)):
                    gpu.read(gpu.put(np.zeros(64, "float32")))
            return super().__torch_function__(func, types, args, kwargs)

    batch = [gpu.put(np.ones(128, "float32"))[::2], torch.ones(3).as_subclass(Nosy)]
    assert_same((batch | md.as_device(f"cuda:{1 - gpu.index}"))[0], np.ones(64, "float32"))


@pytest.mark.parametrize("name", [n for n in NAMES["torch"] if ":_C._" in n or "_ad." in n])
def test_a_busy_gpu_is_fed_without_a_private_name(name):
    cuda, values = need("torch").cuda, np.arange(1 << 19, dtype="float32")
    with Torch("cuda:0") as gpu, hidden("torch", name):
        hosts = [gpu.host(values, True), gpu.host(values[:9], False)]
        gpu.queue_compute()
        there = hosts | gpu.dev
        assert cuda.current_stream() == cuda.default_stream()
        assert np.array_equal(gpu.read_elsewhere(there[0]), values)
        gpu.dev.empty_cache()
