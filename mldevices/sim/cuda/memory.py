"""Tensors on CUDA's own dispatch keys, over the CPU's memory."""

from typing import Any

import torch

from mldevices.sim.cuda import bindings, report
from mldevices.sim.torch.gpu import Gpu, on_kernel_of, with_flags_of, without_flags

aten = torch.ops.aten
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)


def _check(problem: bytes | None) -> None:
    if problem:
        text = problem.decode(errors="replace")
        raise (torch.OutOfMemoryError if "out of memory" in text else RuntimeError)(text)


class Cuda(Gpu):
    type, key = "cuda", "CUDA"

    def __init__(self, runtime: Any) -> None:
        self._runtime = runtime
        self._is_used = False

    def after_fork(self) -> None:
        self._is_used = False

    def place(self, device: Any) -> Any:
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device

    def _start(self) -> None:
        torch.cuda.init()  # This refuses in a fork of a process that has used CUDA.
        report.begin(self._runtime)
        self._is_used = True

    def adopt(self, host: Any, device: Any) -> Any:
        if not self._is_used:
            self._start()
        if host.is_nested or host.is_quantized or host.is_mkldnn:
            bindings.lacking("quantized tensors, and no nested ones but the jagged")()
        if host.layout != torch.strided:
            return _assemble(host, [self.adopt(part, device) for part in _parts(host)])
        host, x = without_flags(host), torch.empty(0, dtype=host.dtype)
        _check(self._runtime.adopt(x._cdata, host._cdata, device.index))
        return x

    def expose(self, x: Any) -> Any:
        if not self._is_used:
            self._start()
        if x.layout != torch.strided:
            return _assemble(x, list(map(self.expose, _parts(x))))
        host = torch.empty(0, dtype=x.dtype)
        _check(self._runtime.expose(host._cdata, x._cdata))
        return with_flags_of(x, host)

    def follow(self, x: Any, host: Any) -> None:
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

    def generator(self, given: Any, device: Any) -> Any:
        return given or torch.cuda.default_generators[device.index]


def _parts(x: Any) -> list[Any]:
    if x.is_sparse:
        return [x._indices(), x._values()]
    if x.layout in _BY_ROWS:
        return [x.crow_indices(), x.col_indices(), x.values()]
    return [x.ccol_indices(), x.row_indices(), x.values()]


def _assemble(like: Any, parts: list[Any]) -> Any:
    """Return a sparse tensor over `parts`, which it doesn't copy."""
    options = {"dtype": like.dtype, "layout": like.layout, "device": parts[0].device}
    if like.is_sparse:
        return aten._sparse_coo_tensor_unsafe(
            *parts, like.shape, is_coalesced=like.is_coalesced(), **options
        )
    with torch.cuda.device_of(parts[0]):
        return aten._sparse_compressed_tensor_unsafe(*parts, like.shape, **options)
