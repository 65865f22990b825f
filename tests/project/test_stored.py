"""What users stored must open in every later release. Never regenerate these fixtures."""

import base64
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import HOME, need, python

import mldevices as md
from mldevices.devices.values import restore_device

STORED = Path(__file__).parent / "stored"


def stored(name):
    return pickle.loads(base64.b64decode((STORED / name).read_text()))


def test_devices_of_format_1():
    cpu, cuda, opencl, xla, adaptor = stored("devices-1.b64")
    assert repr(cpu) == "CPUDevice('cpu', dtype='float16', scalars=(<class 'float'>,))"
    assert (cuda, opencl) == (md.CUDADevice(1), md.OpenCLDevice(1))
    assert (repr(xla), xla) == ("XLADevice('xla:0', library='jax')", md.cpu_device())
    assert adaptor(np.ones(1)).dtype == "float32"


def test_a_sharded_device_of_format_1():
    need("jax")
    assert str((np.ones(2, "float32") | stored("sharded-1.b64")).sharding.spec).count("data") == 1


def test_a_piped_loader_of_format_1():
    loader = stored("loader-1.b64")
    assert (type(loader), list(loader)) == (md.DeviceIterator, [1, 2])


def test_wrappers_of_format_1():
    need("scipy")
    raw, masked, sparse = stored("wrappers-1.b64")
    assert (raw | HOME).tolist() == ["ab", "ç"]
    assert (masked | HOME).filled().tolist() == [-1, 2]
    matrix = sparse | HOME.with_options(dtype="float32")
    assert (type(matrix).__name__, matrix.toarray().tolist()) == ("dia_matrix", [[1, 0], [0, 1]])


def test_wrappers_pickle_on_every_device(dev):
    sparse = need("scipy.sparse").eye_array(2, dtype="float32", format="dia")
    data = np.array(["ab"]), np.ma.array(np.float32([1, 2]), mask=[1, 0]), sparse
    for original in data:
        there = original | dev
        if isinstance(there, md.RawArray | md.MaskedArray | md.SparseArray):
            copy = pickle.loads(pickle.dumps(there))
            assert (type(copy), md.get_device(copy)) == (type(there), dev)
            assert str(copy | HOME) == str(original)


def test_numpy_data_on_the_sim_device():
    python(f"""
        import base64, pickle, mldevices as md
        dev, found, x = pickle.loads(base64.b64decode(open("{STORED}/sim-array-1.b64").read()))
        assert dev == found == md.get_device(x) == "sim:0"
        assert (x | md.cpu_device() | found | md.cpu_device()).tolist() == [1, 2]
    """)


@pytest.mark.slow
def test_a_generator_of_the_sim_device():
    if not hasattr(need("torch")._C, "_acc"):
        pytest.skip("this torch is too old for the sim device")
    python(f"""
        import base64, pickle, zlib, torch
        data = zlib.decompress(base64.b64decode(open("{STORED}/sim-generator-1.zlib.b64").read()))
        generator = pickle.loads(data)
        assert (generator.device.type, generator.initial_seed()) == ("sim", 3)
        older = b"cmldevices.devices.libraries.torch_sim.module\\n_SimGenerator\\n."
        assert pickle.loads(older) is type(generator)
    """)


def test_a_newer_format_is_refused():
    with pytest.raises(md.DeviceError, match="Upgrade"):
        restore_device(2, {})
