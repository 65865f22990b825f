"""Loaders, on every device."""

import threading

import numpy as np
import pytest
from support import computing_on, library_of, need, read

import mldevices as md


class Refilling:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        batch = {"x": np.zeros(4, "float32") | self.source, "labels": ["?"]}
        for i in range(6):
            with computing_on(batch["x"]):
                batch["x"] += 1
            batch["labels"][0] = str(i)
            yield batch


@pytest.mark.parametrize("prefetch", [None, 0, 1, 3])
def test_batches_arrive_in_order(dev, prefetch):
    batches = ({"x": np.full(3, i, "float32")} for i in range(7))
    loader = md.DeviceIterator(dev, batches, prefetch)
    wanted = prefetch or 0
    assert loader.prefetch == wanted or (need("torch").mps.is_available() and not loader.prefetch)
    out = list(loader)
    assert [read(b["x"])[0] for b in out] == list(range(7))
    assert md.get_device(out) == dev
    assert library_of(out[0]["x"]) == dev.adaptor.library


def test_a_refilled_buffer_gives_right_batches(source, dev):
    out = list(md.DeviceIterator(dev, Refilling(source), prefetch=2))
    assert [(read(b["x"])[0], b["labels"]) for b in out] == [(i + 1, [str(i)]) for i in range(6)]


def test_lazy_batches_are_usable_on_the_callers_thread(dev):
    def times(x, i):
        with computing_on(x):
            return x * i

    batches = (times(np.ones(3, "float32") | dev, i) for i in range(4))
    out = list(md.DeviceIterator(dev.with_options(dtype="float16"), batches, prefetch=2))
    assert [read(x)[0] for x in out] == [0, 1, 2, 3]


def test_a_hundred_epochs_leave_no_thread(dev):
    loader = md.DeviceIterator(dev, [np.ones(2, "float32")] * 3, prefetch=2)
    for _ in range(100):
        assert len(list(loader)) == 3
    assert not [t for t in threading.enumerate() if t.name.startswith("mldevices")]
