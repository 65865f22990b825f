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


def test_it_is_given_an_upload_that_is_complete(gpu, foreign):
    def read_at_once(lender):
        seen.append(Array(lender)._inner.get())
        return Array(lender)

    seen, dev = [], md.get_device(foreign)
    sys.modules["dlpack_only"].from_dlpack = read_at_once
    gpu.queue_compute()
    (A + 7) | dev
    assert_same(seen[-1], A + 7)


def test_a_copy_that_is_made_for_it_is_complete(gpu, foreign):
    a, dev = A[1] + 9, md.get_device(foreign)
    if gpu.library == "torch":
        view, expected = gpu.put(a).expand(2, 3), np.stack([a, a])
    else:
        view, expected = gpu.put(a)[::-1], a[::-1]
    gpu.queue_compute()
    out = (view | dev)._inner
    with out.device, need("cupy").cuda.Stream(non_blocking=True):
        assert_same(out.get(), expected)
