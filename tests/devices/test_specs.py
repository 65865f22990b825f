"""Devices as values, and their specs and options."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import need

import mldevices as md
from mldevices.devices.specs import parse_spec


def test_a_device_is_a_frozen_value(dev):
    tuned = dev.with_options(dtype="bf16", scalars=(float,))
    assert (tuned != dev, hash(tuned), type(tuned)) == (True, hash(dev), type(dev))
    assert md.get_device(np.int32([1]) | dev) == tuned
    assert md.as_device(str(dev)) == dev == str(dev) == dev.with_options(non_blocking=True)
    for twin in (pickle.loads(pickle.dumps(tuned)), copy.deepcopy(tuned)):
        assert (twin, twin.adaptor, repr(twin)) == (tuned, tuned.adaptor, repr(tuned))
    assert md.get_device(pickle.loads(pickle.dumps(dev.adaptor))(np.int32([1]))) == dev
    for target, name in ((dev, "index"), (dev.adaptor, "dtype")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(target, name, 1)


def test_places_differ():
    devices = [
        md.CPUDevice(),
        md.CUDADevice(),
        md.CUDADevice(1),
        md.ROCmDevice(),
        md.UnknownDevice(),
    ]
    assert len(set(devices)) == 5
    assert list(map(str, devices)) == ["cpu", "cuda:0", "cuda:1", "cuda:0", "unknown"]


@pytest.mark.parametrize(
    ("spec", "place"),
    [(" CUDA : 1 ", "cuda:1"), ("mps:0", "metal:0"), ("hip:2", "rocm:2"), ("xpu:0", "oneapi:0")],
)
def test_aliases(spec, place):
    assert str(parse_spec(spec)) == place


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: md.as_device("opencel"), "Did you mean 'opencl'"),
        (lambda: md.as_device("cpu:1"), "out of range"),
        (lambda: md.as_device("cuda:x"), "not a whole number"),
        (lambda: md.as_device(3.5), "is not a device"),
        (lambda: md.gpu_device(backend="cdua"), "Did you mean 'cuda'"),
        (lambda: md.gpu_device(-1), "not valid"),
        (lambda: md.gpu_device("cuda"), "backend='cuda'"),
        (lambda: md.gpu_device(99), "out of range"),
        (lambda: md.cpu_device(dtype="int32"), "not a real float"),
        (lambda: md.cpu_device(dtype=np.complex64), "not a real float"),
        (lambda: md.cpu_device(dtype="flaot16"), "Did you mean 'float16'"),
        (lambda: md.cpu_device(dtype="float"), "'float32' or 'float64'"),
        (lambda: md.cpu_device(library="toch"), "Did you mean 'torch'"),
        (lambda: md.cpu_device(library="cupy"), "cupy cannot reach cpu"),
        (lambda: md.cpu_device(dtpye="float16"), "Did you mean 'dtype'"),
        (lambda: md.cpu_device(skip=[0]), "not a function"),
        (lambda: md.cpu_device(scalars=(str,)), "number types"),
        (lambda: md.xla_device("cuda"), "jax.Device"),
        (lambda: md.functional("vulkan"), "Choose from"),
        (lambda: md.DeviceIterator("cpu", [], prefetch=-1), "whole number"),
        (lambda: md.DeviceIterator("cpu", 3), "not iterable"),
    ],
)
def test_bad_input_says_what_to_do(call, message):
    with pytest.raises(md.DeviceError, match=message):
        call()


def test_an_index_out_of_range_lists_the_choices(dev):
    if dev.backend != "cpu":
        with pytest.raises(md.DeviceError, match=f"out of range; choose from: {dev.backend}:0"):
            md.as_device(f"{dev.backend}:99")


def test_each_librarys_spelling_of_a_dtype():
    torch, jnp, mx = need("torch"), need("jax.numpy"), need("mlx.core")
    spellings = ["half", "FP16", "torch.float16", np.half, np.dtype("<f2"), torch.half, jnp.float16]
    assert {md.cpu_device(dtype=s).adaptor.dtype for s in [*spellings, mx.float16]} == {"float16"}
    brains = [torch.bfloat16, jnp.bfloat16, mx.bfloat16, need("ml_dtypes").bfloat16]
    assert {md.cpu_device(dtype=s).adaptor.dtype for s in brains} == {"bfloat16"}


PIECES = [
    *[
        "cpu",
        "gpu",
        "cuda",
        "xla",
        "opencl",
        "auto",
        ":",
        ":",
        "0",
        "1",
        "-1",
        "٣",
        "{",
        "}",
        "[",
        '"',
        "mesh",
    ],
    " ",
    "\0",
    "9" * 5000,
]


@pytest.mark.filterwarnings("ignore::mldevices.DeviceWarning")
@settings(max_examples=400)
@given(st.text() | st.lists(st.sampled_from(PIECES), max_size=5).map("".join))
def test_any_spec_gives_a_device_or_a_device_error(spec):
    try:
        assert isinstance(md.as_device(spec), md.Device)
    except md.DeviceError as error:
        assert len(str(error)) < 2000
