import numpy as np
import pytest
from support import dtype_of, holds, library_of, need, read

import mldevices as md

pytestmark = pytest.mark.hardware


def draws(rng):
    return [rng.uniform((50, 2)), rng.normal(100), rng.integers(-5, 5, (100,))]


def test_draws_are_on_the_device_and_follow_the_seed(dev):
    rng = md.default_device_rng(dev, 1)
    first, second = draws(rng), draws(rng)
    assert md.get_device(first) == dev
    assert {library_of(x) for x in first} == {dev.adaptor.library}
    assert [tuple(x.shape) for x in first] == [(50, 2), (100,), (100,)]
    assert rng.native is not None
    again, other = (
        draws(md.default_device_rng(dev, 1)),
        draws(md.default_device_rng(dev, 2**40 + 1)),
    )
    for a, b, c, d in zip(first, again, second, other, strict=True):
        assert np.array_equal(read(a), read(b))
        assert not np.array_equal(read(a), read(c))
        assert not np.array_equal(read(a), read(d))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_have_their_law_and_the_devices_dtype(dev, dtype):
    need("ml_dtypes")
    if not holds(dev, dtype):
        with pytest.raises(md.DeviceError, match="cannot draw"):
            md.default_device_rng(dev.with_options(dtype=dtype))
        return
    rng = md.default_device_rng(dev.with_options(dtype=dtype), 0)
    uniform, normal = rng.uniform(40_000), rng.normal(40_000)
    assert dtype_of(uniform) == dtype_of(normal) == dtype
    uniform, normal = read(uniform).astype(float), read(normal).astype(float)
    assert uniform.min() >= 0
    assert uniform.max() < 1
    assert (uniform.mean(), uniform.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.01)
    assert (normal.mean(), normal.var()) == pytest.approx((0, 1), abs=0.04)


def test_integers_cover_their_range(dev):
    rng = md.default_device_rng(dev, 0)
    assert set(read(rng.integers(-2, 3, 500)).tolist()) == {-2, -1, 0, 1, 2}
    wide = read(rng.integers(0, 2**31 - 1, 500))
    assert wide.max() > 2**30
    assert (wide[wide > 2**30] % 2).any()


def test_empty_and_scalar_draws(dev):
    rng = md.default_device_rng(dev)
    for shape in ((), (0, 3)):
        for x in (rng.uniform(shape), rng.normal(shape), rng.integers(0, 2, shape)):
            assert read(x).shape == shape


def test_bad_arguments(dev):
    rng = md.default_device_rng(dev)
    for call in (
        lambda: rng.uniform(-1),
        lambda: rng.normal((1.5,)),
        lambda: rng.integers(3, 3),
        lambda: rng.integers(0, 2**70),
        lambda: md.default_device_rng(dev, "seed"),
    ):
        with pytest.raises(md.DeviceError, match="whole number"):
            call()


def test_a_generator_that_is_moved_in_each_step_gives_new_numbers(source, dev):
    def steps():
        rng = md.default_device_rng(source, 0)
        drawn = [(rng | dev).normal(4), (rng | dev).normal(4), rng.normal(4)]
        return [tuple(read(x)) for x in (*drawn, (rng | dev | source).normal(4))]

    assert steps() == steps() and len(set(steps())) == 4


def test_a_copy_of_a_generator_leaves_its_source_alone(dev):
    rng = md.default_device_rng(dev, 0)
    dev(rng, copy=True).normal(4)
    assert np.array_equal(read(rng.normal(4)), read(md.default_device_rng(dev, 0).normal(4)))
