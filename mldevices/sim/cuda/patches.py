"""What is changed in torch's Python, and in Triton's, for simulated CUDA."""

import inspect
import sys
from functools import wraps
from typing import Any

import torch

from mldevices.devices.hooks import when_imported
from mldevices.sim.cuda.bindings import lacking


def install(runtime: Any) -> None:
    if not torch.version.cuda:
        torch.version.cuda = "13.0"  # Code parses it once CUDA is available.
        for name in "Float Double Half BFloat16 Byte Char Short Int Long Bool".split():  # noqa: SIM905
            setattr(torch.cuda, f"{name}Tensor", _OldType.like(f"{name}Tensor"))
    torch.cuda._device_count_nvml = lambda: -1  # It means that NVML doesn't know.
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.UntypedStorage._share_cuda_ = lacking("sharing of tensors between processes")
    if torch.distributed.is_available():
        _use_gloo(torch.distributed.distributed_c10d)
    when_imported("torch._dynamo", lambda: torch.compiler.set_stance("force_eager"))
    when_imported("torch.utils.cpp_extension", _refuse_extensions)
    when_imported("triton.runtime.jit", _refuse_triton)


class _OldType(type):
    """`torch.cuda.FloatTensor` and its like, which a CPU build refuses to call."""

    @classmethod
    def like(cls, name: str) -> type:
        on_host = getattr(torch, name)
        facts = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True}
        return cls(f"torch.cuda.{name}", (), facts)  # `Tensor.type` goes by this name.

    def __call__(cls: Any, *args: Any, device: Any = None) -> Any:
        return cls.on_host(*args).cuda(device)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.type() == cls.__name__


def _use_gloo(c10d: Any) -> None:
    """Every process group is gloo's, also one that asks for NCCL."""
    make = c10d._new_process_group_helper

    @wraps(make)
    def make_on_gloo(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(make).bind(*args, **kwargs)
        if "nccl" in call.arguments["backend"] or call.arguments["backend"] == "undefined":
            call.arguments.update(
                backend=c10d.Backend("gloo"), backend_options=None, device_id=None
            )
        return make(*call.args, **call.kwargs)

    c10d._new_process_group_helper = make_on_gloo


def _refuse_extensions() -> None:
    extensions: Any = sys.modules["torch.utils.cpp_extension"]
    extensions._join_cuda_home = lacking("CUDA extensions")


def _refuse_triton() -> None:
    sys.modules["triton.runtime.jit"].JITFunction.run = lacking("Triton kernels")
