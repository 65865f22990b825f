"""Each operator in torch's `op_db` takes the dtypes that torch lists for CUDA, and no others."""

import pytest
import torch
from support import dtypes
from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")
KNOWN = {
    "torch._scaled_mm": "torch lists what a newer GPU than an A100 takes",
    "torch._scaled_mm_v2": "the same",
    "torch.ops.aten._flash_attention_forward": "it is not simulated, and says so",
    "torch.ops.aten._efficient_attention_forward": "the same",
}


@pytest.mark.parametrize("info", op_db, ids=lambda info: info.full_name)
def test_an_operator_takes_cudas_dtypes(info):
    torch.manual_seed(0)
    on_cpu, on_cuda, wrong = info.supported_dtypes("cpu"), info.supported_dtypes("cuda"), []
    for dtype in dtypes.dtypes_of(info):
        samples = 1 if dtype in on_cpu & on_cuda else 12
        error = dtypes.error_of(info, dtype, "cuda", samples)
        if (error is None) != (dtype in on_cuda):
            # Where the CPU doesn't do as torch lists either, the samples prove nothing.
            if (dtypes.error_of(info, dtype, "cpu", samples) is None) == (dtype in on_cpu):
                wrong.append((dtype, error))
    assert bool(wrong) == (info.full_name in KNOWN), wrong
