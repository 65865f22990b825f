"""What a ROCm build says of itself, and what mldevices does there and nowhere else."""

import numpy as np
import pytest
import torch

import mldevices as md
from mldevices.testing import simulate


def test_the_build_and_the_gpu():
    assert torch.version.cuda is None and torch.version.hip and "+rocm" in torch.__version__
    found = torch.cuda.get_device_properties(0)
    assert (found.gcnArchName[:6], found.warp_size) == ("gfx942", 64)
    assert torch.cuda.get_device_capability() == (9, 4) and torch.cuda.is_tf32_supported()
    assert torch.backends.cudnn.version() > 3_000_000 and torch.cuda.get_arch_list() == ["gfx942"]
    dev = md.gpu_device()
    assert (dev, dev.name, md.functional("cuda")) == (md.ROCmDevice(), found.name, False)


def test_errors_are_hips():
    with pytest.raises(torch.OutOfMemoryError, match=r"^HIP out of memory\. "):
        torch.empty(1 << 30, device="cuda")
    with pytest.raises(RuntimeError, match=r"^HIP error: invalid device ordinal"):
        torch.ones(1, device="cuda:7")
    with pytest.raises(NotImplementedError, match=r"Simulated ROCm .* AMD SMI"):
        torch.cuda.utilization()
    layer = torch.nn.GRU(1, 1).cuda().eval()
    with pytest.raises(RuntimeError, match=r"^miopen RNN backward can only"):
        layer(torch.ones(1, 1, device="cuda"))[0].backward()


def test_float8_is_of_another_kind():
    def product(dtype):
        a, one = torch.ones(16, 16, device="cuda").to(dtype), torch.ones((), device="cuda")
        return torch._scaled_mm(a, a.T, one, one, out_dtype=torch.float32)

    assert product(torch.float8_e4m3fnuz).eq(16).all()
    with pytest.raises(RuntimeError, match="takes only float8_e4m3fnuz"):
        product(torch.float8_e4m3fn)


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("make", [torch.ones, np.ones, lambda shape: torch.ones(shape).T])
def test_a_small_upload_does_not_wait_where_to_would(make, dtype, count):
    batch = [make((2, i + 1)) for i in range(count)]
    with simulate() as record:
        torch.ones(1).to("cuda", non_blocking=True)
    assert [wait.what for wait in record.waits] == ["a pageable upload"]
    with simulate() as record:
        sent = batch | md.gpu_device(non_blocking=True, dtype=dtype)
    assert record.waits == []
    assert [x.tolist() for x in sent] == [x.tolist() for x in batch]
