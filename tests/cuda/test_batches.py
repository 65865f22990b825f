"""A few tensors of mixed dtypes, which go to and from a GPU without being sorted."""

import numpy as np
import pytest
from support import GPU_TARGETS, need
from support.gpus import Torch, count, logged

import mldevices as md

torch = need("torch")


@pytest.fixture
def gpu():
    with Torch("cuda:0") as gpu:
        yield gpu


# With these, a blocking `to` waits for nothing, or queues a kernel after its wait.
ODD = {
    "turned, with gaps": lambda: torch.rand(2, 3, 8).permute(2, 0, 1)[::2],
    "an empty slice": lambda: torch.rand(4)[:0],
    "already there": lambda: torch.rand(4).cuda(),
}


@pytest.mark.parametrize("kind", ODD)
def test_a_batch_is_complete_whatever_comes_last(gpu, kind):
    first, last = torch.arange(9).pin_memory(), ODD[kind]()
    values = [x.cpu().clone() for x in (first, last)]
    out = [first, last] | gpu.dev
    assert not gpu.is_busy()
    first.zero_()
    with gpu.new_stream():
        assert all(torch.equal(x.cpu(), y) for x, y in zip(out, values, strict=True))


@pytest.mark.skipif("torch@cuda:1" not in GPU_TARGETS, reason="it needs two GPUs")
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("length", [4, 30_000, 1 << 19])
def test_a_batch_may_come_from_several_places(gpu, busy, non_blocking, length):
    a = np.arange(length, dtype="float32")
    batch = [torch.tensor(a + i).to(place) for i, place in enumerate(["cpu", "cuda:1", "cuda:0"])]
    if busy:
        gpu.queue_compute()
    up = batch | gpu.dev.with_options(non_blocking=non_blocking)
    down = batch[::-1] | gpu.home
    assert (md.get_device(up), md.get_device(down)) == (gpu.dev, gpu.home)
    assert up[2] is batch[2] and down[2] is batch[0]
    for i in range(3):
        assert np.array_equal(gpu.read(up[i]), a + i) and np.array_equal(down[2 - i], a + i)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_what_shares_memory_still_does(gpu, non_blocking):
    a = np.zeros(4, "float32")
    x, labels = torch.zeros(4), torch.arange(4)
    dev = gpu.dev.with_options(non_blocking=non_blocking)
    for batch in [x, labels, x[:2]], [torch.from_numpy(a), labels, torch.from_numpy(a)]:
        there = batch | dev
        for moved in there, there | gpu.home:
            moved[0].copy_(torch.ones(4))
            assert set(moved[2].tolist()) == {1}


@pytest.mark.standin
def test_an_interrupted_batch_waits_for_the_copies_it_started(gpu):
    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.to, torch.Tensor.cuda) and args[0] is batch[1]:
                raise KeyboardInterrupt
            return func(*args, **kwargs or {})

    batch = [torch.ones(9).pin_memory(), torch.arange(2)]
    with logged() as log, pytest.raises(KeyboardInterrupt), Interrupting():
        batch | gpu.dev
    assert (count(log, "copy"), gpu.is_busy()) == (1, False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", ["jit", "fx"])
def test_a_traced_move_still_waits_when_it_is_run(gpu, tracer):
    def send(x, y):
        return (x, y) | gpu.dev

    batch = torch.ones(2).pin_memory(), torch.arange(2).pin_memory()
    if tracer == "jit":
        program = torch.jit.trace(send, batch, check_trace=False)
    else:
        program = need("torch.fx.experimental.proxy_tensor").make_fx(send)(*batch)
    out = program(*batch)
    for x in batch:
        x.zero_()
    assert [x.tolist() for x in out] == [[1, 1], [0, 1]]
