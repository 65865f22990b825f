"""Between libraries, an array keeps its meaning or is refused."""

import numpy as np
import pytest
from support import HOME, need, python

import mldevices as md

HALF = md.cpu_device(dtype="float16")


def test_what_another_library_would_lose_is_refused():
    torch = need("torch")

    class Metres(np.ndarray):
        pass

    length = np.ones(2).view(Metres)
    length.unit = "m"
    assert type(length | HALF) is Metres
    with pytest.raises(md.DeviceError, match=r"x\[0\] is a Metres"):
        [length] | md.cpu_device(library="torch")
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(md.DeviceError, match=r"x\[0\] is a special tensor"):
        [masked] | HOME
    with pytest.raises(md.DeviceError, match=r"x\[0\] is float8_e5m2, which mlx cannot hold"):
        [torch.ones(1).to(torch.float8_e5m2)] | md.cpu_device(library=need("mlx.core"))


def test_a_lazy_conjugate_is_resolved():
    z = need("torch").tensor([1 + 2j])
    assert [x.tolist() for x in (z, z.conj(), z.conj().imag) | HOME] == [[1 + 2j], [1 - 2j], [-2]]


def test_bfloat16_without_ml_dtypes():
    need("torch"), need("mlx.core")
    python("""
        import sys
        sys.modules["ml_dtypes"] = None
        import mldevices as md, numpy as np, pytest, torch
        x = np.float32([1.5]) | md.cpu_device(library="torch", dtype="bfloat16")
        with pytest.raises(md.DeviceError, match="pip install ml_dtypes"):
            x | md.cpu_device(library="numpy")
        assert (x | md.cpu_device(library="numpy", dtype="float32")).tolist() == [1.5]
        back = md.cpu_device(library="torch")(x | md.cpu_device(library="mlx"))
        assert back.dtype == torch.bfloat16 and back.tolist() == [1.5]
    """)
