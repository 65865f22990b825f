"""What simulated CUDA changes in torch's Python, and in Triton's, once torch is imported."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from mldevices.devices.hooks import when_imported
from mldevices.sim.settings import lacking, settings
from mldevices.sim.torch.native import set_build


def patch() -> None:
    if not (torch.version.cuda or torch.version.hip):
        for name in "Float Double Half BFloat16 Byte Char Short Int Long Bool".split():  # noqa: SIM905
            setattr(torch.cuda, f"{name}Tensor", _OldType.like(f"{name}Tensor"))
    if settings().profile.backend == "rocm":
        set_build("+rocm7.2", hip="7.2.0", rocm="7.2.0")
    elif not torch.version.cuda:
        torch.version.cuda, torch.version.hip = "13.0", None  # Code parses the first.
    torch.set_default_tensor_type = _with_cudas_types(torch.set_default_tensor_type)
    _profile_only_the_host(torch.autograd.profiler.profile)
    torch.cuda._device_count_nvml = lambda: -1  # It means that NVML doesn't know.
    torch.cuda._device_count_amdsmi = lambda: -1
    torch.cuda._get_pynvml_handler = lacking("sensors, and no other figures of NVML")
    torch.cuda._get_amdsmi_handler = lacking("sensors, and no other figures of AMD SMI")
    torch.cuda.list_gpu_processes = torch.cuda.memory.list_gpu_processes = lacking("NVML")
    for name in {"MemPool", "GreenContext", "LocalizedAllocator"} & set(vars(torch.cuda)):
        getattr(torch.cuda, name).__new__ = lacking(name)
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.UntypedStorage._share_cuda_ = lacking("sharing of tensors between processes")
    when_imported("torch.utils.cpp_extension", _refuse_extensions)
    when_imported("triton.runtime.jit", _refuse_triton)


def _profile_only_the_host(profile: Any) -> None:
    """There are no kernels to time, and torch would complain of that at each operator."""
    start = profile.__init__

    @wraps(start)
    def start_on_host(self: Any, *args: object, **kwargs: object) -> None:
        start(self, *args, **{**kwargs, "use_cpu": True})
        activities = torch.profiler.ProfilerActivity
        if getattr(self, "use_device", None) == "cuda":
            self.profiler_kind = torch.autograd.ProfilerState.KINETO
            self.kineto_activities = self.kineto_activities - {activities.CUDA}

    profile.__init__ = start_on_host


def _with_cudas_types(set_type: Callable[[object], None]) -> Callable[[object], None]:
    is_on_cuda = False

    @wraps(set_type)
    def set_default_tensor_type(cls: Any) -> None:
        nonlocal is_on_cuda
        name = cls if isinstance(cls, str) else cls.__name__
        is_cudas = name.startswith("torch.cuda.") or getattr(cls, "is_cuda", False) is True
        set_type(f"torch.{name.rpartition('.')[2]}" if is_cudas else cls)
        if is_cudas or is_on_cuda:
            torch.set_default_device("cuda" if is_cudas else None)
        is_on_cuda = is_cudas

    return set_default_tensor_type


class _OldType(type):
    """`torch.cuda.FloatTensor` and its like, which a CPU build refuses to call."""

    @classmethod
    def like(cls, name: str) -> type:
        on_host = getattr(torch, name)
        facts = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True}
        return cls(f"torch.cuda.{name}", (), facts)  # `Tensor.type` goes by this name.

    def __call__(cls: Any, *args: object, device: object = None) -> Tensor:
        return cls.on_host(*args).cuda(device)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.type() == cls.__name__


def _refuse_extensions() -> None:
    extensions: Any = sys.modules["torch.utils.cpp_extension"]
    extensions._join_cuda_home = lacking("CUDA extensions")


def _refuse_triton() -> None:
    sys.modules["triton.runtime.jit"].JITFunction.run = lacking("Triton kernels")
