"""Giving torch's dispatcher a kernel for each operator on a simulated GPU."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch import Gpu, as_kernel, kernels, on_kernel_of, operator, untraced

# These have a kernel for all devices, which would choose by the device or make several calls.
# TorchScript's tracer looks through `convolution`, and records the `_convolution` that it calls.
CONVOLUTIONS = ("aten::_convolution", "aten::convolution_backward")
_WHOLE = (*CONVOLUTIONS, "aten::clone")
with_kernel = torch._C._dispatch_get_registrations_for_dispatch_key
_tensor_as_array = torch.Tensor.__array__
# A registration lasts as long as its library.
_libraries: dict[str, torch.library.Library] = {}


def library(space: str = "aten") -> torch.library.Library:
    """Return what registers the kernels of a namespace. That of "_" registers fallbacks."""
    if space not in _libraries:
        _libraries[space] = torch.library.Library(space, "IMPL")
    return _libraries[space]


@contextmanager
def replacing() -> Iterator[None]:
    """torch warns when one of its own kernels is replaced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def implement(name: str, kernel: Callable[..., object], *keys: str) -> None:
    for key in keys:
        library(name.partition("::")[0]).impl(name, kernel, key, allow_override=True)


@cache
def _kernel_for(gpu: Gpu, name: str, cpu_key: str) -> Callable[..., object]:
    op = operator(name)
    if op.is_view or name.startswith("aten::set_.source"):
        return partial(on_kernel_of, cpu_key, op)
    return partial(as_kernel, kernels.run, gpu, op)


@untraced
def _call(gpu: Gpu, name: str, cpu_key: str, /, *args: object, **kwargs: object) -> object:
    return _kernel_for(gpu, name, cpu_key)(*args, **kwargs)


def on_the_cpu(gpu: Gpu, name: str, cpu_key: str = "CPU") -> Callable[..., object]:
    """Return the usual kernel. Looking up every operator at the start would take a second."""
    return partial(_call, gpu, name, cpu_key)


def register(gpu: Gpu) -> set[str]:
    """Register the kernels for dense tensors, and return their operators' names."""
    own = {name: partial(as_kernel, kernel, gpu) for name, kernel in kernels.SPECIAL.items()}
    usual = (name for name in (*with_kernel("CPU"), *_WHOLE) if name.startswith("aten::"))
    chosen = {name: on_the_cpu(gpu, name) for name in usual} | own
    for name, kernel in chosen.items():
        implement(name, kernel, gpu.key)
    for name, parts in kernels.FUSED.items():
        implement(name, partial(untraced(parts), gpu), f"Autograd{gpu.key}", gpu.key)
    library("_").fallback(partial(as_kernel, kernels.run, gpu), gpu.key)
    adapt_torch(gpu)
    return {*chosen, *kernels.FUSED}


def adapt_torch(gpu: Gpu) -> None:
    """Change what torch does for a device without asking the dispatcher."""

    def new_storage(cls: type, *args: object, **kwargs: Any) -> torch.UntypedStorage:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != gpu.type:
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(torch.UntypedStorage(*args))
        return as_kernel(gpu.adopt, host, gpu.place(torch.device(device))).untyped_storage()

    def as_array(x: torch.Tensor, *args: object, **kwargs: object) -> object:
        try:
            return _tensor_as_array(x, *args, **kwargs)
        except TypeError as error:
            if x.device.type == gpu.type:
                recorder.end_at_user(error)
            raise

    torch.Tensor.__array__ = as_array
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    torch.UntypedStorage.new = lambda storage: torch.UntypedStorage(device=storage.device)
    # Autograd's own threads have no line of the user's to report. And it starts them only once, so
    # this device would have none if a backward pass had come before it.
    torch.autograd.set_multithreading_enabled(False)
