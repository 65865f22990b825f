"""Values, shapes and memory survive, between every pair of library and device."""

import warnings

import numpy as np
import pytest
from support import (
    HOME,
    PLUGINS,
    assert_same,
    computing_on,
    dtype_of,
    holds,
    library_of,
    need,
    read,
)

import mldevices as md

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"


def grid():
    return np.arange(24, dtype="float32").reshape(4, 6)


def read_only(a):
    a.flags.writeable = False
    return a


LAYOUTS = {
    "reversed": lambda: grid()[::-1],
    "transposed": lambda: grid().T,
    "sliced": lambda: grid()[1:, ::2],
    "permuted": lambda: grid().reshape(2, 3, 4).transpose(1, 2, 0),
    "broadcast": lambda: np.broadcast_to(grid()[0], (3, 6)),
    "read-only": lambda: read_only(grid()),
    "big-endian": lambda: grid().astype(">f4"),
    "unaligned": lambda: np.frombuffer(bytearray(b"\0" + grid().tobytes()), "float32", offset=1),
    "field": lambda: np.array([(1, 2.5), (3, 4.5)], "i1,f4")["f1"],
    "0-d": lambda: np.array(3, "float32"),
    "empty": lambda: np.zeros((0, 3), "float32"),
    "matrix": lambda: grid().view(np.matrix),
    "large and sliced": lambda: np.arange(2**21, dtype=">f4").reshape(2, -1)[::-1, ::2],
    "large and transposed": lambda: np.arange(2**19, dtype="float32").reshape(512, -1).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_arrives_and_comes_home(dev, layout):
    a = LAYOUTS[layout]()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        there = a | dev
        back = there | HOME
    assert library_of(there) == dev.adaptor.library
    assert md.get_device(there) == dev
    assert_same(there, np.asarray(a))
    assert_same(back, np.asarray(a))


def test_every_dtype_passes_between_every_pair(source, dev):
    arrays = {
        name: np.array([[0, 1, 7], [100, 1, 0]]).astype(name)
        for name in [*DTYPES.split(), "complex128", "longlong"]
        if holds(source, name) and holds(dev, name)
    }
    moved = arrays | source | dev
    assert md.get_device(moved) == dev
    for name, array in arrays.items():
        assert library_of(moved[name]) == dev.adaptor.library
        assert_same(moved[name], array)


def test_views_pass_between_every_pair(source, dev):
    a = grid()
    there = a | source
    views = [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2], lambda x: x[:, 1]]
    if source.adaptor.library != "torch":
        views.append(lambda x: x[::-1])
    for view in views:
        assert_same(view(there) | dev | HOME, view(a))
    together = [view(there) for view in views] | dev | HOME
    for got, view in zip(together, views, strict=True):
        assert_same(got, view(a))


def test_bfloat16_keeps_its_bits(source, dev):
    bits = np.arange(0, 2**16, 3, dtype="uint16")
    a = bits.view(need("ml_dtypes").bfloat16)
    moved = a | source | dev
    assert dtype_of(moved) == "bfloat16"
    assert (moved | HOME).view("uint16").tolist() == bits.tolist()


def test_special_floats_keep_their_bits(dev):
    a = np.array([0x7FC00001, 0x80000000, 1, 0xFF800000], "uint32").view("float32")
    assert_same(a | dev | HOME, a)


def test_fortran_order_survives(dev):
    if dev.adaptor.library in ("jax", *PLUGINS):
        pytest.skip("its arrays have no strides")
    flags = (np.asfortranarray(grid()) | dev | HOME).flags
    assert flags.c_contiguous if dev.adaptor.library == "pyopencl" else flags.f_contiguous


def test_nothing_to_do_gives_the_same_object(dev):
    batch = {"x": [grid(), np.int32([1])], "name": "cat"} | dev
    assert (batch | dev) is batch
    assert (batch | dev.with_options(dtype="float32")) is batch
    assert (batch | dev.with_options(skip=lambda path, leaf: False)) is batch


def test_a_shared_leaf_stays_shared(source, dev):
    w = grid() | source
    out = {"encoder": w, "decoder": [w]} | dev.with_options(dtype="float16")
    assert out["encoder"] is out["decoder"][0]


@pytest.mark.parametrize("view", [np.transpose, np.ravel, lambda a: a[:2], lambda a: a[:]])
@pytest.mark.parametrize("view_first", [False, True])
def test_a_matrix_and_its_view_still_share_memory(dev, view, view_first):
    a = grid()
    pair = {"a": a, "view": view(a)}
    out = dict(sorted(pair.items(), reverse=view_first)) | dev.with_options(dtype="float16")
    assert_same(out["view"], view(a.astype("float16")))
    if dev.adaptor.library == "pyopencl":
        assert (out["a"].base_data is out["view"].base_data) == (view is not np.transpose)
    elif dev.adaptor.library not in ("jax", "mlx", *PLUGINS):
        with computing_on(out["a"]):
            out["a"][0, 0] = 99
        assert read(out["view"]).flat[0] == 99


def test_a_strided_matrix_and_its_transpose_share_memory(dev):
    a = grid()[:, ::2]
    for options in ({}, {"dtype": "float16"}):
        first, second = (a, a.T) | dev.with_options(**options)
        np.testing.assert_array_equal(read(second), a.T)
        if dev.adaptor.library in ("numpy", "torch", "cupy"):
            with computing_on(first):
                first[0, 1] = 2.5
            assert read(second)[1, 0] == 2.5


def test_separate_leaves_do_not_overlap(dev):
    a = grid()
    out = [a[0], a[1], *(np.zeros(6, "float32") for _ in range(30))] | dev
    if dev.adaptor.library == "jax":
        pytest.skip("JAX arrays can't be written")
    with computing_on(out[0]):
        out[0] += 1
        out[2] += 1
    assert read(out[1]).tolist() == [6, 7, 8, 9, 10, 11]
    assert not any(read(x).any() for x in out[3:])


@pytest.mark.parametrize("size", [16, 2**19])
def test_writing_to_the_source_does_not_reach_a_result(dev, size):
    if dev == HOME and dev.adaptor.library in ("numpy", "torch"):
        pytest.skip("the place does not change, so memory may be shared")
    spare = np.zeros(size + 16, "float32")
    start = -spare.ctypes.data % 64 // 4  # JAX shares only aligned memory.
    a = spare[start : start + size]
    there = a | dev
    a += 1
    assert not read(there).any()


def test_a_result_at_home_is_complete_and_its_own(dev):
    if dev == HOME:
        pytest.skip("the place does not change")
    there = [np.full(2**16, i, "float32") for i in range(20)] | dev
    back = there | HOME
    assert [int(x[-1]) for x in back] == list(range(20))
    back[0][:] = 5
    assert not read(there[0]).any()


def test_the_pipe_equals_the_call(source, dev):
    x = np.int32([1, 2]) | source
    assert_same(x | dev, np.int32([1, 2]))
    assert type(x | dev) is type(dev(x)) is type(dev.adaptor(x))
    with computing_on(x):
        assert read(x | x).tolist() == [1, 2]


def test_get_device_lands_data_beside_the_callers(dev):
    x = grid() | dev
    found = md.get_device({"x": x, "n": 1})
    assert found == dev
    assert hash(found) == hash(dev)
    assert md.as_device(str(found)) == dev
    assert md.get_device_type(x) is type(found)
    with computing_on(x):
        assert_same(x + (grid() | found), 2 * grid())


def test_mixed_devices_name_both_paths(source, dev):
    mixed = {"a": grid() | source, "b": [grid() | dev]}
    if source == dev:
        assert md.get_device(mixed) == dev
        return
    with pytest.raises(md.MixedDevicesError, match=r"x\['a'\] is on .* x\['b'\]\[0\] is on"):
        md.get_device(mixed)


def test_without_library_arrays_keep_their_own(dev):
    library = dev.adaptor.library
    back = grid() | dev | md.cpu_device()
    assert library_of(back) == ("numpy" if library in ("cupy", "pyopencl") else library)
    assert md.get_device(back) == HOME


def test_a_library_that_cannot_reach_the_device_names_the_fix(source, opencl):
    if source.adaptor.library in ("numpy", "pyopencl"):
        pytest.skip("it can")
    with pytest.raises(md.DeviceError, match=r"x\['w'\].*library='pyopencl'"):
        {"w": grid() | source} | md.as_device("opencl")


def test_device_methods(dev):
    x = grid() | dev
    dev.synchronize()
    dev.empty_cache()
    free, total = dev.memory_info()
    assert total is None or total > 0
    assert free is None or 0 <= free <= total
    assert md.as_device(dev.native()) == dev
    assert_same(x, grid())


def test_a_new_axis_does_not_reorder_shared_memory(dev):
    a = grid()
    whole, row = (a.T[None], a[1]) | dev.with_options(dtype="float16") | HOME
    assert (whole.tolist(), row.tolist()) == (a.T[None].tolist(), a[1].tolist())


def test_non_blocking_changes_no_value(source, dev):
    a = np.arange(6, dtype="float32")
    assert_same(dev(a | source, non_blocking=True), a)
