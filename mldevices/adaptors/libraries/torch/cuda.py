"""torch's side of the copies to, from and between CUDA or ROCm GPUs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch

from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.gpu import staging
from mldevices.adaptors.walk.kinds import ATOMS
from mldevices.devices.libraries.torch import private

Tensor = torch.Tensor
_CPU = torch.device("cpu")
# This many small downloads may use torch's own cache of pinned memory, which is the quicker.
_FEW, _SMALL = 16, 256 << 10
_has_names = getattr(Tensor, "has_names", None)  # Newer versions have no named tensors.


@cache
def _side_stream(gpu: int) -> Any:
    # With priority, a cast on it needn't wait until the caller's kernels leave room.
    return torch.cuda.Stream(gpu, priority=-1)


@lru_cache(64)
def _current_stream(gpu: int, key: Any) -> Any:
    """Making torch's object for a stream costs as much as a small copy, so it is kept."""
    return torch.cuda.current_stream(gpu)


class Link(staging.Link):
    packs_by_default = True

    def __init__(self, gpu: int, up: bool) -> None:
        self.device = torch.device("cuda", gpu)
        self._arriving: list[tuple[Any, Any]] = []
        super().__init__(gpu, up)

    def current_stream(self) -> Any:
        if private.current_stream_key is None:
            return torch.cuda.current_stream(self.gpu)
        torch.cuda.init()
        return _current_stream(self.gpu, private.current_stream_key(self.gpu))

    def side_stream(self) -> Any:
        return _side_stream(self.gpu)

    def call(self, work: Callable[[Any], staging.T]) -> staging.T:
        if not self.overtakes:
            return work(self)
        return private.call_on_stream(self.stream, self.current, partial(work, self))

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

    def download_one(self, x: Any, dtype: Any) -> Any:
        if x.nbytes > _SMALL or len(self._arriving) == _FEW:
            return super().download_one(x, dtype)
        staged = x.to(_CPU, non_blocking=True)
        result = torch.empty_like(staged, dtype=dtype)
        self._arriving.append((result, staged))
        return result

    def finish(self) -> None:
        arriving, self._arriving = self._arriving, []
        super().finish()
        for result, staged in arriving:
            result.copy_(staged)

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
def on_stream(stream: Any) -> Iterator[None]:
    """Give a new thread the caller's stream, and touch no other GPU."""
    with torch.cuda.device(stream.device_index):
        torch.cuda.set_stream(stream)
        yield


def carry(xs: list[Any], gpu: int) -> list[Any] | None:
    """Start to move plain tensors of any dtypes between the host and a GPU, or return None."""
    return None if private.is_traced() or not _are_plain(xs) else _send_plain(xs, gpu, None)


def send(xs: list[Any], device: Any, dtype: Any) -> list[Any]:
    """Start to move tensors to another place, where both places are the host or a GPU."""
    source = xs[0].device
    if private.is_traced():
        return [x.to(device, dtype) for x in xs]
    if source.type == device.type:  # torch orders both GPUs' current streams.
        return Link.run(device.index, False, lambda _: [x.to(device, dtype) for x in xs])
    gpu = device.index if source.type == "cpu" else source.index
    if _are_plain(xs):
        return _send_plain(xs, gpu, dtype)
    plain = [x for x in xs if _are_plain([x])]
    moved = dict(zip(map(id, plain), _send_plain(plain, gpu, dtype))) if plain else {}
    return [moved[id(x)] if id(x) in moved else _send_special(x, device, dtype) for x in xs]


def _are_plain(xs: list[Any]) -> bool:
    """Return whether the tensors are only their values."""
    grads = torch.is_grad_enabled()
    for x in xs:
        if type(x) is not Tensor or x.layout is not torch.strided or x.is_nested or x.is_quantized:
            return False
        # torch resolves a lazy conjugate or negation on the host before an async copy has arrived.
        if x.is_conj() or x.is_neg() or (grads and x.requires_grad):
            return False
    return not (_has_names and any(map(_has_names, xs)))


def _send_plain(xs: list[Any], gpu: int, dtype: Any) -> list[Any]:
    def upload(link: Link) -> list[Any]:
        results = link.upload(xs, dtype)
        if link.overtakes:
            for x in results:
                x.record_stream(link.current)
        return results

    if xs[0].is_cpu:
        return Link.run(gpu, True, upload)
    return Link.run(gpu, False, lambda link: link.download(xs, dtype))


def _send_special(x: Any, device: Any, dtype: Any) -> Any:
    """Use the tensor's own `to`; on the side stream, if all its memory can be recorded."""

    def upload(link: Link) -> Any:
        result = x.to(device, dtype, non_blocking=True)
        if link.overtakes:
            _record([result], link.current)
        return result

    if device.type == "cpu":
        return x.to(device, dtype)
    return Link.run(device.index, _parts(x) is not None, upload)


def _parts(root: Any) -> list[Any] | None:
    """Return plain tensors that hold all the memory of `root`, or None if they aren't known."""
    tensors, parts = [root], []
    for x in tensors:
        cls, attributes = type(x), list(vars(x).values())
        if cls.to is not Tensor.to or x.is_quantized:
            return None
        if x.is_sparse and not private.READS_UNCOALESCED:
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
    x = x.detach()
    if x.is_nested:
        return [x.values()]
    if x.layout == torch.strided or x.is_mkldnn:
        return [x if type(x) is Tensor else x.as_subclass(Tensor)]
    if x.layout == torch.sparse_coo:
        return list(private.coo_parts(x))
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
    on_gpu = [x for x in xs if x.is_cuda]
    if on_gpu:
        _record(on_gpu, torch.cuda.current_stream(on_gpu[0].get_device()))
