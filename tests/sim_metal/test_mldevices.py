"""What mldevices does on Metal and nowhere else."""

import threading

import numpy as np
import pytest
import torch
from support import models, need
from support.models import SEEDS, looks, step

import mldevices as md
from mldevices.testing import simulate


@pytest.fixture
def dev():
    return md.gpu_device()


def test_it_is_found_and_has_the_chips_name(dev):
    assert (dev, dev.name, dev.memory_info().total) == (md.MetalDevice(), "Apple M2", 1 << 30)
    assert not md.functional("cuda") and not dev.supports("float64")


@pytest.mark.parametrize("size", [2 << 30, 1 << 40])
@pytest.mark.parametrize(
    "make", [list, lambda xs: torch.nn.ParameterList(xs).requires_grad_(False)]
)
def test_too_much_is_the_usual_error(dev, make, size):
    huge = torch.empty(size // 4, device="meta")
    huge = torch.zeros(1).expand(huge.shape) if size > 1 << 32 else torch.empty(huge.shape)
    source = make([torch.ones(1), huge])
    with pytest.raises(md.DeviceError, match=r"metal:0 is out of memory.*Free memory there"):
        source | dev
    assert all(x.is_cpu for x in source)


def test_a_loader_that_refills_its_labels(dev):
    def refill():
        labels = [0]
        for labels[0] in range(3):
            threads.add(threading.current_thread())
            yield torch.ones(1), labels

    threads = set()
    batches = list(md.DeviceIterator(dev, refill(), prefetch=2))
    assert [(x.is_mps, labels) for x, labels in batches] == [(True, [i]) for i in range(3)]
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("form", ["csr", "csc", "bsr", "dia"])
def test_scipys_formats_arrive_as_the_one_that_metal_has(dev, form):
    matrix = need("scipy.sparse").eye_array(3, format=form, dtype="float32")
    x = matrix | dev
    assert x.layout == torch.sparse_coo
    assert torch.sparse.mm(x, torch.ones(3, 1, device=dev)).tolist() == [[1]] * 3
    assert (x | md.cpu_device(library="numpy")).format == form


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_is_refused_only_if_metal_cannot_use_it(dev, dtype):
    x = torch.ones(2).to(dtype)
    try:
        expected = x.to("mps").float()
    except TypeError:
        with pytest.raises(md.DeviceError, match="cannot hold on metal"):
            x | dev
    else:
        assert (x | dev).float().equal(expected)


def test_float64_comes_home_from_a_gpu_that_has_none(dev):
    x = torch.tensor([0.1]) | dev
    for library in ("torch", "numpy"):
        assert (x | md.cpu_device(dtype="float64", library=library)).tolist() == x.tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_model_in_float64_arrives_as_one_that_was_cast_first(dev, seed):
    def make():
        net = models.model(seed, seed % 2, ties=("object", "data", "attribute"))
        pair = (net, torch.optim.Adam(p for p in net.parameters() if not is_lazy(p)))
        pair | md.cpu_device(dtype="float64", skip="kept")
        step(*pair)
        return pair

    is_lazy = torch.nn.parameter.is_lazy
    with pytest.warns(md.DeviceWarning, match="become float32"):
        ours = make() | dev
    cast = make() | md.cpu_device(dtype="float32") | dev
    assert looks(ours) == looks(cast)
    assert step(*ours) == step(*cast)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_model_that_was_there_returns_in_float64(dev, seed):
    def trip(*stops):
        net = models.model(seed, overrides=True, ties=("object", "data", "attribute"))
        step(net)
        for stop in stops:
            net | stop
        return looks(net)

    wide = md.cpu_device(dtype="float64")
    assert trip(dev, wide) == trip(wide)


@pytest.mark.parametrize("make", [torch.Tensor.requires_grad_, torch.nn.Parameter])
def test_gradients_pass_between_float64_and_metal(dev, make):
    wide, narrow = md.cpu_device(dtype="float64"), dev.with_options(dtype="float32")
    for start, end in ((wide, narrow), (narrow, wide)):
        x = make(torch.ones(2) | start)
        (x | end).square().sum().backward()
        assert (x.grad.tolist(), x.grad.dtype, x.grad.device) == ([2, 2], x.dtype, x.device)


def test_a_compiled_move_returns_in_float64(dev):
    wide = md.cpu_device(dtype="float64")
    move = torch.compile(lambda x: [x + 1] | wide, backend="eager", fullgraph=True)
    (y,) = move(torch.ones(1, device=dev))
    assert (y.item(), y.dtype) == (2, torch.float64)


def test_simulate_records_it(dev):
    with simulate(memory="1KiB") as record:
        (np.ones(4, "float32") | md.gpu_device()).sum().item()
        with pytest.raises(RuntimeError, match="MPS backend out of memory"):
            torch.empty(999, device=dev)
    assert [len(record.transfers), [wait.what for wait in record.waits]] == [1, ["item"]]
    with simulate(like="metal"):
        assert md.gpu_device() == dev
