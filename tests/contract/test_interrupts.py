"""Ctrl-C at any moment: it is raised, nothing hangs and nothing is lost."""

import itertools
import threading
from functools import partial

import numpy as np
import pytest
from support import HOME, PLUGINS, need, read
from support.signals import interrupt

import mldevices as md

pytestmark = [
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.skipif(bool(PLUGINS), reason="a plug-in's own threads may not survive Ctrl-C"),
]


@pytest.mark.slow
def test_uploads_and_downloads(dev):
    data = {"small": [np.full(3, i, "float32") for i in range(4)], "big": np.ones(1 << 19, "f4")}
    half = dev.with_options(dtype="float16")
    there = data | half
    interrupt(partial(half, data), 250)
    interrupt(partial(HOME.with_options(dtype="float32"), there), 250)
    if str(dev).startswith("cuda") and dev.adaptor.library == "torch":
        cuda = need("torch").cuda
        assert cuda.current_stream(dev.index) == cuda.default_stream(dev.index)
    for tree in (data, there, data | half, there | HOME):
        assert [read(x)[0] for x in tree["small"]] == [0, 1, 2, 3]
        assert read(tree["big"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
def test_loading(dev, prefetch):
    # The loader and the loop are all C, so that only our code could drop a batch.
    source = map(np.array, map(np.float32, itertools.count()))
    got = []
    with md.DeviceIterator(dev.with_options(dtype="float32"), source, prefetch) as piped:
        interrupt(lambda: got.extend(itertools.islice(piped, 3)), 250)
        got.append(next(piped))
    assert [read(x).item() for x in got] == list(range(len(got)))
    for thread in threading.enumerate():
        if thread.name.startswith("mldevices"):
            thread.join(20)
            assert not thread.is_alive()
