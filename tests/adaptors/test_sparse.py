"""Sparse arrays whose indices need care."""

import threading
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HOME, need

import mldevices as md

jax, jsparse = need("jax"), need("jax.experimental.sparse")
sparse, torch = need("scipy.sparse"), need("torch")
JAX, TORCH = md.cpu_device(library="jax"), md.cpu_device(library="torch")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(-5, 4), st.integers(-7, 6)), min_size=4, max_size=4))
def test_indices_mean_what_they_mean_in_jax(cells):
    values, indices = np.float32([1, 2, 4, 8]), np.int32(cells)
    for m in (
        jsparse.BCOO((values, indices), shape=(2, 3)),
        jsparse.BCSR((values, indices[:, 1], np.int32([0, 1, 4])), shape=(2, 3)),
    ):
        assert (m | TORCH).to_dense().tolist() == m.todense().tolist()
        assert (m | HOME).toarray().tolist() == m.todense().tolist()


def test_a_batch_with_indices_out_of_range_is_not_given_to_torchs_kernels():
    parts = np.float32([[5]]), np.int32([[-1]]), np.int32([[0, 1, 1]])
    m = jsparse.BCSR(parts, shape=(1, 2, 3), indices_sorted=True, unique_indices=True)
    assert isinstance(m | TORCH, md.SparseArray)
    assert (m | TORCH | JAX).todense().tolist() == m.todense().tolist()


def test_entries_of_one_cell_must_fit_together():
    values = np.full(3, 2**30)
    heaped = sparse.coo_array((values, ([1, 1, 1], [0, 0, 0])), shape=(3, 3))
    for m in (heaped, heaped | TORCH):
        with pytest.raises(md.DeviceError, match=f"{3 * 2**30} does not fit in int32"):
            m | JAX
    apart = sparse.coo_array((values, ([0, 1, 2], [0, 0, 0])), shape=(3, 3))
    assert (apart | JAX).todense().tolist() == apart.toarray().tolist()


@pytest.mark.parametrize("form", ["coo", "csr", "csc"])
def test_a_new_number_of_entries_compiles_nothing(form, caplog):
    first, second = (md.xla_device(d) for d in jax.devices("cpu")[:2])
    with jax.log_compiles():
        for count in (71, 72):
            m = sparse.eye_array(count, format=form)
            there = m | first.with_options(dtype="float32") | second
            assert (there | TORCH | first | HOME != m).nnz == 0
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x * 3)(there.data)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("form", ["coo", "csr", "csc", "bsr"])
def test_indices_keep_their_type_and_the_result_can_be_written_to(form):
    m = sparse.random_array((40, 60), density=0.2, dtype="float32", format=form, rng=0)
    back = m | md.xla_device(1) | HOME
    assert (back != m).nnz == 0
    index = back.row if form == "coo" else back.indices
    assert index.dtype == "int32"
    assert index.flags.writeable and back.data.flags.writeable


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=12),
    st.sampled_from(["csr", "csc", "bsr"]),
)
def test_compressing_agrees_with_scipy(cells, form):
    from mldevices.adaptors.arrays.sparse import convert

    rows, columns = np.int32(cells).reshape(-1, 2).T
    values = np.arange(1.0, len(cells) + 1)
    parts = convert(md.SparseArray("coo", (4, 6), values, coords=(rows, columns)), form, (2, 3))
    got = getattr(sparse, f"{form}_array")((parts.data, parts.indices, parts.indptr), (4, 6))
    assert got.has_canonical_format
    assert (got != sparse.coo_array((values, (rows, columns)), (4, 6))).nnz == 0


@pytest.mark.parametrize("between", [HOME, JAX])
def test_a_sparse_tensor_with_no_axes(between):
    back = torch.tensor(3.0).to_sparse() | between | TORCH
    assert (back.is_sparse, back.shape, back.to_dense().item()) == (True, (), 3)


def test_threads_leave_the_warning_filters_alone():
    m = sparse.dia_array((np.ones((150, 200), "float32"), range(150)), shape=(200, 200))
    there, results = m | TORCH, []
    warnings.simplefilter("error")
    filters, before = warnings.filters, list(warnings.filters)

    def work():
        results.extend(there | HOME for _ in range(20))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert warnings.filters is filters
    assert warnings.filters == before
    assert [(back.format, (back != m).nnz) for back in results] == [("dia", 0)] * 80
