"""Tensors on CUDA's own dispatch keys, over the CPU's memory, and their kernels."""

import hashlib
import math
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from ctypes import PyDLL
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mldevices.adaptors.transfer.host import is_dense
from mldevices.sim import recorder
from mldevices.sim.cuda import bindings, cuda_only, libraries, start_report
from mldevices.sim.torch import (
    Gpu,
    as_kernel,
    counted,
    kernels,
    on_kernel_of,
    operator,
    registration,
    untraced,
    with_flags_of,
    without_flags,
)
from mldevices.sim.torch.kernels import has_kernel
from mldevices.sim.torch.registration import implement, on_the_cpu, with_kernel

aten = torch.ops.aten
_LAZY = 1 << 30
_drawing = threading.Lock()
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def _check(problem: bytes | None) -> None:
    if problem:
        text = problem.decode(errors="replace")
        raise (torch.OutOfMemoryError if "out of memory" in text else RuntimeError)(text)


class Cuda(Gpu):
    type, key = "cuda", "CUDA"

    def __init__(self, runtime: PyDLL) -> None:
        self._runtime = runtime
        self._is_used = False

    def after_fork(self) -> None:
        self._is_used = False

    def place(self, device: torch.device) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def _start(self) -> None:
        torch.cuda.init()  # This refuses in a fork of a process that has used CUDA.
        start_report(self._runtime)
        self._is_used = True

    def adopt(self, host: Tensor, device: torch.device) -> Tensor:
        if not self._is_used:
            self._start()
        if host.is_nested or host.is_quantized or host.is_mkldnn:
            bindings.lacking("quantized tensors, and no nested ones but the jagged")()
        if host.layout != torch.strided:
            return _assemble(host, [self.adopt(part, device) for part in _parts(host)])
        host, x = without_flags(host), torch.empty(0, dtype=host.dtype)
        _check(self._runtime.adopt(x._cdata, host._cdata, device.index))
        if recorder.recordings:
            storage = x.untyped_storage()
            storage.allocation = counted(storage.nbytes())
        return x

    def wait(self, device: torch.device) -> None:
        self._runtime.wait_for_current_stream(device.index)

    def before_using(self, host: Tensor) -> None:
        if host.layout == torch.strided and host.numel() and host.is_pinned():
            self._runtime.deliver_to(host._cdata)

    def arriving(self, host: Tensor, device: torch.device, is_new: bool) -> Tensor:
        """torch pins a new target. The driver waits for a copy to memory that is not pinned."""
        if host.layout != torch.strided or not host.numel():
            return host
        if is_new:
            host = torch.empty_like(host, pin_memory=True).copy_(host)
        if host.is_pinned() and is_dense(host.shape, host.stride(), 1):
            _check(self._runtime.hold_back(host._cdata, device.index))
        else:
            self.wait(device)
        return host

    def expose(self, x: Tensor) -> Tensor:
        if not self._is_used:
            self._start()
        if x.layout != torch.strided:
            return _assemble(x, list(map(self.expose, _parts(x))))
        host = torch.empty(0, dtype=x.dtype)
        _check(self._runtime.expose(host._cdata, x._cdata))
        return with_flags_of(x, host)

    def follow(self, x: Tensor, host: Tensor) -> None:
        if x.layout == torch.strided:
            return _check(self._runtime.follow(x._cdata, host._cdata))
        new = self.adopt(host.clone(), x.device)
        if x.is_sparse:
            x.sparse_resize_and_clear_(new.shape, new.sparse_dim(), new.dense_dim())
            aten.copy_sparse_to_sparse_(x, new)
        else:
            on_kernel_of("SparseCsrCPU", aten.resize_as_sparse_.default, x, new)
            for part, values in zip(_parts(x), _parts(new)):
                part.copy_(values)

    def generator(self, given: torch.Generator | None, device: torch.device) -> torch.Generator:
        return given or torch.cuda.default_generators[device.index]

    def drawing(self, generator: torch.Generator) -> AbstractContextManager[torch.Generator]:
        """Each draw has a stream of its own, so one seed gives other numbers than on the CPU."""
        with _drawing:
            offset = generator.get_offset()
            generator.set_offset(offset + 4)
        digest = hashlib.blake2b(f"{generator.initial_seed()} {offset}".encode(), digest_size=4)
        return nullcontext(torch._C.Generator().manual_seed(int.from_bytes(digest.digest())))

    def empty(self, size: list[int], *args: object, **options: Any) -> Tensor:
        """A GPU may have more memory than the host, and a program may take it and not touch it."""
        dtype = options.get("dtype") or torch.get_default_dtype()
        nbytes = math.prod(size) * dtype.itemsize
        if nbytes < _LAZY or options.get("memory_format") not in (None, torch.contiguous_format):
            return kernels.run(self, aten.empty.memory_format, size, *args, **options)
        host = torch.empty(0, dtype=dtype, device="cpu")
        _check(self._runtime.reserve(host._cdata, nbytes))
        return self.adopt(host.resize_(size), self.place(options["device"]))


def _parts(x: Tensor) -> list[Tensor]:
    if x.is_sparse:
        return [x._indices(), x._values()]
    if x.layout in _BY_ROWS:
        return [x.crow_indices(), x.col_indices(), x.values()]
    return [x.ccol_indices(), x.row_indices(), x.values()]


def _assemble(like: Tensor, parts: list[Tensor]) -> Tensor:
    """Return a sparse tensor over `parts`, which it doesn't copy."""
    options = {"dtype": like.dtype, "layout": like.layout, "device": parts[0].device}
    if like.is_sparse:
        return aten._sparse_coo_tensor_unsafe(
            *parts, like.shape, is_coalesced=like.is_coalesced(), **options
        )
    with torch.cuda.device_of(parts[0]):
        return aten._sparse_compressed_tensor_unsafe(*parts, like.shape, **options)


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


def install(runtime: PyDLL) -> None:
    """Put our kernels on CUDA's keys. In a CUDA build, none of torch's own may be left there."""
    gpu = Cuda(runtime)
    os.register_at_fork(after_in_child=gpu.after_fork)
    with registration.replacing():
        done = registration.register(gpu)
        for layout in ("Sparse", "SparseCsr"):
            _register_sparse(gpu, layout)
        _replace_the_rest(gpu, set(with_kernel("CUDA")) - done)
        implement("aten::empty.memory_format", partial(as_kernel, gpu.empty), "CUDA")
        cuda_only.install(gpu)
        libraries.install(gpu)
        for key in ("QuantizedCUDA", "NestedTensorCUDA"):
            for name in with_kernel(key):
                implement(name, on_the_cpu(gpu, name), key)

        if torch.distributed.is_available():
            from mldevices.sim.cuda import nccl

            nccl.install(gpu)

    load_library, resize = torch.ops.load_library, torch.UntypedStorage.resize_

    def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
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
    own = {name: kernels.SPECIAL[name] for name in ("aten::copy_", "aten::_to_copy")}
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
def _construct(name: str, /, *args: object, **kwargs: object) -> Tensor:
    with torch.cuda.device(kwargs["device"]):  # A new sparse tensor is on the current GPU.
        return on_kernel_of("SparseCPU", operator(name), *args, **kwargs)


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
