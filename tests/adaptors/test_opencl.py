"""PyOpenCL's quirks, and the pool."""

import threading

import numpy as np
import pytest
from support import HOME, assert_same, need, python

import mldevices as md

cl, cla = need("pyopencl"), need("pyopencl.array")
buffers = need("mldevices.adaptors.pyopencl.transfers")
private = need("mldevices.adaptors.pyopencl.private")
A = np.arange(24, dtype="float32").reshape(4, 6)


@pytest.mark.slow
def test_a_users_own_context(opencl):
    queue = cl.CommandQueue(cl.Context([opencl.native().device]))
    theirs = cla.to_device(queue, A)
    assert (theirs | opencl) is theirs
    assert md.as_device(queue) == opencl
    for dev in (md.as_device(queue), md.get_device(theirs)):
        for other in (A, A | opencl, theirs.with_queue(cl.CommandQueue(queue.context))):
            assert_same(theirs + (other | dev), 2 * A)
    bare = theirs.with_queue(None)
    assert_same((A | md.get_device(bare)) + bare, 2 * A)
    assert_same(theirs.with_queue(None) | HOME, A)


def test_a_wide_strided_read(opencl):
    a = np.arange(2**21, dtype="int32").reshape(512, -1)
    assert_same((a | opencl)[::-3, 5::1000] | HOME, a[::-3, 5::1000])


def test_the_private_constructor_equals_the_public_one(opencl):
    quick = A.T | opencl
    public = type(quick)(quick.queue, A.T.shape, A.dtype, data=quick.base_data)
    assert vars(quick) == vars(public)
    assert_same(quick | HOME, A.T)


@pytest.fixture
def pool(opencl):
    opencl.empty_cache()
    return buffers.pool_of(opencl.native())


def large(value):
    return np.full(buffers.LARGE, value, "uint8")


def test_the_pool_reuses_only_what_was_dropped(opencl, pool):
    first = large(1) | opencl
    address, view = first.base_data.int_ptr, first[:8]
    del first
    second = large(2) | opencl
    assert second.base_data.int_ptr != address
    assert view.get().tolist() == [1] * 8
    del view
    assert (large(3) | opencl).base_data.int_ptr == address
    assert pool.memory.held_blocks == 1
    opencl.empty_cache()
    assert pool.memory.held_blocks == 0


def test_the_pool_leaves_a_buffer_that_another_handle_holds(opencl, pool):
    first = large(1) | opencl
    handle = cl.Buffer.from_int_ptr(first.base_data.int_ptr)
    del first
    second = large(2) | opencl
    assert cla.Array(opencl.native(), 4, "uint8", data=handle).get().tolist() == [1] * 4
    assert second.get()[0] == 2


def test_the_pool_is_bounded(opencl, pool, monkeypatch):
    monkeypatch.setattr(pool, "limit", 4 * buffers.LARGE)
    for count in range(1, 8):
        arrays = [np.ones(buffers.LARGE + count * 100_000, "uint8") for _ in range(count)] | opencl
        assert all(x.get().all() for x in arrays)
        del arrays
        assert pool.memory.managed_bytes <= pool.limit


def test_many_reads_wait_for_kernels_and_survive_ctrl_c(opencl, monkeypatch):
    there = [A.copy() for _ in range(100)] | opencl
    for x in there:
        x += 1
    read, count = private.buffer_reader(), iter(range(80))

    def interrupted(*args):
        if next(count, None) is None:
            raise KeyboardInterrupt
        return read(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(private, "buffer_reader", lambda: interrupted)
        there | HOME
    for x in there | HOME:
        assert_same(x, A + 1)


@pytest.mark.parametrize("step", [1, 3], ids=["dense", "strided"])
def test_a_read_waits_for_a_write_on_another_queue(opencl, step):
    there = np.zeros(12, "int32") | opencl
    gate, other = cl.UserEvent(there.context), cl.CommandQueue(there.context)
    late = np.arange(12, dtype="int32")
    there.add_event(cl.enqueue_copy(other, there.data, late, wait_for=[gate], is_blocking=False))
    threading.Timer(0.1, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    assert_same(there[::step] | HOME, late[::step])


def test_many_arrays_come_home_from_a_driver_that_blocks_on_each_read(opencl):
    python(
        """
        import numpy as np, pyopencl as cl, mldevices as md
        read = cl._cl._enqueue_read_buffer
        cl._cl._enqueue_read_buffer = lambda *arguments: read(*arguments[:-1], True)
        there = [np.full(4, i, "float32") for i in range(100)] | md.as_device("opencl")
        assert [x[0] for x in there | md.cpu_device()] == list(range(100))
        """,
        timeout=60,
    )


def test_ctrl_c_at_any_line_of_a_download_leaves_the_device_usable(opencl):
    python(
        """
        import itertools, sys, numpy as np, mldevices as md
        there = [np.full(4, i, "float32") for i in range(70)] | md.as_device("opencl")
        home = md.cpu_device()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith("transfers.py"):
                return None
            if event == "line" and next(lines) == last:
                raise KeyboardInterrupt
            return trace

        for last in itertools.count():
            lines = itertools.count()
            sys.settrace(trace)
            try:
                back = there | home
                break
            except KeyboardInterrupt:
                pass
        assert last > 70 and [x[0] for x in back] == list(range(70))
        """,
        timeout=60,
    )


def test_a_released_buffer_of_the_pool_is_not_read(opencl):
    gone = np.ones(1 << 20, "float32") | opencl
    gone.base_data.release()
    other = np.zeros(1 << 20, "float32") | opencl
    with pytest.raises(md.DeviceError, match="released"):
        gone | HOME
    del gone
    assert not (other | HOME).any()
    assert (np.ones(1 << 20, "float32") | opencl | HOME).all()


@pytest.mark.parametrize("size", [3, 600])
@pytest.mark.parametrize("options", [{}, {"dtype": "float64"}])
def test_a_matrix_and_its_transpose_add_up(opencl, size, options):
    a = np.arange(size * size, dtype="float32").reshape(size, size)
    for pair in ((a, a.T), (a.T, a), (a, np.asfortranarray(a.T))):
        x, y = opencl(pair, **options)
        assert np.array_equal((x + y).get(), a + a.T)
