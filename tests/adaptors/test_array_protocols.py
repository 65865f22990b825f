"""Arrays that are known only by the array API or DLPack."""

import gc
import pickle

import numpy as np
import pytest
from support import HOME, assert_same, library_of, need, python

import mldevices as md

A = np.arange(6, dtype="float32").reshape(2, 3)
SINGLE = md.Adaptor(dtype="float32")


@pytest.fixture
def xp():
    return need("array_api_strict")


@pytest.fixture
def warp():
    return need("warp")


def values(x):
    return np.from_dlpack(x).tolist()


@pytest.mark.parametrize("name", ["CPU_DEVICE", "device1", "device2"])
def test_a_device_of_the_array_api(xp, name):
    x = xp.asarray(A.copy(), device=xp.Device(name))
    dev = md.get_device({"x": x})
    assert (dev == HOME) == (name == "CPU_DEVICE")
    assert (
        md.as_device(str(dev)) == md.as_device(x.device) == pickle.loads(pickle.dumps(dev)) == dev
    )
    assert dev.native() == x.device
    assert (x | dev) is x
    source = A.copy()
    sent = source[:, ::-1] | dev
    source += 1
    assert values(x + sent) == (A + A[:, ::-1]).tolist()
    wide = x | dev.with_options(dtype="float64")
    assert (wide.dtype, wide.device, values(wide)) == (xp.float64, x.device, A.tolist())
    assert md.describe([x]).rows == (("x[0]", "array_api_strict", str(dev), "float32", (2, 3), 24),)


def test_between_devices_of_the_array_api(xp):
    one, two = (xp.ones(2, device=xp.Device(name)) for name in ("device1", "device2"))
    with pytest.raises(md.MixedDevicesError, match=r"array_api_strict:1, but x\[1\] is on"):
        md.get_device([one, two])
    first, again = [one, one] | md.get_device(two)
    assert first is again
    assert values(first + two) == [2, 2]
    assert values((one | md.cpu_device()) + xp.ones(2)) == [2, 2]
    assert SINGLE(one).device == one.device


def test_the_array_api_converts_to_and_from_each_library(xp, dev):
    x = xp.asarray(A.copy(), device=xp.Device("device1"))
    there = x | dev
    assert library_of(there) == dev.adaptor.library
    assert_same(there, A)
    assert values(x + (there | md.get_device(x))) == (2 * A).tolist()
    x[...] = 0
    assert_same(there, A)


def test_a_dtype_that_a_device_lacks(xp):
    dev = md.as_device(xp.Device("no_x64"))
    with pytest.warns(md.DeviceWarning, match="cannot hold"):
        assert (np.ones(2) | dev).dtype == xp.float32
    with pytest.raises(md.DeviceError, match="does not fit"):
        np.int64([2**40]) | dev
    with pytest.raises(md.DeviceError, match=r"x\['a'\] would be cast to float16"):
        {"a": xp.ones(2)} | md.cpu_device(dtype="float16")


def test_a_library_can_be_named_once_it_is_imported(xp):
    python("""
        import numpy as np, mldevices as md, pytest
        with pytest.raises(md.DeviceError, match="imported first"):
            md.cpu_device(library="array_api_strict")
        import array_api_strict as xp
        assert (np.ones(2) | md.cpu_device(library=xp)).dtype == xp.float64
        assert (np.ones(2) | md.as_device("array_api_strict:2")).device == xp.Device("device2")
        with pytest.raises(md.DeviceError, match="its places are: cpu, array_api_strict:1"):
            md.as_device("array_api_strict:99", library=xp)
    """)


@pytest.mark.parametrize("form", ["coo", "gcxs", "dok"])
def test_pydata_sparse_is_cast_and_never_made_dense(form):
    sparse = need("sparse")
    x = sparse.COO.from_numpy(np.eye(3)).asformat(form)
    dev = md.get_device(x)
    assert (dev, dev.adaptor.library) == (HOME, "sparse")
    out = x | md.cpu_device(dtype="float32")
    assert (type(out), out.dtype, out.todense().tolist()) == (
        type(x),
        "float32",
        np.eye(3).tolist(),
    )
    assert (np.eye(3) | dev).nnz == 3
    with pytest.raises(md.DeviceError, match=r"x\[0\] is a \w+ with no __dlpack__"):
        [x] | HOME


def test_a_cast_warp_array_owns_its_memory(warp):
    source = np.arange(2**16, dtype="float64")
    out = SINGLE(warp.array(source, device="cpu", copy=False))
    source[:] = -1
    del source
    gc.collect()
    assert out.dtype is warp.float32
    assert out.numpy().tolist() == list(range(2**16))


def test_warp_converts_to_and_from_each_library(warp, dev):
    x = warp.array(A, device="cpu")
    assert_same(x | dev, A)
    back = x | dev | md.get_device(x)
    assert (type(back), back.numpy().tolist()) == (warp.array, A.tolist())


def test_what_dlpack_would_lose_of_a_warp_array_is_refused(warp):
    vectors = warp.zeros(2, dtype=warp.vec3d, device="cpu")
    assert SINGLE(vectors) is vectors
    with pytest.raises(md.DeviceError, match=r"x is vec3d, which numpy cannot hold"):
        vectors | HOME
    with pytest.raises(md.DeviceError, match="requires grad"):
        SINGLE(warp.zeros(2, dtype=warp.float64, device="cpu", requires_grad=True))


def test_an_array_with_no_way_to_make_another():
    class Bare:
        def __init__(self):
            self.values = np.ones(2)

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.values.__dlpack_device__()

    x = Bare()
    assert (x | HOME).tolist() == [1, 1]
    with pytest.raises(md.DeviceError, match=r"has no from_dlpack.*mldevices\.plugins"):
        SINGLE(x)
