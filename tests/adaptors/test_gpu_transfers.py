"""The parts of the GPU paths that need no CUDA. tests/cuda runs the rest."""

import threading

import numpy as np
import pytest
from support import assert_same, need

import mldevices as md
from mldevices.adaptors.transfer import gpu
from mldevices.adaptors.transfer.mover import mover_for
from mldevices.adaptors.transfer.routes import find_route


def test_packs_hold_each_small_array_once():
    full = gpu.PACK // gpu.SMALL
    shapes = [(64, 1024)] * (2 * full + 3) + [(1, 1024)] * 13 + [(65, 1024), (0, 1024), (), (9,)]
    packs, alone = gpu.packs(shapes, [4 * int(np.prod(shape)) for shape in shapes])
    assert [len(pack) for pack in packs] == [full, full, gpu.FEWEST]
    assert sorted(sum(packs, alone)) == list(range(len(shapes)))
    assert gpu.packs([(2,), (2,)], [8, 8]) == ([], [0, 1])


def test_views_are_matched_within_one_storage(monkeypatch):
    """On Metal, a tensor's pointer is its storage's handle plus an offset."""
    torch = need("torch")
    weight, bias = torch.ones(64, 64), torch.full((8,), 2.0)
    handles = {weight.data_ptr(): 4096, bias.data_ptr(): 4096 + 512}
    pointer = torch.UntypedStorage.data_ptr

    def handle(storage):
        return handles.get(pointer(storage), pointer(storage))

    def data_ptr(x):
        return handle(x.untyped_storage()) + x.storage_offset() * x.itemsize

    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", handle)
    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    state = {"embed": weight, "head": weight.detach(), "bias": bias}
    out = state | md.cpu_device(dtype="float16")
    assert out["bias"].tolist() == [2] * 8
    out["embed"][0, 0] = 5
    assert out["head"][0, 0] == 5


@pytest.mark.parametrize(("spec", "allocated"), [("metal", 0), ("cpu", 1024)])
def test_only_the_callers_thread_touches_metal(monkeypatch, fresh, spec, allocated):
    torch = need("torch")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: allocated)
    threads = (threading.current_thread().name for _ in range(3))
    loader = md.DeviceIterator(md.as_device(spec, library="torch"), threads, prefetch=2)
    assert (loader.prefetch, list(loader)) == (0, [threading.current_thread().name] * 3)


@pytest.mark.parametrize("names", [("torch", "jax"), ("jax", "torch")])
def test_the_dlpack_route_shares_no_memory_with_an_immutable_array(names):
    need("torch"), need("jax")
    a = np.arange(64, dtype="float32").reshape(8, 8)
    source, target = (md.cpu_device(library=name) for name in names)
    for view in (lambda x: x, lambda x: x.T[1:, ::2]):
        x = view((a | source) * 1)
        route = find_route(mover_for(names[0]), x, target._target, None)
        empty, y = route.hand_over([x[:0], x])
        assert_same(empty, view(a)[:0])
        mutable, immutable = (x, y) if names[0] == "torch" else (y, x)
        mutable += 1
        assert_same(immutable, view(a))
