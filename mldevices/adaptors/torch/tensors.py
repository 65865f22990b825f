"""Dense torch tensors."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter, countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from mldevices.adaptors.torch import cuda, private
from mldevices.adaptors.transfer import host, pending
from mldevices.adaptors.transfer.host import Layout, Shape
from mldevices.adaptors.transfer.mover import (
    Lending,
    Mover,
    Random,
    Reversible,
    Sampler,
    Threaded,
    Views,
    grouped,
)
from mldevices.adaptors.transfer.routes import cast_dtype
from mldevices.devices.drivers.torch import DRIVER
from mldevices.devices.places import HOST, NOWHERE, ON_META, Place, Placement, Target
from mldevices.errors import LeafError
from mldevices.interrupts import raise_if_interrupt

META = torch.device("meta")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def has_format(x: Tensor, memory_format: str | None) -> bool:
    if memory_format is None or x.layout != torch.strided or x.is_nested or not x.numel():
        return True
    if memory_format == "contiguous":
        return bool(x.is_contiguous())
    # Kernels tell the format from the strides, even those of axes of length 1.
    step = 1
    for axis in reversed(host.wanted_order(memory_format, x.ndim) or ()):
        if x.stride(axis) != step:
            return False
        step *= x.shape[axis]
    return True


def with_format(x: Tensor, memory_format: str | None) -> Tensor:
    if has_format(x, memory_format):
        return x
    contiguous = memory_format == "contiguous"
    return x.clone(memory_format=torch.contiguous_format if contiguous else _CHANNELS_LAST[x.ndim])


def has_placement(x: Tensor, placement: Placement | None) -> bool:
    if placement is None or placement.kind == "uncommitted":
        return True
    return bool(x.is_meta) if placement.kind == "meta" else hasattr(x, "device_mesh")


def with_placement(x: Tensor, placement: Placement | None) -> Tensor:
    if placement is None or has_placement(x, placement):
        return x
    if placement.kind == "meta":
        return x.to(META)
    return torch.distributed.tensor.DTensor.from_local(x, placement.mesh)


class TorchSampler(Sampler):
    def __init__(self, device: torch.device, seed: int) -> None:
        self._device = device
        try:
            self.native = torch.Generator(device)
        except RuntimeError:  # A plug-in device may have no generator of its own.
            self.native = torch.Generator("cpu")
        # The CPU's reads only the low 32 bits.
        self.native.manual_seed(seed ^ ((seed >> 32) * 0x9E3779B1 & 0xFFFFFFFF))

    def _draw(self, function: Any, dtype: str, *args: Any) -> Tensor:
        generator = self.native
        drawn = function(
            *args, generator=generator, dtype=getattr(torch, dtype), device=generator.device
        )
        return drawn.to(self._device)

    def uniform(self, shape: Shape, dtype: str) -> Tensor:
        return self._draw(torch.rand, dtype, shape)

    def normal(self, shape: Shape, dtype: str) -> Tensor:
        return self._draw(torch.randn, dtype, shape)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Tensor:
        return self._draw(torch.randint, dtype, low, high, shape)


def memory_of(x: Tensor) -> tuple[Any, int] | None:
    plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    if not plain or x.requires_grad or x.is_quantized or x.is_conj() or x.is_neg():
        return None
    address = x.untyped_storage().data_ptr()
    return (x.device, address) if address and not host.is_broadcast(x.shape, x.stride()) else None


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride()


def make_undo(xs: list[Tensor]) -> Callable[[list[Any]], list[Any]]:
    notes: list[Any] = [
        (weakref.ref(x), memory_of(x), x.untyped_storage().nbytes(), x.dtype, *_layout(x))
        for x in xs
    ]

    def remake(results: list[Tensor]) -> list[Any]:
        storages, made = {}, []
        for (alive, memory, size, dtype, *layout), result in zip(notes, results, strict=True):
            assert memory
            x = alive()
            if x is None:  # Otherwise the user still has the tensor itself.
                if memory not in storages:
                    blank = torch.empty(size, dtype=torch.uint8, device=memory[0])
                    storages[memory] = blank.untyped_storage()
                x = torch.empty(0, dtype=dtype, device=memory[0]).set_(storages[memory], *layout)
                x.copy_(result.detach())
            made.append(x)
        return made

    return remake


_NAMES = {d: str(d).rpartition(".")[2] for d in vars(torch).values() if type(d) is torch.dtype}
DTYPES = {name: dtype for dtype, name in _NAMES.items()}
# torch names these, but can't compute with them or fill them from NumPy's.
_HOLLOW = {f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)}
_BITS = {1: "uint8", 2: "int16", 4: "int32"}
# Two of C's types may be equal, as `double` and `long double` are on Windows. torch takes only one.
_USUAL_CHARS = {np.dtype(name).char for name in host.STANDARD}
_IS_CPU, _DEVICE, _DTYPE = attrgetter("is_cpu"), attrgetter("device"), attrgetter("dtype")
_SIGNATURE = attrgetter("dtype", "device")
_CPU = torch.device("cpu")
_BY_CUDA = {("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")}


class TorchMover(Mover, Lending, Random, Reversible, Threaded, Views):
    routes_cacheable = wraps_numpy = True

    def dtype(self, x: Tensor) -> str:
        return _NAMES[x.dtype]

    def place(self, x: Tensor) -> Place:
        return HOST if x.is_cpu else DRIVER.place_of(x.device)

    def groups(self, xs: list[Tensor]) -> dict[Hashable, list[Tensor]]:
        # Asking a tensor for its device makes an object, so the CPU is told apart without.
        return grouped(map(_DTYPE if all(map(_IS_CPU, xs)) else _SIGNATURE, xs), xs)

    def group_of(self, x: Tensor) -> Hashable:
        return x.dtype if x.is_cpu else (x.dtype, x.device)

    def dtypes(self, xs: list[Tensor]) -> list[str]:
        return [_NAMES[dtype] for dtype in set(map(_DTYPE, xs))]

    def count(self, xs: list[Tensor]) -> int:
        return sum(map(Tensor.numel, xs))

    def places(self, xs: Sequence[Tensor]) -> set[Place]:
        if all(map(_IS_CPU, xs)):
            return {HOST}
        return set(map(DRIVER.place_of, set(map(_DEVICE, xs))))

    def resides(self, xs: Sequence[Tensor], target: Target) -> bool:
        if target.place.backend == "cpu":
            if all(map(_IS_CPU, xs)):
                return True
            if xs[0].is_cuda:
                return False
        elif xs and xs[0].is_cpu:
            return False
        places = self.places(xs)
        if NOWHERE in places and target.place != NOWHERE:
            raise LeafError(
                "is a meta tensor, which has no values to move. To fill its model from a "
                "checkpoint, call load(path, dev, into=model)."
            )
        return places == {target.place}

    def holds(self, dtype: str, place: Place) -> bool:
        if DRIVER.lacks(dtype, place):
            return False
        if place.backend == "metal" and dtype.startswith(("float64", "complex128", "float8")):
            return bool(dtype == "float8_e4m3fn" and torch.__version__ >= "2.15")
        if place.backend == "oneapi" and dtype in ("float64", "complex128"):
            return bool(torch.xpu.get_device_properties(place.index).has_fp64)
        return dtype in DTYPES and dtype not in _HOLLOW

    def summary(self, x: Tensor) -> tuple[str, Shape, int]:
        if type(x) is not Tensor and torch.nn.parameter.is_lazy(x):  # It has no shape yet.
            return self.dtype(x), (0,), 0
        shape = () if x.is_nested else tuple(x.shape)
        return _NAMES[x.dtype], shape, x.numel() * x.itemsize

    def native_dtype(self, name: str) -> torch.dtype:
        return DTYPES[name]

    def largest(self, x: Tensor) -> float:
        x = x.detach()
        if x.is_nested or x.layout != torch.strided:
            x = private.coo_parts(x)[0] if x.is_sparse else x.values()
        if x.is_meta or not x.numel():
            return 0
        x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        return float((x.float() if x.itemsize < 2 else x).nan_to_num(0, 0, 0).abs().max())

    def smallest(self, x: Tensor, with_zeros: bool) -> float:
        x = x.detach()
        x = x.to_local() if hasattr(x, "device_mesh") else x
        x = private.coo_parts(x)[0] if x.is_sparse else x
        return math.inf if x.is_meta or is_wrapper(x) else super().smallest(x, with_zeros)

    def to(self, xs: list[Tensor], target: Target, dtype: str | None) -> list[Tensor]:
        first, place = xs[0], target.place
        if dtype and (place == NOWHERE or place == self.place(first)):
            # A subclass may give `to` a meaning that it doesn't give `half`.
            if countOf(map(type, xs), Tensor) == len(xs):
                return list(map(cuda.cast_to(DTYPES[dtype]), xs))
            return [x.to(DTYPES[dtype]) for x in xs]
        device = first.device if place == NOWHERE else self.native(target)
        return _send(xs, device, DTYPES[dtype] if dtype else first.dtype, target.non_blocking)

    def send_batch(
        self, xs: list[Tensor], target: Target, policy: str | None
    ) -> list[Tensor] | None:
        backend = target.place.backend
        if target.library not in (None, "torch"):
            return None
        if xs[0].is_cpu:
            if backend in ("cuda", "rocm") and cuda.is_small_and_unshared(xs):
                return cuda.upload_small(
                    xs, target.place.index, _casts(policy), target.non_blocking
                )
        elif backend == "cpu" and xs[0].is_cuda and cuda.is_small_and_unshared(xs):
            return cuda.download_small(xs, _casts(policy))
        return None

    def export(self, xs: list[Tensor], leaving: bool) -> list[np.ndarray]:
        name = self.dtype(xs[0])
        bare = [_bare(x) for x in xs]
        if not xs[0].is_cpu:
            bare = _send(bare, _CPU, xs[0].dtype)
            pending.finish()
        if host.numpy_dtype(name) is None or name == "complex32":
            bare = [x.to(torch.complex64 if x.is_complex() else torch.float32) for x in bare]
        return _as_numpy(bare)

    def download(self, xs: list[Tensor], dtype: str | None) -> list[np.ndarray] | None:
        name = dtype or self.dtype(xs[0])
        shareable = name in DTYPES and name != "complex32" and host.numpy_holds(name)
        # torch rounds float64 to 16 bits by way of float32, where NumPy rounds once.
        rounds_twice = dtype and xs[0].dtype == torch.float64 and dtype != "float32"
        if not (xs[0].is_cuda and shareable) or rounds_twice:
            return None
        return _as_numpy(_send([_bare(x) for x in xs], _CPU, DTYPES[name]))

    def upload(self, hosts: list[np.ndarray], target: Target, dtype: str | None) -> list[Tensor]:
        name = host.dtype_name(hosts[0].dtype)
        staged = None if name in DTYPES else dtype  # NumPy must cast what torch can't take.
        tensors = [_from_numpy(x, staged) for x in hosts]
        if target.place == HOST:
            return self.to(tensors, target, dtype) if dtype else tensors
        device = self.native(target)
        sent = _send(tensors, device, DTYPES[dtype or name], target.non_blocking)
        if target.non_blocking and device.type == "cuda":
            cuda.keep_pinned(tensors, device.index)
        return sent

    def copy(self, x: Tensor) -> Tensor:
        return x.clone()

    def likeness(self, x: Tensor) -> tuple[Place, Any, Placement | None]:
        if type(x) is not Tensor and hasattr(x, "device_mesh"):  # A DTensor.
            return self.place(x), None, Placement("mesh", x.device_mesh)
        return self.place(x), None, ON_META if x.is_meta else None

    def has_layout(self, x: Tensor, target: Target) -> bool:
        return has_format(x, target.memory_format) and has_placement(x, target.placement)

    def with_layout(self, x: Tensor, target: Target) -> Tensor:
        return with_placement(with_format(x, target.memory_format), target.placement)

    def computes(self, dtype: str, place: Place) -> bool:
        if dtype == "bfloat16" and place.backend == "cuda":  # Older GPUs only emulate it.
            return bool(torch.cuda.get_device_capability(place.index)[0] >= 8)
        return super().computes(dtype, place) and dtype not in ("uint16", "uint32", "uint64")

    def shares_host_memory(self, place: Place) -> bool:
        if place.backend in ("cuda", "rocm"):
            return bool(torch.cuda.get_device_properties(place.index).is_integrated)
        return place == HOST or place in DRIVER.virtual or place.backend == "metal"

    memory_of = staticmethod(memory_of)
    make_undo = staticmethod(make_undo)

    def spans(self, x: Tensor) -> list[tuple[Hashable, int, int]]:
        return super().spans(x.data if type(x) is torch.nn.Parameter else x)

    def addresses(self, x: Tensor) -> list[tuple[Hashable, int, int]]:
        if x.is_mps:  # Its pointer is a handle.
            return self.spans(x)
        return [
            ((self.place(x), 0), x.data_ptr(), x.data_ptr() + high - low)
            for _, low, high in self.spans(x)
        ]

    def lending(self, x: Tensor) -> AbstractContextManager[object]:
        return torch.cuda.device(x.device) if x.is_cuda else nullcontext()

    def lend(self, x: Tensor, shared: bool) -> Tensor:
        bare = _bare(x)
        if not x.numel() or x.is_mps:
            return None
        if not shared or host.is_broadcast(x.shape, x.stride()):
            return bare.clone(memory_format=torch.contiguous_format)
        plain = type(x) is Tensor and not (x.requires_grad or x.is_conj() or x.is_neg())
        return x if plain else bare

    def borrow(self, lent: Any) -> Tensor:
        return torch.from_dlpack(lent)

    def hold(self, lent: list[Any], target: Target) -> None:
        if target.place.backend not in ("cuda", "rocm"):
            return DRIVER.synchronize(target.place, None)
        cuda.Link.run(target.place.index, lambda link: link.hold(lent))

    def may_overlap(self, xs: Sequence[Tensor]) -> bool:
        try:
            addresses = set(map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, xs)))
        except RuntimeError as error:
            raise_if_interrupt(error)
            return True  # A sparse or wrapped tensor has no storage to compare.
        return 0 in addresses or len(addresses) < len(xs)

    def layout(self, x: Tensor) -> Layout | None:
        if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized:
            return None
        try:
            # Only offsets within one storage can be compared: on Metal its pointer is a handle.
            storage = x.untyped_storage().data_ptr()
        except RuntimeError as error:
            raise_if_interrupt(error)
            return None
        if not storage or x.is_conj() or x.is_neg():
            return None
        size = x.itemsize
        strides = tuple(n * size for n in x.stride())
        return Layout(storage, x.storage_offset() * size, tuple(x.shape), strides, size)

    def may_derive(self, view: Tensor, base: Tensor) -> bool:
        # A gradient through the new view must reach the source by the same way.
        if view.requires_grad or base.requires_grad:
            watched = view.retains_grad or private.may_have_hooks(view)
            return bool(
                private.base_of(view) is base
                and base.requires_grad
                and view.grad_fn
                and not watched
            )
        return True

    def can_view(self, layout: Layout, offset: int) -> bool:
        return min(layout.strides, default=0) >= 0

    def view(self, base: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    def sampler(self, target: Target, seed: int) -> Sampler:
        return TorchSampler(self.native(target), seed)

    def prefetching(self, target: Target) -> AbstractContextManager[object]:
        wanted = target.place.backend in ("cuda", "rocm") and target.library in (None, self.name)
        gpu = wanted and torch.cuda.device_count() > 0
        stream = torch.cuda.current_stream(self.native(target)) if gpu else None
        return _prefetching(stream, torch.is_grad_enabled())

    def claim(self, xs: list[Tensor]) -> None:
        cuda.claim(xs)


@cache
def _casts(policy: str | None) -> cuda.Casts:
    wanted = {name: cast_dtype(name, policy) for name in DTYPES}
    return {DTYPES[old]: cuda.cast_to(DTYPES[new]) for old, new in wanted.items() if new != old}


@contextmanager
def _prefetching(stream: torch.Stream, grad_enabled: bool) -> Iterator[None]:
    on_gpu = nullcontext() if stream is None else cuda.on_stream(stream)
    with torch.set_grad_enabled(grad_enabled), on_gpu:
        yield


def _send(
    xs: list[Tensor], device: torch.device, dtype: torch.dtype, non_blocking: bool = False
) -> list[Tensor]:
    kinds = (xs[0].device.type, device.type)
    if kinds in _BY_CUDA and xs[0].device != device:
        return cuda.send(xs, device, dtype, non_blocking)
    return [plain_to(x, device, dtype) for x in xs]


def plain_to(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return `x.to(device, dtype)`. Between the host and Metal, the host casts.

    Metal can't make float64 even on the way out, and torch 2.14.0 then gives unwritten memory.
    """
    if x.is_mps and device.type == "cpu":
        return x.to(device).to(dtype)
    if x.is_cpu and device.type == "mps":
        return x.to(dtype).to(device)
    return x.to(device, dtype)


def named_tensors(model: Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, under each name that they have."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def is_wrapper(x: Tensor) -> bool:
    return type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_dense(x: Tensor) -> bool:
    if not isinstance(x, torch.Tensor) or torch.nn.parameter.is_lazy(x):
        return False
    return x.layout == torch.strided and not (is_wrapper(x) or x.is_quantized or x.is_nested)


def storage_of(x: Tensor) -> Hashable:
    return x.untyped_storage() if is_dense(x) else id(x)


def elements_of(x: Tensor) -> Hashable:
    return x.untyped_storage(), x.dtype, x.storage_offset(), x.shape, x.stride()


def is_whole(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes() and host.is_dense(x.shape, x.stride(), 1)


def _bare(x: Tensor) -> Tensor:
    """Return the plain tensor that holds all of `x`, or say what another library would lose."""
    dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    if dual or (x.requires_grad and torch.is_grad_enabled()):
        raise LeafError(
            "requires grad, and no gradient could flow back from another library. "
            "Call .detach() on it first, or move it under torch.no_grad()."
        )
    if is_wrapper(x) or x.is_quantized or x.is_nested or x.layout != torch.strided:
        raise LeafError(
            f"is a special tensor ({type(x).__name__}, {x.layout}, {x.dtype}) that no other "
            "library can hold whole. Make it a plain tensor first, or leave it out with skip=."
        )
    if type(x) is not Tensor:
        x = x.detach().as_subclass(Tensor)
    return x.detach().resolve_conj().resolve_neg()


def _as_numpy(xs: list[Tensor]) -> list[np.ndarray]:
    """Return arrays over the memory of CPU tensors, whose dtype NumPy must have."""
    name = _NAMES[xs[0].dtype]
    if name in host.STANDARD:
        return [x.numpy() for x in xs]
    dtype = host.numpy_dtype(name)
    return [x.view(DTYPES[_BITS[x.itemsize]]).numpy().view(dtype) for x in xs]


def _from_numpy(x: Tensor, cast: str | None) -> Tensor:
    dtype = host.numpy_dtype(cast) if cast else host.target_dtype(x, None)
    if dtype is None:
        dtype = np.dtype("float32")
    if dtype != x.dtype or not _can_share(x):
        x = host.densify(x, dtype, copy=True)
    name = host.dtype_name(dtype)
    if name in host.STANDARD:
        return torch.from_numpy(x if dtype.char in _USUAL_CHARS else x.view(name))
    return torch.from_numpy(x.view(_BITS[dtype.itemsize])).view(DTYPES[name])


def _can_share(x: Tensor) -> bool:
    """Return whether a tensor can use the memory of a NumPy array as it is."""
    for step in x.strides:
        if step < 0 or step % x.itemsize:
            return False
    return bool(x.flags.behaved) and not host.is_broadcast(x.shape, x.strides)


MOVER = TorchMover(DRIVER)


DRIVER.caches.append(lambda place: cuda.empty_cache(place.index))
