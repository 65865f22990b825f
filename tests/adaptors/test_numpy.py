"""NumPy's subclasses, and what its files make of dtypes."""

import sys

import numpy as np
import pytest
from support import need

import mldevices as md

HALF = md.cpu_device(dtype="float16")


class Noted(np.ndarray):
    def __array_finalize__(self, source):
        self.note = getattr(source, "note", None)


def test_views_of_a_mapped_file_are_one_array(opencl):
    m = np.memmap("data", "float32", "w+", shape=(2, 3))
    a, b = (m, m.T) | HALF
    a[0, 1] = 7
    assert (b[1, 0], m[0, 1], type(b)) == (7, 0, type(m.T.astype("float16")))
    a, b = (m, m[0]) | opencl
    assert a.base_data is b.base_data
    a, b = (m, m.T) | md.cpu_device(library=need("torch"), dtype="float16")
    assert a.data_ptr() == b.data_ptr()


def test_views_keep_their_own_classes():
    plain = np.ones((2, 3))
    noted = plain.T.view(Noted)
    noted.note = "mine"
    for a, b in ((plain, noted) | HALF, ((noted, plain) | HALF)[::-1]):
        assert (type(a), type(b), b.note) == (np.ndarray, Noted, "mine")
        assert np.shares_memory(a, b)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_type_that_a_file_lost_gets_a_warning(library):
    bfloat16 = need("ml_dtypes").bfloat16
    np.savez("saved", w=np.ones(2, bfloat16), v=np.ones(2, bfloat16))
    loaded = dict(np.load("saved.npz"))
    dev = md.cpu_device(dtype="bfloat16", library=library)
    with pytest.warns(md.DeviceWarning, match=r"\['w'\] has the type V2.*view") as caught:
        loaded | dev
    assert len(caught) == 1
    assert (loaded["w"].view(bfloat16) | dev).tolist() == [1, 1]


@pytest.mark.parametrize(("start", "shared"), [(1, True), (4, False)])
def test_two_arrays_over_a_foreign_buffer_share_as_they_did(start, shared):
    buffer = bytearray(np.arange(8, dtype="float32").tobytes())
    pair = [np.frombuffer(buffer, "float32", n, 4 * at) for n, at in ((4, 0), (2, start))]
    first, second = pair | md.cpu_device(dtype="float64")
    assert second.tolist() == [start, start + 1]
    first[:] = -1
    assert second.tolist() == ([-1, -1] if shared else [4, 5])


def test_the_hosts_memory():
    free, total = md.cpu_device().memory_info()
    assert total == need("psutil").virtual_memory().total
    assert sys.platform == "darwin" or 0 < free < total
