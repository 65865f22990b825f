"""Faults and limits. The caller's data is whole afterwards."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import HOME, need, oclgrind_python, python

import mldevices as md
from mldevices.adaptors.walk import registry

HALF = md.cpu_device(dtype="float16")
OPERATIONS = [HALF, md.get_device, md.describe]


class Link:
    def __init__(self, rest):
        self.rest = rest


def nest(wrap, levels):
    x = np.ones(1)
    for _ in range(levels):
        x = wrap(x)
    return x


@pytest.mark.parametrize("levels", [200, 10_000])
@pytest.mark.parametrize("wrap", [Link, lambda x: (x,), lambda x: {"k": x}])
def test_deep_nesting(wrap, levels):
    out = nest(wrap, levels) | HALF
    assert md.get_device(out) == HALF
    assert [row.dtype for row in md.describe(out).rows] == ["float16"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_past_the_limit(operation):
    class Endless:
        pass

    md.register_node(Endless, lambda _: ([Endless()], None), lambda *_: Endless())
    for x in (nest(Link, 10_001), nest(lambda x: [x], 200_000), Endless()):
        with pytest.raises(md.DeviceError, match="10,000 levels") as caught:
            operation(x)
        assert len(str(caught.value)) < 500


def test_a_graph_that_shares_every_level_is_walked_once():
    graph = nest(lambda x: [x, x], 100)  # 2**100 paths: walking them would never end.
    out = graph | HALF
    assert out[0] is out[1] is not graph[0]
    assert md.get_device(out) == HALF
    assert [row.dtype for row in md.describe(out).rows] == ["float16"]


def test_a_cycle_that_cannot_be_rebuilt_is_refused():
    class Ring(Link):
        pass

    md.register_node(Ring, lambda r: (r.rest, None), lambda _, children: Ring(children))
    ring = Ring([np.ones(1)])
    ring.rest.append(ring)
    with pytest.raises(md.DeviceError, match="cycle"):
        ring | HALF


def test_bad_registrations():
    class Bad(Link):
        pass

    for call in (
        lambda: md.register_leaf(Bad(1)),
        lambda: md.register_leaf(dict),
        lambda: md.register_node(Bad, None, None),
    ):
        with pytest.raises(md.DeviceError):
            call()
    md.register_node(Bad, lambda b: (b.rest, None), lambda _, c: Bad(c))
    with pytest.raises(md.DeviceError, match=r"x\[0\]: The flatten function"):
        [Bad(np.ones(2))] | HALF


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


def test_what_another_library_would_lose_is_refused():
    torch = need("torch")

    class Metres(np.ndarray):
        pass

    length = np.ones(2).view(Metres)
    length.unit = "m"
    assert type(length | HALF) is Metres
    with pytest.raises(md.DeviceError, match=r"x\[0\] is a Metres"):
        [length] | md.cpu_device(library="torch")
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(md.DeviceError, match=r"x\[0\] is a special tensor"):
        [masked] | HOME
    with pytest.raises(md.DeviceError, match=r"x\[0\] is float8_e5m2, which mlx cannot hold"):
        [torch.ones(1).to(torch.float8_e5m2)] | md.cpu_device(library=need("mlx.core"))


def test_a_lazy_conjugate_is_resolved():
    z = need("torch").tensor([1 + 2j])
    assert [x.tolist() for x in (z, z.conj(), z.conj().imag) | HOME] == [[1 + 2j], [1 - 2j], [-2]]


def test_bfloat16_without_ml_dtypes():
    need("torch"), need("mlx.core")
    python("""
        import sys
        sys.modules["ml_dtypes"] = None
        import mldevices as md, numpy as np, pytest, torch
        x = np.float32([1.5]) | md.cpu_device(library="torch", dtype="bfloat16")
        with pytest.raises(md.DeviceError, match="pip install ml_dtypes"):
            x | md.cpu_device(library="numpy")
        assert (x | md.cpu_device(library="numpy", dtype="float32")).tolist() == [1.5]
        back = md.cpu_device(library="torch")(x | md.cpu_device(library="mlx"))
        assert back.dtype == torch.bfloat16 and back.tolist() == [1.5]
    """)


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


def test_eight_threads_move_query_and_register(opencl):
    barrier = threading.Barrier(8)

    def work(n):
        barrier.wait()
        for i in range(40):
            cls = type("Box", (Link,), {})
            box = cls(np.full(4, n * 100 + i))
            there = box | opencl
            assert md.get_device(there) == opencl
            assert (there | HOME).rest[0] == n * 100 + i
            md.register_leaf(cls)
            assert (box | opencl) is box

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_caches_keep_no_array_and_no_passing_class(dev):
    array = np.ones(2, "float32")
    cls = type("Passing", (Link,), {"table": array})
    for options in ({}, {"skip": lambda path, leaf: False}, {"scalars": (complex,)}):
        out = cls(array) | dev.with_options(dtype="float16", **options)
    md.get_device(out), md.describe(out)
    refs = [weakref.ref(x) for x in (array, cls, out.rest)]
    del array, cls, out
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


@pytest.mark.parametrize(
    "registration", ["register_leaf(np.ndarray)", "register_leaf(np.ndarray, lambda x, dev: x)"]
)
def test_an_array_class_can_be_registered_after_it_has_moved(registration):
    printed = python(f"""
        import numpy as np, mldevices as md
        half = md.cpu_device(dtype="float16")
        print(([np.ones(1)] | half)[0].dtype)
        md.{registration}
        print(([np.ones(1)] | half)[0].dtype)
    """)
    assert printed.split() == ["float16", "float64"]


def test_the_cache_of_types_is_bounded():
    gc.collect()
    before = len(registry._verdicts)
    classes = [type("Made", (Link,), {}) for _ in range(200)]
    assert all((cls(np.ones(1)) | HALF).rest.dtype == "float16" for cls in classes)
    del classes
    gc.collect()
    assert len(registry._verdicts) <= before + 50


@pytest.mark.slow
def test_many_moves_and_epochs_leave_memory_and_threads_flat(opencl):
    need("psutil")
    python("""
        import mldevices as md, numpy as np, psutil
        dev, home, me = md.as_device("opencl"), md.cpu_device(), psutil.Process()
        batch = {"x": np.ones(1024, "float32"), "y": [np.arange(4)]}

        def work(moves, epochs):
            for _ in range(moves // 2):
                batch | dev | home
            loader = md.DeviceIterator(dev, [batch] * 3)
            for _ in range(epochs):
                assert len(list(loader)) == 3
            return me.memory_info().rss, me.num_threads()

        # PoCL's device memory is part of this process, so the figure covers it too.
        (before, threads_before), (after, threads_after) = work(5000, 50), work(100_000, 1000)
        assert after - before < 4 << 20, after - before
        assert threads_after <= threads_before + 1
    """)


def test_nothing_waits_for_the_garbage_collector(dev, either_path):
    dev = dev.with_options(dtype="float16")
    [np.ones(2, "float32")] | dev  # Imports make garbage of their own.
    gc.disable()
    try:
        source = {"x": [np.ones(2, "float32")]}
        out = source | dev
        md.describe(out)
        refs = [weakref.ref(x["x"][0]) for x in (source, out)]
        del source, out
        alive = [ref() is not None for ref in refs]
    finally:
        gc.enable()
    assert alive == [False, False]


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
