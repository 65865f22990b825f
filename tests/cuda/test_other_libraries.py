"""Arrays on a GPU that are known only by DLPack."""

import sys
import types

import numpy as np
import pytest
from support import HOME, assert_same, need
from support.gpus import count, logged

import mldevices as md

A = np.arange(6, dtype="float32").reshape(2, 3)


class Array:
    """Like Warp's, it has only the first version of DLPack."""

    __module__ = "dlpack_only"

    def __init__(self, lender):
        self._inner = need("cupy").from_dlpack(lender)
        self.dtype, self.shape = self._inner.dtype, self._inner.shape

    def __dlpack__(self, stream=None):
        with self._inner.device:
            return self._inner.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self._inner.__dlpack_device__()


@pytest.fixture
def foreign(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "dlpack_only", types.SimpleNamespace(from_dlpack=Array))
    return Array(gpu.put(A))


def test_it_has_a_device_that_numpy_data_can_be_sent_to(gpu, foreign):
    dev = md.get_device(foreign)
    assert dev == gpu.dev
    assert_same(((A + 1) | dev)._inner, A + 1)
    assert_same(foreign | HOME, A)
    assert_same((foreign | dev.with_options(dtype="float16"))._inner, A.astype("float16"))


@pytest.mark.standin
def test_it_passes_to_and_from_our_libraries_without_a_copy(gpu, foreign):
    with logged() as log:
        ours = foreign | gpu.dev
        back = ours | md.get_device(foreign)
    assert count(log, "copy") == 0
    assert_same(ours, A)
    assert_same(back._inner, A)
