"""The dtype policy, `skip=` and `scalars=`."""

import enum

import numpy as np
import pytest
from support import HOME, assert_same, dtype_of, holds, library_of, need, read

import mldevices as md


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_only_floats_are_cast(source, dev, dtype):
    need("ml_dtypes")
    batch = {
        "x": np.float32([1.5, -2]),
        "h": np.float16([0.25]),
        "z": np.complex64([1j]),
        "ids": np.int32([70_001]),
        "mask": np.array([True]),
    }
    out = batch | source | dev.with_options(dtype=dtype)
    assert [dtype_of(x) for x in out.values()] == [dtype, dtype, "complex64", "int32", "bool"]
    assert [read(x).tolist() for x in out.values()] == [x.tolist() for x in batch.values()]


def test_float64_is_kept_or_narrowed_with_one_warning(dev):
    batch = {"a": np.array([0.1]), "b": np.array([0.2]), "z": np.array([0.1j])}
    if holds(dev, "float64") and holds(dev, "complex128"):
        assert_same((batch | dev)["a"], batch["a"])
        assert dtype_of(np.complex64([1]) | dev.with_options(dtype="float64")) == "complex128"
        return
    with pytest.warns(md.DeviceWarning, match="cannot hold") as caught:
        out = batch | dev
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert_same(out["z"], np.complex64([0.1j]))
    assert_same(out["a"], batch["a"].astype("float64" if holds(dev, "float64") else "float32"))
    with pytest.raises(md.DeviceError, match=r"x\['[az]'\] is .*preserve.*float32"):
        batch | dev.with_options(dtype="preserve")
    with pytest.raises(md.DeviceError, match="cannot hold"):
        batch | dev.with_options(dtype="float64")


def test_a_cast_that_was_asked_for_does_not_warn(dev):
    a = np.linspace(0, 1, 2**19 + 3)
    assert_same(a | dev.with_options(dtype="float32"), a.astype("float32"))
    assert_same(np.longdouble([0.5]) | dev.with_options(dtype="float32"), np.float32([0.5]))


@pytest.mark.parametrize(
    "big", [np.int64([1, 2**31]), np.int64([-(2**31) - 1]), np.uint64([2**63])]
)
def test_integers_never_wrap(dev, big):
    batch = {"small": np.array([1, 2], big.dtype), "big": big}
    if holds(dev, big.dtype):
        assert_same((batch | dev)["big"], big)
        return
    assert read(batch["small"] | dev).tolist() == [1, 2]
    with pytest.raises(md.DeviceError, match=r"x\['big'\] .* does not fit"):
        batch | dev


def test_a_function_chooses_for_each_leaf(dev):
    batch = {"w": np.float32([1]), "rope": {"inv_freq": np.float32([1])}, "ids": np.int32([1])}
    out = batch | dev.with_options(dtype=lambda path, _: None if "inv_freq" in path else np.float16)
    assert dtype_of(out["w"]) == "float16"
    assert dtype_of(out["rope"]["inv_freq"]) == "float32"
    assert dtype_of(out["ids"]) == "int32"
    assert (out | dev.with_options(dtype=lambda _, leaf: leaf.dtype)) is out
    with pytest.raises(md.DeviceError, match=r"x\['w'\].*not a real float"):
        batch | dev.with_options(dtype=lambda path, leaf: "int8")


def test_skip_gets_each_path_and_leaves_those_alone(dev):
    batch, paths = {"x": [np.ones(1, "float32")], "meta": np.ones(1, "float32"), "n": 1}, []
    half = dev.with_options(dtype="float16", skip=lambda p, _: paths.append(p) or p == ("meta",))
    out = batch | half
    assert paths == [("x", 0), ("meta",)]
    assert out["meta"] is batch["meta"]
    assert dtype_of(out["x"][0]) == "float16"


def test_scalars_stay_unless_asked_for(dev):
    kind = enum.IntEnum("Kind", "CAT")
    batch = {"f": 0.5, "i": 3, "b": True, "np": np.float32(2), "kind": kind.CAT, "s": np.str_("a")}
    assert (batch | dev) is batch
    out = batch | dev.with_options(scalars=True, dtype="float32")
    for key in ("f", "i", "b", "np"):
        assert library_of(out[key]) == dev.adaptor.library
        assert read(out[key]).shape == ()
        assert read(out[key]) == batch[key]
    assert out["kind"] is kind.CAT
    assert out["s"] is batch["s"]
    some = batch | dev.with_options(scalars=(int,))
    assert [key for key in batch if some[key] is not batch[key]] == ["i"]


def test_equal_scalars_become_separate_arrays(dev):
    out = [1] * 20 | dev.with_options(scalars=True)
    assert len(set(map(id, out))) == 20
    assert [x.item() for x in out | HOME] == [1] * 20


def test_a_huge_integer_is_refused(dev):
    with pytest.raises(md.DeviceError, match=r"x\[0\] is too large"):
        [10**30] | dev.with_options(scalars=True)


def test_an_adaptor_casts_where_each_array_is(dev):
    x = np.float32([1, 2]) | dev
    for half in (x | md.Adaptor(dtype="float16"), ({"x": x} | md.Adaptor(dtype="float16"))["x"]):
        assert (dtype_of(half), md.get_device(half), read(half).tolist()) == (
            "float16",
            dev,
            [1, 2],
        )


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(
    "big", [np.array([1, -1e300]), np.array([1e300j])], ids=["real", "complex"]
)
def test_floats_never_become_infinite_unasked(dev, big):
    batch = {"fine": np.array([np.inf, np.nan, 1e38], big.dtype), "big": big}
    if holds(dev, big.dtype):
        assert_same((batch | dev)["big"], big)
        return
    for target in (dev, md.like(np.int32([1]) | dev)):
        with pytest.raises(md.DeviceError, match=r"x\['big'\] .* 1e\+300 does not fit"):
            batch | target
    assert np.isinf(read(big | dev.with_options(dtype="float32"))).any()


@pytest.mark.parametrize("char", "iIlLqQdgDG")
def test_each_of_cs_types_moves_as_the_one_that_it_equals(dev, char):
    x, dev = np.arange(3).astype(char), dev.with_options(dtype="float32")
    assert_same(x | dev, read(x.astype(x.dtype.name) | dev))
