"""A failed move names the path and the cause, and leaves the caller's data whole."""

import numpy as np
import pytest
from support import HOME, need, oclgrind_python, python

import mldevices as md

HALF = md.cpu_device(dtype="float16")


def test_a_users_error_keeps_its_type_and_gains_the_path():
    with pytest.raises(ZeroDivisionError) as caught:
        {"image": [np.ones(1)]} | md.cpu_device(skip=lambda path, leaf: 1 / 0)
    assert "x['image'][0]" in caught.value.__notes__[0]


def test_dead_arrays_are_named(opencl):
    torch, jax = need("torch"), need("jax")
    deleted, released = jax.numpy.ones(2), np.ones(2) | opencl
    deleted.delete()
    released.base_data.release()
    for dead, why in (
        (deleted, "deleted"),
        (released, "released"),
        (torch.ones(1).to("meta"), "meta"),
    ):
        for dev in (md.cpu_device(), HOME, opencl):
            with pytest.raises(md.DeviceError, match=rf"x\['bad'\]\[0\] is .*{why}"):
                {"good": np.ones(1), "bad": [dead]} | dev


def test_out_of_memory_in_the_middle_of_a_move():
    python(
        """
        import mldevices as md, numpy as np
        from mldevices.adaptors.pyopencl.transfers import pool_of
        dev, mib = md.gpu_device(), 2**20
        assert dev.memory_info().total == 128 * mib
        for sizes in ([20, 200], [20, 50, 70]):
            batch = {f"m{n}": np.full(n * mib, n, "uint8") for n in sizes}
            try:
                batch | dev
            except md.DeviceError as error:
                kept = error
            assert f"x['m{sizes[-1]}'] needs {sizes[-1] * mib} bytes" in str(kept), kept
            assert pool_of(dev.native()).memory.active_bytes == 0
            assert all(batch[f"m{n}"][-1] == n for n in sizes)
            # This fits only if the failed move's memory, and the pool's, was given back.
            assert (np.ones(120 * mib, "uint8") | dev).get()[-1] == 1
            del kept
        """,
        oclgrind_python(),
    )


@pytest.mark.parametrize("library", ["numpy", "torch", "jax"])
def test_running_out_of_host_memory_is_told_as_that(library):
    need(library)
    endless = np.broadcast_to(np.float32(1), (1 << 48,))
    if library == "torch":
        endless = need("torch").ones(1).expand(1 << 48)
    with pytest.raises(md.DeviceError, match="is out of memory"):
        endless | HALF.with_options(library=library)


def test_an_error_that_only_speaks_of_memory_is_not_told_as_running_out():
    torch = need("torch")

    class Picky(torch.Tensor):
        def to(self, *args):
            raise RuntimeError("this memory format can't be allocated")

    with pytest.raises(md.DeviceError, match=r"could not be moved.*memory format"):
        torch.ones(1).as_subclass(Picky) | HALF


def test_the_host_runs_out_of_memory_in_torch():
    x = need("torch").ones(1).expand(1 << 44)
    with pytest.raises(md.DeviceError, match=r"x\[0\] needs \d+ bytes, and cpu is out of memory"):
        [x] | md.cpu_device(dtype="float64", memory_format="contiguous")
