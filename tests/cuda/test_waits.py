"""How often a move waits and copies, counted in the stand-in's log."""

import numpy as np
import pytest
from support import need
from support.gpus import count, logged

import mldevices as md
from mldevices.adaptors.transfer import gpu as lead
from mldevices.adaptors.transfer import gpu as staging

pytestmark = [pytest.mark.standin, pytest.mark.usefixtures("packed")]
torch = need("torch")
MiB = 1 << 20


def six(length=600):
    dtypes = ["float32", "int64", "float16"] * 2
    return [(np.arange(length) % 99 + i).astype(dtype) for i, dtype in enumerate(dtypes)]


@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize(("length", "dtype"), [(600, None), (600, "float64"), (600_000, None)])
def test_an_upload_waits_once_and_for_compute_only_if_pinned(
    gpu, either_path, busy, pinned, length, dtype
):
    arrays = six(length)
    hosts = [gpu.host(a, pinned) for a in arrays]
    if busy:
        gpu.queue_compute()
    with logged() as log:
        out = hosts | gpu.dev.with_options(dtype=dtype)
    assert count(log, "wait") == 1
    assert gpu.is_busy() == (busy and not pinned)
    assert all(map(np.array_equal, map(gpu.read_elsewhere, out), arrays))


@pytest.mark.parametrize("library", [None, "numpy", "torch"])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_download_waits_once(gpu, either_path, library, dtype):
    there = list(map(gpu.put, six(600_000)[:3]))
    with logged() as log:
        out = there | md.cpu_device(library=library, dtype=dtype)
    assert count(log, "wait") == 1
    assert all(map(np.array_equal, out, six(600_000)[:3]))


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_small_move_stages_nothing(gpu, either_path, dtype):
    with logged() as log:
        there = list(map(gpu.host, six())) | gpu.dev
        gpu.queue_compute()
        back = there | md.cpu_device(dtype=dtype)
    assert {e.what for e in log if e.action == "copy"} == {"pageable>gpu", "gpu>pageable"}
    assert all(map(np.array_equal, back, six()))


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_loaders_batch_is_an_upload(gpu, prefetch, pinned):
    class Loader(list):
        pin_memory = pinned

    batches = Loader([gpu.host(a + i, pinned) for a in six()] for i in range(5))
    with logged() as log:
        for i, batch in enumerate(md.DeviceIterator(gpu.dev, batches, prefetch)):
            assert gpu.is_busy() or not i
            assert gpu.library in type(batch[0]).__module__
            gpu.queue_compute()
    assert count(log, "wait") == len(batches)


@pytest.mark.parametrize("side", [8, 256])
def test_a_pinned_channels_last_array_takes_one_copy(gpu, side):
    a = np.random.default_rng(0).random((4, side, side, 3), "float32").transpose(0, 3, 1, 2)
    x = gpu.host(a, pinned=True)
    for move in (gpu.dev, lambda x: next(iter([x]) | gpu.dev)):
        with logged() as log:
            out = move(x)
        work = [entry for entry in log if entry.action in ("copy", "kernel")]
        assert work == [("copy", "pinned>gpu", a.nbytes)]
        assert not count(log, "allocate", "pinned")
        back = np.asarray(out | gpu.home)
        assert (back.strides, back.tolist()) == (a.strides, a.tolist())


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize(("length", "leaves"), [(100, 1), (100, 20), (3 * MiB, 1)])
def test_a_pinned_source_is_sent_from_where_it_is(gpu, dtype, length, leaves):
    a = np.arange(length, dtype="float32") % 1000
    hosts = [gpu.host(a, pinned=True) for _ in range(leaves)]
    gpu.dev.empty_cache()
    with logged() as log:
        out = hosts | gpu.dev.with_options(dtype=dtype)
    assert not count(log, "allocate", "pinned")
    sent = [sum(e.size for e in log if e.what == way) for way in ("pinned>gpu", "pageable>gpu")]
    # A few small tensors are cast on the host, as `Tensor.to` casts them.
    is_cast_first = dtype and gpu.library == "torch" and (length, leaves) == (100, 1)
    assert sent == ([0, a.nbytes // 2] if is_cast_first else [a.nbytes * leaves, 0])
    assert np.array_equal(gpu.read(out[-1]), a)


def test_staging_is_bounded_and_freed(gpu):
    a = np.arange(130 * MiB // 4, dtype="int32")
    x = gpu.host(a)
    gpu.dev.empty_cache()
    with logged() as log:
        (there,) = iter([x]) | gpu.dev
        back = there | gpu.home
        gpu.dev.empty_cache()
    pinned, freed = (
        sum(e.size for e in log if (e.action, e.what) == (action, "pinned"))
        for action in ("allocate", "free")
    )
    assert 0 < pinned == freed <= 32 * MiB
    assert np.array_equal(back, a)


def test_small_arrays_share_a_copy_when_packed(gpu, packed):
    hosts = [gpu.host(np.full((1 + i % 3, 4), i, "float32")) for i in range(100)]
    with logged() as up:
        there = hosts | gpu.dev
    with logged() as down:
        there | gpu.home
    assert (count(up, "copy") < 10, count(up, "wait")) == (packed, 1)
    assert (count(down, "copy") < 10, count(down, "wait") == 1) == (packed, packed)


def test_only_torch_packs_unasked(gpu, monkeypatch):
    monkeypatch.delenv("MLDEVICES_PACKED")
    hosts = [gpu.host(np.full(4, i, "float32")) for i in range(100)]
    with logged() as log:
        hosts | gpu.dev
    assert (count(log, "copy") < 10) == (gpu.library == "torch")


def test_uploads_run_only_so_far_ahead_of_the_gpu(gpu, monkeypatch):
    monkeypatch.setattr(lead, "AHEAD", 4 * MiB)
    x, addresses = gpu.host(np.ones(MiB, "uint8")), set()
    gpu.dev.empty_cache()
    with gpu.new_stream():  # On a used one, what earlier tests dropped changes CuPy's choices.
        for _ in range(50):
            gpu.queue_compute()
            addresses.add(gpu.address(x | gpu.dev))
            assert gpu.is_busy()
    assert len(addresses) < 12


@pytest.mark.parametrize("gpu", ["cupy@cuda:0"], indirect=True)
def test_a_pack_of_tiny_arrays_may_outgrow_the_staging(gpu, monkeypatch):
    monkeypatch.setattr(staging, "STAGE", 4096)
    out = [np.full(1, i) for i in range(100)] | gpu.dev
    assert [gpu.read(x)[0] for x in out] == list(range(100))
