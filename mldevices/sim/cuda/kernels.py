"""The kernels on CUDA's own dispatch keys, which are ROCm's too."""

from ctypes import PyDLL
from functools import partial

import torch
from torch import Tensor

from mldevices.sim import recorder
from mldevices.sim.cuda import cuda_only, libraries
from mldevices.sim.torch import (
    as_kernel,
    kernels,
    native,
    on_kernel_of,
    operator,
    registration,
    untraced,
)
from mldevices.sim.torch.kernels import has_kernel
from mldevices.sim.torch.registration import implement, on_the_cpu, with_kernel


class Cuda(native.Native):
    type, key = "cuda", "CUDA"
    full = "CUDA is out of memory"

    def place(self, device: torch.device) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def start(self) -> None:
        torch.cuda.init()  # This refuses in a fork of a process that has used CUDA.

    def before_sending(self, host: Tensor, device: torch.device) -> None:
        is_plain = host.layout == torch.strided and host.numel()
        if self.profile.backend == "rocm" and is_plain and not host.is_pinned():
            # HIP waits by itself, which torch's sync debug mode doesn't see.
            recorder.note_wait("a pageable upload", is_asked_for=True)
            self.wait(device)

    def generator(self, given: torch.Generator | None, device: torch.device) -> torch.Generator:
        return given or torch.cuda.default_generators[device.index]


def install(runtime: PyDLL) -> None:
    """Put our kernels on CUDA's keys. In a CUDA build, none of torch's own may be left there."""
    gpu = Cuda(runtime)
    with registration.replacing():
        done = registration.register(gpu)
        for layout in ("Sparse", "SparseCsr"):
            names = {*with_kernel(f"{layout}CPU"), *with_kernel(f"{layout}CUDA")}
            native.register_sparse(gpu, layout, names)
            registration.library("_").fallback(
                partial(as_kernel, kernels.run, gpu), f"{layout}CUDA"
            )
        _replace_the_rest(gpu, set(with_kernel("CUDA")) - done)
        native.register_memory(gpu)
        cuda_only.install(gpu)
        libraries.install(gpu)
        for key in ("QuantizedCUDA", "NestedTensorCUDA"):
            for name in with_kernel(key):
                implement(name, on_the_cpu(gpu, name), key)

        if torch.distributed.is_available():
            from mldevices.sim.cuda import nccl

            nccl.install(gpu)

    load_library = torch.ops.load_library

    def load_extension(path: str) -> None:
        """An extension's kernels for CUDA are replaced by its kernels for the CPU."""
        before = set(with_kernel("CUDA"))
        load_library(path)
        with registration.replacing():
            _replace_the_rest(gpu, set(with_kernel("CUDA")) - before)

    torch.ops.load_library = load_extension


@untraced
def _decomposed(name: str, /, *args: object, **kwargs: object) -> object:
    return operator(name)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@untraced
def _composite(name: str, /, *args: object, **kwargs: object) -> object:
    return on_kernel_of("CPU", operator(name), *args, **kwargs)


def _replace_the_rest(gpu: Cuda, names: set[str]) -> None:
    """An operator with a kernel for all devices takes that, as it does in a CPU build."""
    for name in names:
        if has_kernel(name, "CPU"):
            implement(name, on_the_cpu(gpu, name), "CUDA")
        elif has_kernel(name, "CompositeImplicitAutograd"):
            implement(name, partial(_decomposed, name), "CUDA", "AutogradCUDA")
        elif has_kernel(name, "CompositeExplicitAutograd"):
            implement(name, partial(_composite, name), "CUDA")
        else:
            implement(name, on_the_cpu(gpu, name), "CUDA")
