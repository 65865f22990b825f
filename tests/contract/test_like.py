"""`like`, memory formats, and generators that follow a move."""

import numpy as np
import pytest
from support import HOME, PLUGINS, computing_on, dtype_of, holds, library_of, read

import mldevices as md


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("float16", "float16"), ("float32", "float32"), ("complex64", "float32"), ("int32", None)],
)
def test_data_lands_where_it_can_be_used(dev, dtype, precision):
    signal = np.full(5, 2, dtype) | dev
    window = np.hanning(5) | md.like(signal)
    assert (md.get_device(window), library_of(window)) == (dev, library_of(signal))
    assert dtype_of(window) == (precision or ("float64" if holds(dev, "float64") else "float32"))
    assert md.like({"a": signal, "name": "x"}).adaptor == md.like(signal).adaptor
    if dev.backend != "cuda" and dev.supports(dtype):
        with computing_on(signal):
            np.testing.assert_allclose(read(signal * window), [0, 1, 2, 1, 0], atol=1e-3)


def test_most_elements_decide_the_precision():
    parts = [np.ones(2, "float32"), np.ones(9, "float16"), np.ones(99, "int8")]
    assert md.like(parts).adaptor.dtype == md.like(parts[::-1]).adaptor.dtype == "float16"
    assert md.like("text") == md.like(np.array([None])) == md.cpu_device()


def strides(x):
    return tuple(x.stride()) if library_of(x) == "torch" else tuple(s // 4 for s in x.strides)


@pytest.mark.hardware
def test_memory_formats(source, dev):
    image = np.arange(48, dtype="float32").reshape(2, 3, 4, 2)
    matrix = np.asfortranarray(image[0, 0])
    data = {"image": image, "matrix": matrix} | source
    last = dev(data, memory_format="channels_last")
    plain = dev(last, memory_format="contiguous")
    for moved in (last, plain):
        assert (read(moved["image"]) == image).all() and (read(moved["matrix"]) == matrix).all()
    assert dev(plain, memory_format="contiguous") is plain
    assert dev(last, memory_format="channels_last") is last
    if dev.adaptor.library not in ("jax", "mlx", *PLUGINS):
        assert (strides(plain["image"]), strides(plain["matrix"])) == ((24, 8, 2, 1), (2, 1))
    if dev.adaptor.library in ("numpy", "torch", "cupy"):
        assert strides(last["image"]) == (24, 1, 6, 3)


@pytest.mark.hardware
def test_a_generator_follows_a_move(source, dev):
    rng = md.default_device_rng(source, seed=3)
    assert md.get_device(rng) == source
    assert rng | source is rng
    fresh = read((rng | dev).normal(4)) if dev.adaptor != source.adaptor or dev != source else None
    if fresh is not None:
        assert (fresh == read(md.default_device_rng(dev, seed=3).normal(4))).all()
        rng.normal(4)
        first, second = ({"rng": rng} | dev)["rng"], rng | dev
        draws = first.normal(4)
        assert md.get_device(first) == md.get_device(draws) == dev
        assert (read(draws) != read(second.normal(4))).any() and (read(draws) != fresh).any()
    assert md.describe(rng, HOME.with_options(dtype="float64")).steps[0].action == "make anew"
    assert dtype_of(HOME(rng, dtype="float64").uniform(1)) == "float64"
