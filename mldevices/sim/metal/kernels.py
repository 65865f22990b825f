"""Tensors on MPS's own dispatch keys. An operator has a kernel here if it has one on a Mac."""

import os
import warnings
from collections.abc import Callable
from ctypes import PyDLL
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from mldevices.sim import recorder
from mldevices.sim.metal import bindings, rules, texts
from mldevices.sim.metal.operators import on_a_mac
from mldevices.sim.torch import as_kernel, kernels, native, operator, registration, untraced
from mldevices.sim.torch.registration import implement, on_the_cpu, with_kernel
from mldevices.sim.torch.rules import Given

aten = torch.ops.aten
_DEVICE = torch.device("mps", 0)
_MOST_DIMENSIONS = 16
_WIDE = (torch.float64, torch.complex128)
_FLOAT8_WITH_KERNELS = (torch.float8_e4m3fn,) if torch.__version__ >= "2.15" else ()
_BOTH = ("AutogradMPS", "MPS")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _check_computable(dtype: torch.dtype) -> None:
    """A tensor of float8 can be held and copied, but not cast or given to a kernel."""
    if dtype in _WIDE:
        raise TypeError(texts.GIVEN_FLOAT64)
    if dtype.itemsize == 1 and dtype.is_floating_point and dtype not in _FLOAT8_WITH_KERNELS:
        raise TypeError(texts.GIVEN_FLOAT8.format(str(dtype).removeprefix("torch.").capitalize()))


class Metal(native.Native):
    type, key = "mps", "MPS"
    fuses_attention = False
    full, memory_error = "MPS backend out of memory", RuntimeError
    _started_in: int | None = None
    _has_warned = False

    def place(self, device: torch.device) -> torch.device:
        return _DEVICE

    def start(self) -> None:
        self._started_in = self._started_in or os.getpid()
        if self._started_in != os.getpid():
            raise RuntimeError(
                "Metal was used before this process forked, and on a Mac the child would crash. "
                "Use the start method 'spawn', which is a Mac's default."
            )

    def adopt(self, host: Tensor, device: torch.device) -> Tensor:
        if host.dtype in _WIDE:
            raise TypeError(texts.MAKES_FLOAT64)
        if host.dim() > _MOST_DIMENSIONS:
            raise RuntimeError(texts.DIMENSIONS.format(_MOST_DIMENSIONS, host.dim()))
        return super().adopt(host, device)

    def expose(self, x: Tensor) -> Tensor:
        _check_computable(x.dtype)
        return super().expose(x)

    def face(self, x: Any) -> Any:
        return super().expose(x) if isinstance(x, Tensor) and x.is_mps else x

    def generator(self, given: torch.Generator | None, device: torch.device) -> torch.Generator:
        return given or torch._C._mps_get_default_generator()

    def note_fallback(self, op: OpOverload) -> None:
        """A Mac warns once in a process, whatever the operator."""
        recorder.note_wait("fall back to the CPU")
        self.wait(_DEVICE)
        if not self._has_warned:
            self._has_warned = True
            frame, text = recorder.user_frame(), texts.FALLS_BACK.format(op.name())
            warnings.warn_explicit(text, UserWarning, frame.f_code.co_filename, frame.f_lineno)


def _check_cast(source: object, dtype: torch.dtype) -> None:
    """The host casts what goes to the GPU, and the GPU what leaves it."""
    if isinstance(source, Tensor) and source.is_mps and source.dtype != dtype and source.numel():
        _check_computable(source.dtype)
        _check_computable(dtype)


def _copy(gpu: Metal, target: Tensor, source: object, non_blocking: bool = False) -> object:
    _check_cast(source, target.dtype)
    return kernels.SPECIAL["aten::copy_"](gpu, target, source, non_blocking)


def _to_copy(gpu: Metal, x: Tensor, **options: Any) -> object:
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    if device.type == "mps" and dtype in _WIDE:
        raise TypeError(texts.MAKES_FLOAT64)
    if device.type != "meta":
        _check_cast(x, dtype)
    return kernels.SPECIAL["aten::_to_copy"](gpu, x, **options)


def _bincount(gpu: Metal, x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> object:
    """The CPU sums any weights but float32 in float64."""
    if weights is None:
        return kernels.run(gpu, aten.bincount.default, x, None, minlength)
    return kernels.run(gpu, aten.bincount.default, x, weights.float(), minlength).to(weights.dtype)


def _fall_back(gpu: Metal, op: OpOverload, /, *args: object, **kwargs: object) -> object:
    gpu.note_fallback(op)
    return kernels.run(gpu, op, *args, **kwargs)


def _without_a_kernel(gpu: Metal, op: OpOverload, /, *args: object, **kwargs: object) -> object:
    if op.namespace == "c10d":
        raise NotImplementedError(texts.DISTRIBUTED.format(op.name()))
    # An extension in C++, such as torchvision, may have a kernel in its build for a Mac.
    is_known = op.namespace == "aten" or op._defined_in_python
    if not is_known or op.name() in on_a_mac("MPS"):
        return kernels.run(gpu, op, *args, **kwargs)
    if not bindings.FALLS_BACK:
        raise NotImplementedError(texts.NO_KERNEL.format(op.name(), torch.version.git_version))
    return _fall_back(gpu, op, *args, **kwargs)


@untraced
def _svd(gpu: Metal, x: Tensor, /, *args: object, **kwargs: object) -> object:
    """Until Metal had a kernel, this fell back unasked. Other users of that kernel did not."""
    gpu.note_fallback(aten.linalg_svd.default)
    results = aten.linalg_svd.default(x.cpu(), *args, **kwargs)
    return tree_map_only(Tensor, lambda result: result.to(_DEVICE), results)


@untraced
def _checked(
    op: OpOverload,
    check: Callable[[Given], None],
    parts: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    as_kernel(check, dict(zip((a.name for a in op._schema.arguments), args)) | kwargs)
    return parts(*args, **kwargs)


def _register_dense(gpu: Metal) -> None:
    # torch's Python adds a few kernels to those of the table.
    has = on_a_mac("MPS").union(with_kernel("MPS"))
    for name in (*has.intersection(with_kernel("CPU")), *registration.CONVOLUTIONS):
        implement(name, on_the_cpu(gpu, name), "MPS")
    shared = ("aten::_pack_padded_sequence", "aten::native_dropout", "aten::is_set_to")
    own: dict[str, Callable[..., object]] = {name: kernels.SPECIAL[name] for name in shared}
    own |= {"aten::copy_": _copy, "aten::_to_copy": _to_copy, "aten::bincount": _bincount}
    for name, kernel in own.items():
        implement(name, partial(as_kernel, kernel, gpu), "MPS")
    for op, check, parts in (
        (aten.linear.default, rules.check_linear, None),
        (aten.lstm.input, rules.check_lstm, None),
        (
            aten.scaled_dot_product_attention.default,
            rules.check_attention,
            partial(kernels.attention, gpu),
        ),
    ):
        parts = parts or partial(op._op_dk, _COMPOSITE)
        implement(op.name(), partial(_checked, op, check, parts), *_BOTH)

    registration.library("_").fallback(partial(as_kernel, _without_a_kernel, gpu), "MPS")
    if (name := "aten::embedding_renorm_") not in has:
        implement(name, partial(as_kernel, _fall_back, gpu, operator(name)), "MPS")
    if "aten::_linalg_svd" not in has:
        implement("aten::linalg_svd", partial(_svd, gpu), *_BOTH)


def install(runtime: PyDLL) -> None:
    gpu = Metal(runtime, rules.MetalRules)
    with registration.replacing():
        _register_dense(gpu)
        for layout in ("Sparse", "SparseCsr"):
            native.register_sparse(gpu, layout, set(on_a_mac(f"{layout}MPS")))
        native.register_memory(gpu)
    registration.adapt_torch(gpu)

    def on_the_host(storage: torch.UntypedStorage) -> torch.UntypedStorage:
        x = torch.empty(0, dtype=torch.uint8, device=_DEVICE).set_(storage)
        return as_kernel(gpu.expose, x).untyped_storage()

    torch._C._mps_host_alias_storage = on_the_host
