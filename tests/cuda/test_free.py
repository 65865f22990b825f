"""``gpu_device("free")`` through NVML."""

import os

import pytest
from support import python
from support.jobs import started

pytestmark = pytest.mark.standin
SECOND = "GPU-01010101-0101-0101-0101-010101010101"


@pytest.mark.parametrize(
    ("env", "spec"),
    [
        ({}, "cuda:1"),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, "cuda:0"),
        ({"CUDA_VISIBLE_DEVICES": f"{SECOND[:9]},GPU-00"}, "cuda:0"),
        ({"STANDIN_SECOND_IS_FASTER": "1"}, "cuda:0"),
        ({"STANDIN_SECOND_IS_FASTER": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "cuda:1"),
    ],
)
def test_the_emptiest_is_found_with_no_context(env, spec):
    code = """
        import cuda_standin, torch, pytest, mldevices as md
        cuda_standin.set_room(0, 1 << 30)
        with pytest.raises(md.DeviceError, match="has 1.0 GiB"):
            md.gpu_device("free", min_memory="8GiB")
        print(md.gpu_device("free"), md.as_device("cuda:free", min_memory="2GiB"))
        assert not cuda_standin.has_context(0) and not cuda_standin.has_context(1)
    """
    assert python(code, env={"TMPDIR": os.getcwd(), **env}).split() == [spec] * 2


def test_a_claim_follows_the_gpu_and_not_its_index():
    call, setup = 'md.gpu_device("free")', "import cuda_standin, torch"
    with started(1, call, setup, CUDA_VISIBLE_DEVICES=SECOND) as (_, only):
        assert only == ["cuda:0"]
        with started(1, call, setup, CUDA_VISIBLE_DEVICES="1,0") as (_, other):
            assert other == ["cuda:1"]
            with started(2, call, setup) as (_, shared):
                assert sorted(shared) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_cupy_touches_only_the_chosen_gpu(prefetch):
    code = f"""
        import cuda_standin, cupy, numpy as np, mldevices as md
        cuda_standin.set_room(0, 1 << 30)
        dev = md.gpu_device("free", library="cupy")
        (x,) = md.DeviceIterator(dev, [np.ones(2)], {prefetch})
        assert (x.device.id, (x | md.cpu_device()).tolist()) == (1, [1, 1])
        dev.synchronize(), dev.memory_info(), dev.empty_cache()
        assert not cuda_standin.has_context(0)
    """
    python(code, env={"TMPDIR": os.getcwd()})


def test_under_mig_the_memory_is_the_instances():
    code = """
        import cuda_standin, torch, pytest, mldevices as md
        with pytest.raises(md.DeviceError, match="has 4.0 GiB"):
            md.gpu_device("free", min_memory="8GiB")
    """
    python(code, env={"TMPDIR": os.getcwd(), "STANDIN_MIG": "1"})
