"""A move that fails leaves no copy running, and hides no fault of the GPU's."""

import numpy as np
import pytest
from support import need
from support.gpus import count, logged

import mldevices as md

torch = need("torch")


@pytest.mark.standin
def test_an_interrupted_move_waits_for_the_copies_it_started(gpu, either_path):
    class Interrupting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.to, torch.Tensor.detach):
                raise KeyboardInterrupt
            return super().__torch_function__(func, types, args, kwargs)

    batch = [gpu.host(np.ones(9, "float32"), True), torch.arange(2).as_subclass(Interrupting)]
    with logged() as log, pytest.raises(KeyboardInterrupt):
        batch | gpu.dev
    assert [entry.action for entry in log if entry.action in ("copy", "wait")] == ["copy", "wait"]


def test_a_fault_that_shows_in_the_wait_is_raised(monkeypatch, either_path):
    def faulty(stream):
        wait(stream)
        raise RuntimeError("CUDA error: device-side assert triggered")

    wait = torch.cuda.Stream.synchronize
    monkeypatch.setattr(torch.cuda.Stream, "synchronize", faulty)
    with pytest.raises(md.DeviceError, match="device-side assert"):
        [torch.ones(2)] | md.as_device("cuda:0")


def test_synchronize_waits_for_queued_work(gpu):
    with gpu.new_stream():
        gpu.queue_compute()
        gpu.dev.synchronize()
        assert not gpu.is_busy()


@pytest.mark.standin
def test_synchronize_asks_each_library(gpu):
    need("cupy")
    with logged() as log:
        gpu.dev.synchronize()
    assert count(log, "wait", "device") == 2
