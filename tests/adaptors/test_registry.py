"""Registering classes, and the cache of what each class is."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import HOME, python

import mldevices as md
from mldevices.adaptors.walk import registry

HALF = md.cpu_device(dtype="float16")


class Link:
    def __init__(self, rest):
        self.rest = rest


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
