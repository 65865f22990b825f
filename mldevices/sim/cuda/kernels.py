"""Putting our kernels on CUDA's keys. In a CUDA build, none of torch's own may be left there."""

import os
from functools import partial
from typing import Any

import torch

from mldevices.sim.cuda import batch_norm
from mldevices.sim.cuda.memory import Cuda
from mldevices.sim.torch import kernels, registration, special
from mldevices.sim.torch.gpu import as_kernel, on_kernel_of, operator, untraced
from mldevices.sim.torch.kernels import has_kernel
from mldevices.sim.torch.registration import implement, on_the_cpu, with_kernel

# These only put a sparse tensor together or take it apart, so the CPU's serve any device.
_STRUCTURAL = frozenset(
    f"aten::{name}"
    for name in """sparse_dim dense_dim _dimI _dimV _nnz is_coalesced _coalesced_ sparse_resize_
    sparse_resize_and_clear_ copy_sparse_to_sparse_""".split()  # noqa: SIM905
)
_CONSTRUCTORS = (
    "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors",
)


def install(runtime: Any) -> None:
    gpu = Cuda(runtime)
    os.register_at_fork(after_in_child=gpu.after_fork)
    with registration.replacing():
        done = registration.register(gpu)
        for layout in ("Sparse", "SparseCsr"):
            _register_sparse(gpu, layout)
        _replace_the_rest(gpu, set(with_kernel("CUDA")) - done)
        for name, kernel in batch_norm.KERNELS.items():
            implement(name, partial(as_kernel, kernel), "CUDA")
        for key in ("QuantizedCUDA", "NestedTensorCUDA"):
            for name in with_kernel(key):
                implement(name, on_the_cpu(gpu, name), key)

    load_library, resize = torch.ops.load_library, torch.UntypedStorage.resize_

    def resize_storage(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize(storage, size)
        x = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,))
        host = as_kernel(gpu.expose, x)
        resize(host.untyped_storage(), size)
        gpu.follow(x, host)
        return storage

    def load_extension(path: str) -> None:
        """An extension's kernels for CUDA are replaced by its kernels for the CPU."""
        before = set(with_kernel("CUDA"))
        load_library(path)
        with registration.replacing():
            _replace_the_rest(gpu, set(with_kernel("CUDA")) - before)

    torch.ops.load_library, torch.UntypedStorage.resize_ = load_extension, resize_storage


def _register_sparse(gpu: Cuda, layout: str) -> None:
    on_cpu, key = f"{layout}CPU", f"{layout}CUDA"
    own = {name: special.KERNELS[name] for name in ("aten::copy_", "aten::_to_copy")}
    for name in {*with_kernel(on_cpu), *with_kernel(key), *own}:
        if name in own:
            implement(name, partial(as_kernel, own[name], gpu), key)
        elif name in _CONSTRUCTORS:
            implement(name, partial(_construct, name), key)
        elif name in _STRUCTURAL:
            implement(name, partial(on_kernel_of, on_cpu, operator(name)), key)
        else:
            implement(name, on_the_cpu(gpu, name, on_cpu), key)
    registration.library("_").fallback(partial(as_kernel, kernels.run, gpu), key)


@untraced
def _construct(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.cuda.device(kwargs["device"]):  # A new sparse tensor is on the current GPU.
        return on_kernel_of("SparseCPU", operator(name), *args, **kwargs)


@untraced
def _decomposed(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return operator(name)._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@untraced
def _composite(name: str, /, *args: Any, **kwargs: Any) -> Any:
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
