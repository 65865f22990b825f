"""Moves while a CUDA graph is captured."""

import threading

import numpy as np
import pytest
from support import need

import mldevices as md

torch = need("torch")


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize(("length", "leaves"), [(4, 1), (4, 20), (1 << 19, 1)])
def test_a_pinned_upload_is_captured(either_path, non_blocking, dtype, length, leaves):
    dev = md.as_device("cuda:0", dtype=dtype, non_blocking=non_blocking)
    hosts = [torch.zeros(length).pin_memory() for _ in range(leaves)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        there = hosts | dev
    for value in (1, 2):
        hosts[-1].fill_(value)
        graph.replay()
        assert set(there[-1].cpu().tolist()) == {value}


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("length", [4, 1 << 19])
@pytest.mark.parametrize("options", [{}, {"non_blocking": True}, {"dtype": "float32"}])
def test_what_cannot_be_captured_is_refused_and_spoils_nothing(either_path, way, length, options):
    dev = md.as_device("cuda:0")
    x, to = (torch.ones(length), dev) if way == "up" else (torch.ones(length) | dev, "cpu")
    pinned, graph = torch.full((2,), 3.0).pin_memory(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(md.DeviceError, match=r"x\['a'\] can't .*graph is captured"):
            {"a": x} | md.as_device(to, **options)
        there = pinned | dev
    graph.replay()
    assert there.cpu().tolist() == [3, 3]


def test_cupy_refuses_an_upload_and_spoils_nothing():
    cupy = need("cupy")
    source, target = cupy.asarray(np.ones(2)), cupy.asarray(np.zeros(2))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(md.DeviceError, match="graph is captured"):
            np.ones(2) | md.as_device("cuda:0", library="cupy")
        target.data.copy_from_device_async(source.data, source.nbytes)
        stream.end_capture().launch()
        assert target.get().tolist() == [1, 1]


def test_a_prefetching_thread_runs_beside_a_thread_local_capture():
    def batches():
        yield torch.zeros(2)
        capturing.wait(60)
        yield torch.ones(2)
        moved.set()

    capturing, moved = threading.Event(), threading.Event()
    dev, pinned = md.as_device("cuda:0"), torch.ones(2).pin_memory()
    with md.DeviceIterator(dev, batches(), prefetch=2) as loader:
        next(loader)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            capturing.set()
            assert moved.wait(60)
            there = pinned | dev
        graph.replay()
        assert next(loader).cpu().tolist() == there.cpu().tolist() == [1, 1]
