"""Tensors on the dispatch keys of one of torch's own GPUs, over the memory of `runtime.cpp`."""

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
from torch.torch_version import TorchVersion

from mldevices.adaptors.transfer.host import is_dense
from mldevices.sim import recorder
from mldevices.sim.settings import lacking, settings, start_report
from mldevices.sim.torch import (
    Gpu,
    as_kernel,
    kernels,
    on_kernel_of,
    operator,
    untraced,
    with_flags_of,
    without_flags,
)
from mldevices.sim.torch.registration import implement, on_the_cpu
from mldevices.sim.torch.rules import Rules

aten = torch.ops.aten
_LAZY = 1 << 30
_drawing = threading.Lock()
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


class Native(Gpu):
    def __init__(self, runtime: PyDLL, rules: type[Rules] = Rules) -> None:
        self.profile = settings().profile
        self.rules, self.title = rules(self.profile), f"Simulated {self.profile.title}"
        self._runtime = runtime
        self._is_used = False
        os.register_at_fork(after_in_child=partial(setattr, self, "_is_used", False))

    def start(self) -> None:
        """Raise if this process can't use the GPU."""
        raise NotImplementedError

    def _start(self) -> None:
        self.start()
        start_report(self._runtime)
        self._is_used = True

    def _check(self, problem: bytes | None) -> None:
        if problem:
            text = problem.decode(errors="replace")
            raise (self.memory_error if "out of memory" in text else RuntimeError)(text)

    def adopt(self, host: Tensor, device: torch.device) -> Tensor:
        if not self._is_used:
            self._start()
        if host.is_nested or host.is_quantized or host.is_mkldnn:
            lacking("quantized tensors, and no nested ones but the jagged")()
        if host.layout != torch.strided:
            return _assemble(host, [self.adopt(part, device) for part in _parts(host)])
        host, x = without_flags(host), torch.empty(0, dtype=host.dtype)
        self._check(self._runtime.adopt(x._cdata, host._cdata, device.index))
        if recorder.recordings:
            storage = x.untyped_storage()
            storage.allocation = self.counted(storage.nbytes())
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
            self._check(self._runtime.hold_back(host._cdata, device.index))
        else:
            self.wait(device)
        return host

    def expose(self, x: Tensor) -> Tensor:
        if not self._is_used:
            self._start()
        if x.layout != torch.strided:
            return _assemble(x, list(map(self.expose, _parts(x))))
        host = torch.empty(0, dtype=x.dtype)
        self._check(self._runtime.expose(host._cdata, x._cdata))
        return with_flags_of(x, host)

    def follow(self, x: Tensor, host: Tensor) -> None:
        if x.layout == torch.strided:
            return self._check(self._runtime.follow(x._cdata, host._cdata))
        new = self.adopt(host.clone(), x.device)
        if x.is_sparse:
            x.sparse_resize_and_clear_(new.shape, new.sparse_dim(), new.dense_dim())
            aten.copy_sparse_to_sparse_(x, new)
        else:
            on_kernel_of("SparseCsrCPU", aten.resize_as_sparse_.default, x, new)
            for part, values in zip(_parts(x), _parts(new)):
                part.copy_(values)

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
        self._check(self._runtime.reserve(host._cdata, nbytes))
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
    with torch.accelerator.device_index(parts[0].device.index):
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


def register_sparse(gpu: Native, layout: str, names: set[str]) -> None:
    on_cpu, key = f"{layout}CPU", f"{layout}{gpu.key}"
    own = {name: kernels.SPECIAL[name] for name in ("aten::copy_", "aten::_to_copy")}
    for name in {*names, *own}:
        if name in own:
            implement(name, partial(as_kernel, own[name], gpu), key)
        elif name in _CONSTRUCTORS:
            implement(name, partial(_construct, name), key)
        elif name in _STRUCTURAL:
            implement(name, partial(on_kernel_of, on_cpu, operator(name)), key)
        else:
            implement(name, on_the_cpu(gpu, name, on_cpu), key)


@untraced
def _construct(name: str, /, *args: object, **kwargs: object) -> Tensor:
    device: Any = kwargs["device"]
    with torch.accelerator.device_index(device.index):  # A new sparse tensor is on the current GPU.
        return on_kernel_of("SparseCPU", operator(name), *args, **kwargs)


def register_memory(gpu: Native) -> None:
    resize = torch.UntypedStorage.resize_

    def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if storage.device.type != gpu.type:
            return resize(storage, size)
        x = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,))
        host = as_kernel(gpu.expose, x)
        resize(host.untyped_storage(), size)
        gpu.follow(x, host)
        return storage

    torch.UntypedStorage.resize_ = resize_storage
    implement("aten::empty.memory_format", partial(as_kernel, gpu.empty), gpu.key)


def set_build(label: str, **versions: str) -> None:
    """Have torch say that it is another build. Code parses these to choose its way."""
    torch.version.__version__ = torch.version.__version__.partition("+")[0] + label
    torch.__version__ = TorchVersion(torch.version.__version__)
    vars(torch.version).update({"cuda": None, "hip": None, "rocm": None, **versions})
