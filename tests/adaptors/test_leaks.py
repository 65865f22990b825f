"""A move keeps no array, class or thread alive."""

import gc
import weakref

import numpy as np
import pytest
from support import need, python

import mldevices as md


class Link:
    def __init__(self, rest):
        self.rest = rest


def test_caches_keep_no_array_and_no_passing_class(dev):
    array = np.ones(2, "float32")
    cls = type("Passing", (Link,), {"table": array})
    for options in ({}, {"skip": lambda path, leaf: False}, {"scalars": (complex,)}):
        out = cls(array) | dev.with_options(dtype="float16", **options)
    md.get_device(out), md.describe(out)
    refs = [weakref.ref(x) for x in (array, cls, out.rest)]
    del array, cls, out
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


@pytest.mark.slow
def test_many_moves_and_epochs_leave_memory_and_threads_flat(opencl):
    need("psutil")
    python("""
        import mldevices as md, numpy as np, psutil
        dev, home, me = md.as_device("opencl"), md.cpu_device(), psutil.Process()
        batch = {"x": np.ones(1024, "float32"), "y": [np.arange(4)]}

        def work(moves, epochs):
            for _ in range(moves // 2):
                batch | dev | home
            loader = md.DeviceIterator(dev, [batch] * 3)
            for _ in range(epochs):
                assert len(list(loader)) == 3
            return me.memory_info().rss, me.num_threads()

        # PoCL's device memory is part of this process, so the figure covers it too.
        (before, threads_before), (after, threads_after) = work(5000, 50), work(100_000, 1000)
        assert after - before < 4 << 20, after - before
        assert threads_after <= threads_before + 1
    """)


def test_nothing_waits_for_the_garbage_collector(dev, either_path):
    dev = dev.with_options(dtype="float16")
    [np.ones(2, "float32")] | dev  # Imports make garbage of their own.
    gc.disable()
    try:
        source = {"x": [np.ones(2, "float32")]}
        out = source | dev
        md.describe(out)
        refs = [weakref.ref(x["x"][0]) for x in (source, out)]
        del source, out
        alive = [ref() is not None for ref in refs]
    finally:
        gc.enable()
    assert alive == [False, False]
