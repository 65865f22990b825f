"""torch's side of the copies to, from and between CUDA or ROCm GPUs."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

import torch

from mldevices.adaptors.transfer import host, staging
from mldevices.adaptors.walk.kinds import ATOMS

Tensor = torch.Tensor
_CPU = torch.device("cpu")
_has_names = getattr(Tensor, "has_names", None)  # Newer versions have no named tensors.


@cache
def _side_stream(gpu: int) -> Any:
    # With priority, a cast on it needn't wait until the caller's kernels leave room.
    return torch.cuda.Stream(gpu, priority=-1)


class Link(staging.Link):
    def __init__(self, gpu: int, up: bool) -> None:
        self.device = torch.device("cuda", gpu)
        super().__init__(gpu, up)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.gpu)

    def side_stream(self) -> Any:
        return _side_stream(self.gpu)

    def active(self) -> AbstractContextManager[Any]:
        return on_stream(self.stream, self.current) if self.overtakes else nullcontext()

    def record(self, stream: Any) -> Any:
        return stream.record_event()

    def is_done(self, stream_or_event: Any) -> bool:
        return bool(stream_or_event.query())

    def wait(self) -> None:
        self.stream.synchronize()

    def pinned(self, size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device=_CPU, pin_memory=True)

    is_pinned = staticmethod(Tensor.is_pinned)
    is_contiguous = staticmethod(Tensor.is_contiguous)

    def empty(self, like: Any, dtype: Any) -> Any:
        return torch.empty_like(like, device=self.device, dtype=dtype)

    def empty_on_host(self, like: Any, dtype: Any) -> Any:
        return torch.empty_like(like, device=_CPU, dtype=dtype)

    def in_memory_order(self, dense: Any, other: Any) -> tuple[Any, Any]:
        if dense.is_contiguous():
            return dense, other
        axes = host.memory_order(dense.stride())[0]
        return dense.permute(axes), other.permute(axes)

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source, non_blocking=True)

    def send(self, x: Any, dtype: Any) -> Any:
        return (x if x.dtype is dtype else x.to(dtype)).to(self.device, non_blocking=True)

    # Each result owns its memory. Views of a pack would keep all of it alive, be saved whole,
    # and share one version counter in autograd.

    def upload_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]:
        lengths = [x.shape[0] for x in xs]
        staged = self.ring.take((sum(lengths), *xs[0].shape[1:]), xs[0].dtype)
        arrived = torch.cat(xs, out=staged).to(self.device, non_blocking=True).to(dtype)
        results = [torch.empty_like(x, device=self.device, dtype=dtype) for x in xs]
        torch.split_with_sizes_copy(arrived, lengths, out=results)
        return results

    def download_pack(self, xs: list[Any], dtype: Any) -> Sequence[Any]:
        def unpack(staged: Any) -> None:
            torch.split_with_sizes_copy(staged.to(dtype), [x.shape[0] for x in xs], out=results)

        results = [torch.empty_like(x, device=_CPU, dtype=dtype) for x in xs]
        self.receive(torch.cat(xs), unpack)
        return results


@contextmanager
def on_stream(stream: Any, previous: Any) -> Iterator[None]:
    """Do what `torch.cuda.stream` does, but touch no other GPU."""
    with torch.cuda.device(stream.device_index):
        try:
            torch.cuda.set_stream(stream)
            yield
        finally:
            torch.cuda.set_stream(previous)


def send(xs: list[Any], device: Any, dtype: Any) -> list[Any]:
    """Start to move tensors to another place, where both places are the host or a GPU."""
    source = xs[0].device
    if _is_traced():
        return [x.to(device, dtype) for x in xs]
    if source.type == device.type:
        with Link.open(device.index, up=False):  # torch orders both GPUs' current streams.
            return [x.to(device, dtype) for x in xs]
    if _are_plain(xs):
        return _send_plain(xs, device, dtype)
    plain = [x for x in xs if _are_plain([x])]
    moved = dict(zip(map(id, plain), _send_plain(plain, device, dtype))) if plain else {}
    return [moved[id(x)] if id(x) in moved else _send_special(x, device, dtype) for x in xs]


def _is_traced() -> bool:
    """Return whether something is watching torch's calls, and so must see a plain `to`."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch.jit.is_tracing()
    )


def _are_plain(xs: list[Any]) -> bool:
    """Return whether the tensors are only their values. This is in bulk, for speed."""
    return (
        set(map(type, xs)) == {Tensor}
        and set(map(attrgetter("layout"), xs)) == {torch.strided}
        and not any(map(attrgetter("is_nested"), xs))
        and not any(map(attrgetter("is_quantized"), xs))
        and not (torch.is_grad_enabled() and any(map(attrgetter("requires_grad"), xs)))
        and not (_has_names and any(map(_has_names, xs)))
    )


def _send_plain(xs: list[Any], device: Any, dtype: Any) -> list[Any]:
    if device.type == "cpu":
        with Link.open(xs[0].get_device(), up=False) as link:
            return link.download(xs, dtype)
    with Link.open(device.index, up=True) as link:
        results = link.upload(xs, dtype)
    if link.overtakes:
        _record(results, link.current)
    return results


def _send_special(x: Any, device: Any, dtype: Any) -> Any:
    """Leave it to the tensor's own `to`, and overtake only if all it allocates can be found."""
    if device.type == "cpu":
        return x.to(device, dtype)
    with Link.open(device.index, up=_parts(x) is not None) as link:
        result = x.to(device, dtype, non_blocking=True)
    if link.overtakes:
        _record([result], link.current)
    return result


def _parts(root: Any) -> list[Any] | None:
    """Return plain tensors that hold all the memory of `root`, or None if they aren't known."""
    tensors, parts = [root], []
    for x in tensors:
        cls, attributes = type(x), list(vars(x).values())
        if cls.to is not Tensor.to or x.is_quantized:
            return None
        if hasattr(cls, "__tensor_flatten__"):
            attributes = [getattr(x, name) for name in x.__tensor_flatten__()[0]]
        elif cls.__torch_dispatch__ is Tensor.__torch_dispatch__:
            parts += _own_parts(x)
        # Any other wrapper's memory is that of its attributes, if they hide none.
        elif not attributes or not all(isinstance(v, (Tensor, *ATOMS)) for v in attributes):
            return None
        inner = [value for value in attributes if isinstance(value, Tensor)]
        tensors += [value for value in inner if not any(value is seen for seen in tensors)]
    return parts


def _own_parts(x: Any) -> list[Any]:
    with torch._C.DisableTorchFunctionSubclass():
        x = x.detach()
        if x.is_nested:
            return [x.values()]
        if x.layout == torch.strided or x.is_mkldnn:
            return [x]
        if x.layout == torch.sparse_coo:
            return [x._values(), x._indices()]
        if x.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [x.values(), x.crow_indices(), x.col_indices()]
        return [x.values(), x.ccol_indices(), x.row_indices()]


def _record(xs: list[Any], stream: Any) -> None:
    """Tell the allocator that `stream` uses memory which may have come from another."""
    for part in xs if _are_plain(xs) else [part for x in xs for part in _parts(x) or ()]:
        if part.is_cuda:
            part.record_stream(stream)


def claim(xs: list[Any]) -> None:
    """Take over prefetched tensors, on a stream that may not be the one they were sent for."""
    if on_gpu := [x for x in xs if x.is_cuda]:
        _record(on_gpu, torch.cuda.current_stream(on_gpu[0].get_device()))
