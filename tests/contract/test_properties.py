"""Random nestings, dtypes and strides."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import HOME, library_of, read

import mldevices as md
from mldevices.adaptors import fast as fast_path
from mldevices.adaptors.transaction import move as move_generally

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


@st.composite
def array_pools(draw):
    """Return a few arrays, with views of them that may overlap."""
    pool = []
    for _ in range(draw(st.integers(1, 3))):
        dtype = draw(st.sampled_from(["?", "u1", "i2", ">i4", "f2", "f4", ">f4", "c8"]))
        shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
        base = (np.arange(np.prod(shape, dtype=int)) % 100).astype(dtype).reshape(shape)
        pool.append(base)
        for _ in range(draw(st.integers(0, 2))):
            view = base[(*(draw(st.slices(n)) for n in shape), ...)]
            view = view.transpose(draw(st.permutations(range(len(shape)))))
            pool.append(
                draw(st.sampled_from([view, view[None], np.broadcast_to(view, (2, *view.shape))]))
            )
    return pool


@st.composite
def structures(draw):
    leaves = st.sampled_from(draw(array_pools())) | st.sampled_from([None, "s", 3, 0.5, (), [1]])
    return draw(
        st.recursive(
            leaves,
            lambda inner: (
                st.lists(inner, max_size=3)
                | st.lists(inner, max_size=3).map(tuple)
                | st.lists(inner, max_size=3).map(collections.deque)
                | st.dictionaries(st.sampled_from(["b", "a", 3]), inner)
                | st.builds(lambda x: collections.OrderedDict(k=x), inner)
                | st.builds(lambda x: types.SimpleNamespace(k=x), inner)
                | st.builds(lambda x: [x, x], inner)
                | st.builds(Pair, inner, inner)
                | st.builds(Box, inner)
            ),
            max_leaves=10,
        )
    )


def outline(x, seen=None):
    """Return all that can be observed of a structure: types, order, sharing and values."""
    seen = {} if seen is None else seen
    if x is None or isinstance(x, str | int | float):
        return x
    if id(x) in seen:
        return "again", seen[id(x)]
    seen[id(x)] = len(seen)
    if hasattr(x, "dtype"):
        return library_of(x), read(x).dtype.name, tuple(x.shape), read(x).tolist()
    items = (
        x.items() if isinstance(x, dict) else vars(x).items() if hasattr(x, "__dict__") else None
    )
    return type(x), [(key, outline(child, seen)) for key, child in items or ()] or (
        [] if items is not None else [outline(child, seen) for child in x]
    )


def unshared(x):
    """Return `outline` without sharing: equal views of an immutable array may become one."""
    return outline(x, type("Forgetful", (dict,), {"__contains__": lambda *_: False})())


@pytest.mark.slow
@settings(max_examples=60)
@given(structures())
def test_a_round_trip_changes_nothing(dev, x):
    before = outline(x)
    back = x | dev | HOME
    assert outline(x) == before
    assert unshared(back) == unshared(x)
    if dev.adaptor.library not in ("jax", "mlx"):
        assert outline(back) == before


@pytest.mark.slow
@settings(max_examples=60)
@given(structures(), st.sampled_from([None, "float16", "preserve"]))
def test_the_quick_walk_agrees_with_the_general_one(dev, x, dtype):
    dev = dev.with_options(dtype=dtype)
    for data in (x, move_generally(x, dev)):
        fast, general = fast_path.try_move(data, dev), move_generally(data, dev)
        if fast is not fast_path.DECLINED:
            assert outline(fast) == outline(general)
            assert (fast is data) == (general is data)


@settings(max_examples=30)
@given(structures())
def test_a_quick_snapshot_agrees_with_the_general_one(dev, x):
    if (fast := fast_path.try_move(x, dev, snapshot=True)) is not fast_path.DECLINED:
        assert outline(fast) == outline(move_generally(x, dev, snapshot=True))


@settings(max_examples=100)
@given(array_pools(), st.sampled_from([None, "float16"]))
def test_arrays_that_share_memory_keep_their_values(dev, pool, dtype):
    for arrays in (pool, pool[1:]):
        back = arrays | dev.with_options(dtype=dtype) | HOME
        assert [x.tolist() for x in back] == [x.tolist() for x in arrays]


def test_the_first_look_sees_the_data_as_it_now_is(dev):
    batch = {"x": [np.int32([1]) | dev], "names": ["a", "b"]}
    for _ in range(2):
        assert (batch | dev) is batch
        assert md.get_device(batch) == dev
    batch["names"].append(np.int32([2]))
    assert library_of((batch | dev)["names"][-1]) == dev.adaptor.library


def test_the_quick_walk_takes_an_ordinary_batch(dev):
    batch = {"x": [np.ones(2, "float32")], "box": Box(np.int32([1])), "names": ["a"], "shape": (1,)}
    assert fast_path.try_move(batch, dev.with_options(dtype="float16")) is not fast_path.DECLINED
