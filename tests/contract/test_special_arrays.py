"""Text, records, masks and sparse data."""

import tracemalloc

import numpy as np
import pytest
from support import HOME, assert_same, dtype_of, library_of, need, read

import mldevices as md

PLAIN_DATA = {
    "text": np.array(["ab", "ç"]),
    "bytes": np.array([[b"a\0b", b""], [b"c", b"d"]]).T,
    "dates": np.array(["2020-02-29", "NaT"], "datetime64[s]")[::-1],
    "records": np.array([(1, 2.5, "x")], [("i", ">i2"), ("f", "f8"), ("s", "U2")]),
    "0-d": np.array("word"),
    "empty": np.zeros((0, 2), "U3"),
}


def test_plain_data_comes_back_bit_for_bit(source, dev):
    there = PLAIN_DATA | source | dev.with_options(dtype="float16")
    assert md.get_device(there) == dev
    assert (there | dev) is there
    for name, back in (there | HOME).items():
        original = PLAIN_DATA[name]
        assert (there[name].dtype, there[name].shape) == (original.dtype, original.shape)
        if dev.adaptor.library not in ("numpy", "pyopencl"):
            assert isinstance(there[name], md.RawArray)
            assert library_of(there[name].data) == dev.adaptor.library
        assert (type(back), back.dtype, back.shape) == (np.ndarray, original.dtype, original.shape)
        assert back.tobytes() == original.tobytes()


def test_object_arrays_are_left_alone(dev):
    batch = [np.array([{}, None]), np.array(["a"], np.dtypes.StringDType())]
    assert (batch | dev) is batch
    assert md.get_device(batch) is None


@pytest.mark.parametrize("mask", [[True, False, True], np.ma.nomask])
def test_a_mask_is_never_lost(source, dev, mask):
    a = np.ma.array(np.float32([1, 2, 3]), mask=mask, fill_value=-9, hard_mask=True)
    there = a | source | dev.with_options(dtype="float16")
    assert md.get_device(there) == dev
    back = there | HOME
    assert isinstance(back, np.ma.MaskedArray)
    assert (back.tolist(), back.data.tolist()) == (a.tolist(), [1, 2, 3])
    assert (back.dtype, back.fill_value, back.hardmask) == ("float16", -9, True)
    back[1] = np.ma.masked
    assert a[1] == 2


def test_masked_text_and_records(dev):
    words = np.ma.array(["a", "bc"], mask=[0, 1])
    records = np.ma.array([(1, 2.0)], mask=[(0, 1)], dtype="i4,f4")
    back = (words, records) | dev | HOME
    assert (back[0].tolist(), back[1].tolist()) == (["a", None], [(1, None)])


DENSE = np.array([[0, 2, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0], [3, 0, 4, 0, 0, 0], [0, 0, 0, 5, 0, 0]])


def is_sparse(x):
    name = f"{type(x)} {getattr(x, 'layout', '')}"
    return isinstance(x, md.SparseArray) or "sparse" in name


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_scipy_comes_back_in_its_own_format(source, dev, form, flavour):
    cls = getattr(need("scipy.sparse"), f"{form}_{flavour}")
    for dtype in ("int32", "float32"):
        m = cls(DENSE.astype(dtype), **({"blocksize": (2, 3)} if form == "bsr" else {}))
        there = m | source | dev
        assert is_sparse(there)
        assert md.get_device(there) == dev
        assert (there | dev) is there
        back = there | HOME
        assert (type(back), back.dtype) == (cls, dtype)
        assert getattr(back, "blocksize", None) == getattr(m, "blocksize", None)
        assert back.toarray().tolist() == DENSE.tolist()


@pytest.mark.parametrize("form", ["csr", "coo", "lil", "dia"])
def test_sparse_values_are_cast_and_indices_are_not(dev, form):
    m = need("scipy.sparse").eye_array(3000, format=form) * 1.5
    there = m | dev.with_options(dtype="float16")
    assert is_sparse(there)
    assert dtype_of(there) == "float16"
    back = there | HOME.with_options(dtype="float64")
    assert back.format == form
    assert (back != m).nnz == 0


def test_unsorted_and_repeated_entries_keep_their_sum(source, dev):
    parts = np.float32([1, 2, 4]), np.int32([2, 0, 2]), np.int32([0, 3, 3])
    m = need("scipy.sparse").csr_array(parts, shape=(2, 3))
    back = m | source | dev.with_options(dtype="float16") | HOME.with_options(dtype="float32")
    assert back.toarray().tolist() == [[2, 0, 5], [0, 0, 0]]
    assert m.indices.tolist() == [2, 0, 2]


def test_empty_and_n_dimensional_sparse_arrays(dev):
    sparse = need("scipy.sparse")
    arrays = [
        sparse.csc_array((3, 4), dtype="float32"),
        sparse.coo_array(np.float32([[[0, 1]], [[2, 0]]])),
        sparse.csr_array(np.float32([0, 1])),
    ]
    for back, m in zip(arrays | dev | HOME, arrays, strict=True):
        assert (type(back), back.toarray().tolist()) == (type(m), m.toarray().tolist())


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr", "bsc"])
def test_torch_comes_back_in_its_own_layout(dev, form):
    torch = need("torch")
    layout, block = getattr(torch, f"sparse_{form}"), (2, 3) if form[0] == "b" else None
    m = torch.tensor(DENSE, dtype=torch.float32).to_sparse(layout=layout, blocksize=block)
    there = m | dev
    assert is_sparse(there)
    assert md.get_device(there) == dev
    back = there | md.cpu_device(library="torch", dtype="float64")
    assert (back.layout, back.dtype) == (layout, torch.float64)
    assert back.to_dense().tolist() == DENSE.tolist()


def test_torch_hybrid_and_batched_tensors(dev):
    torch = need("torch")
    dense = torch.arange(8.0).reshape(2, 2, 2) + 1
    for m in (dense.to_sparse(2), dense.to_sparse_csr(), dense.to_sparse_csc()):
        back = m | dev | md.cpu_device(library="torch")
        assert back.layout == m.layout
        assert torch.equal(back.to_dense(), dense)


@pytest.mark.parametrize("how", [{}, {"nse": 9}, {"n_batch": 1}])
@pytest.mark.parametrize("form", ["BCOO", "BCSR"])
def test_jax_comes_back_in_its_own_format(dev, form, how):
    cls = getattr(need("jax.experimental.sparse"), form)
    dense = np.float32([DENSE, DENSE] if "n_batch" in how else DENSE)
    there = cls.fromdense(dense, **how) | dev
    assert is_sparse(there)
    assert md.get_device(there) == dev
    back = there | md.cpu_device(library="jax")
    assert type(back) is cls
    assert_same(back.todense(), dense)
    if "n_batch" not in how:
        assert (there | HOME).toarray().tolist() == DENSE.tolist()


@pytest.mark.parametrize("form", ["coo", "csc", "dok"])
def test_a_huge_sparse_matrix_moves_in_little_memory(dev, form):
    rng = np.random.default_rng(0)
    content = rng.random(1000, "float32"), rng.integers(0, 10**6, (2, 1000))
    m = need("scipy.sparse").coo_array(content, shape=(10**6, 10**6)).asformat(form)
    m | dev | HOME  # Imports and compilations are not what is measured.
    tracemalloc.start()
    back = m | dev | HOME
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20
    assert (back.tocsr() != m.tocsr()).nnz == 0


def test_a_sparse_array_exposes_its_parts(opencl):
    m = need("scipy.sparse").csr_array(np.float32(DENSE))
    there = m | opencl
    assert (there.format, there.shape, there.nnz, there.ndim) == ("csr", (4, 6), 5, 2)
    for name in ("data", "indices", "indptr"):
        assert read(getattr(there, name)).tolist() == getattr(m, name).tolist()


def test_a_random_key_is_still_that_key(dev):
    jax = need("jax")
    keys = {"one": jax.random.key(7), "many": jax.random.split(jax.random.key(7, impl="rbg"), 3)}
    there = keys | dev.with_options(dtype="float16")
    assert md.get_device(there) == dev
    back = there | md.cpu_device(library="jax")
    assert back["many"].dtype == keys["many"].dtype
    assert jax.random.key_data(back["many"]).tolist() == jax.random.key_data(keys["many"]).tolist()
    assert_same(jax.random.bits(back["one"], 3), read(jax.random.bits(keys["one"], 3)))
