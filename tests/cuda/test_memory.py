"""What uploads keep while they run ahead of a busy GPU."""

import numpy as np
import pytest
from support import python
from support.gpus import count, logged

import mldevices as md

pytestmark = pytest.mark.standin
MiB = 1 << 20


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
def test_large_batches_reserve_a_few_batches_worth(gpu, non_blocking, pinned):
    x = gpu.host(np.ones(24 * MiB, "uint8"), pinned)
    gpu.dev.empty_cache()
    with logged() as log:
        for _ in md.DeviceIterator(gpu.dev.with_options(non_blocking=non_blocking), [x] * 60):
            gpu.queue_compute()
    for memory in ("gpu", "pinned"):
        assert sum(e.size for e in log if e[:2] == ("allocate", memory)) <= 6 * 24 * MiB
    if non_blocking and pinned:
        assert not count(log, "wait")


def test_small_uploads_take_few_streams_and_queries_and_keep_their_values(gpu):
    hosts = [gpu.host(np.full(64, i, "float32")) for i in range(1000)]
    seen = [gpu.put(np.zeros(64, "float32")) for _ in hosts]
    gpu.queue_compute()
    with logged() as log:
        for target, x in zip(seen, iter(hosts) | gpu.dev, strict=True):
            gpu.copy_later(target, x)
    assert gpu.is_busy()
    assert [gpu.read(x)[0] for x in seen] == list(range(1000))
    if gpu.library == "cupy":
        assert count(log, "create", "stream") <= 10
        assert count(log, "query") <= 12 * len(hosts)


@pytest.mark.parametrize("gpu", ["cupy@cuda:0"], indirect=True)
@pytest.mark.parametrize("freed_by", ["empty_cache", "the next uploads"])
def test_cupys_pool_gets_all_of_them_back(gpu, freed_by):
    pool, x = gpu.cupy.get_default_memory_pool(), np.ones(64)
    gpu.dev.empty_cache()
    before = pool.used_bytes()
    gpu.queue_compute()
    for _ in range(50):
        x | gpu.dev
    if freed_by == "empty_cache":
        gpu.dev.empty_cache()
    else:
        for _ in range(2):
            gpu.dev.synchronize()
            x | gpu.dev
    assert pool.used_bytes() == before


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_batches_are_prefetched_to_torch_under_the_drivers_pool(library):
    python(
        f"""
        import cuda_standin, cupy, numpy as np, torch, mldevices as md
        cuda_standin.install_kernels()
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        make = cupy.asarray if {library == "cupy"} else torch.from_numpy
        batches = [make(np.full(4, i, "float32")) for i in range(6)]
        seen = [torch.empty(4, device="cuda") for _ in batches]
        cuda_standin.queue_compute(0)
        dev = md.as_device("cuda:0", library="torch")
        for target, x in zip(seen, md.DeviceIterator(dev, batches, prefetch=2)):
            target.copy_(x)
        assert [x.cpu()[0] for x in seen] == list(range(6))
        """,
        env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    )


@pytest.mark.parametrize("gpu", ["cupy@cuda:0"], indirect=True)
def test_emptying_the_cache_gives_a_users_pool_nothing_that_is_still_read(gpu):
    seen = [gpu.put(np.zeros(64)) for _ in range(60)]
    pool = gpu.cupy.cuda.MemoryPool()
    gpu.dev.empty_cache()  # Later there is nothing to free, which would wait for the GPU.
    with gpu.cupy.cuda.using_allocator(pool.malloc):
        for i, target in enumerate(seen):
            gpu.queue_compute()
            gpu.copy_later(target, np.full(64, i, "float64") | gpu.dev)
            if i == 29:
                gpu.dev.empty_cache()
    assert [gpu.read(x)[0] for x in seen] == list(range(60))
    gpu.dev.empty_cache()


@pytest.mark.parametrize("gpu", ["cupy@cuda:0"], indirect=True)
def test_the_staging_of_small_uploads_is_bounded(gpu):
    x, dev = np.ones(MiB // 2, "uint8"), gpu.dev.with_options(non_blocking=True)
    gpu.dev.empty_cache()
    with logged() as log:
        for _ in range(400):
            x | dev
    assert sum(e.size for e in log if e[:2] == ("allocate", "pinned")) <= 80 * MiB
