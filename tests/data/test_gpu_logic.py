"""The logic of the GPU paths, with the driver's side played by the host."""

import dataclasses

import numpy as np
import pytest
from support import assert_same, need

import mldevices as md
from mldevices.adaptors import packing, staging
from mldevices.adaptors.kinds import Request
from mldevices.adaptors.mover import mover_for
from mldevices.adaptors.routes import find_route


class LateLink(staging.Link):
    """Like a stream, it makes a copy only when something waits for it."""

    def __init__(self):
        self.queued, self.done = [], 0

    def staging(self, count, dtype):
        return np.full(count, 99, dtype)

    empty = staging

    def send(self, target, staged):
        self.queued.append((target, staged))

    receive = send

    def join(self, arrays):
        return np.concatenate(arrays)

    def mark(self):
        end = len(self.queued)

        class Event:
            @staticmethod
            def synchronize():
                for target, source in self.queued[self.done : end]:
                    target[...] = source
                self.done = max(self.done, end)

        return Event


@pytest.fixture
def arrays(monkeypatch):
    for name, size in (("SMALL", 128), ("PACK", 1024), ("STAGE", 256)):
        monkeypatch.setattr(packing, name, size)
    rng = np.random.default_rng(0)
    shapes = [(2, 3), (), (0, 2), (5,), (3, 1, 2)] * 20 + [(40, 25), (3, 200)]
    plain = [np.asarray(rng.random(shape, "float32")) for shape in shapes]
    return [*plain, plain[0].T, plain[4].transpose(2, 0, 1), plain[-1].T, plain[-1][:, ::2]]


def test_packs_hold_each_small_array_once():
    sizes = [packing.SMALL] * 300 + [packing.SMALL + 1, 0]
    packs, alone = packing.packs(sizes)
    assert [len(pack) for pack in packs] == [128, 128, 44]
    assert sorted(sum(packs, alone)) == list(range(302))
    assert packing.packs([8, 8]) == ([], [0, 1])
    assert not packing.enabled() or md.functional("gpu")


@pytest.mark.parametrize("packed", [False, True])
def test_staged_uploads_and_downloads(arrays, packed):
    up, down = LateLink(), LateLink()
    there = staging.upload(arrays, np.dtype("float16"), up, packed)
    back = staging.download(there, down)
    for original, *results in zip(arrays, there, back, strict=True):
        for result in results:
            assert_same(result, original.astype("float16"))
            assert result.flags.f_contiguous or not original.flags.f_contiguous
    assert (len(up.queued) < 50) == packed
    assert len(down.queued) < 50


@pytest.mark.parametrize("packed", [False, True])
def test_torchs_staged_uploads_and_downloads(arrays, packed):
    torch, cuda = need("torch"), need("mldevices.adaptors.libraries.torch.cuda")
    requests = []

    class HostLink(cuda.Link):
        def __init__(self):
            pass

        def staging(self, count, dtype):
            requests.append(count)
            return torch.full((count,), 99, dtype=dtype)

        def pinned(self, x):
            return x.clone()

        def is_pinned(self, x):
            return False

        def mark(self):
            return md.cpu_device()  # It has a `synchronize`.

    tensors = list(map(torch.from_numpy, arrays))
    there = cuda.upload(tensors, torch.device("cpu"), torch.float16, HostLink(), packed)
    assert bool(requests) == packed
    back = cuda.download(there, torch.float32, HostLink())
    assert len(requests) < 20
    for tensor, moved, home in zip(tensors, there, back, strict=True):
        assert torch.equal(home, tensor.half().float())
        assert moved.stride() == home.stride() == tensor.half().stride()
        assert moved.untyped_storage().nbytes() == moved.nbytes


@pytest.mark.parametrize("names", [("torch", "jax"), ("jax", "torch")])
def test_the_dlpack_route_shares_no_memory_with_an_immutable_array(names):
    need("torch"), need("jax")
    a = np.arange(64, dtype="float32").reshape(8, 8)
    source, target = (md.cpu_device(library=name) for name in names)
    for view in (lambda x: x, lambda x: x.T[1:, ::2]):
        x = view((a | source) * 1)
        route = find_route(mover_for(names[0]), x, x.dtype, Request(target))
        empty, y = dataclasses.replace(route, direct=True).run([x[:0], x])
        assert_same(empty, view(a)[:0])
        mutable, immutable = (x, y) if names[0] == "torch" else (y, x)
        mutable += 1
        assert_same(immutable, view(a))
