"""Copies between the host and a CUDA or ROCm GPU: pinned, on a side stream, and packed."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mldevices.adaptors import packing

_streams: dict[Any, Any] = {}
_thread = threading.local()


class Link:
    """The driver's side of a copy, on the current stream of one GPU."""

    def __init__(self, gpu: Any) -> None:
        self._stream = torch.cuda.current_stream(gpu)

    def staging(self, count: int, dtype: Any) -> Any:
        # torch's allocator reuses a pinned block only after the copies from it have ended.
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def pinned(self, x: Any) -> Any:
        return x.pin_memory()

    def is_pinned(self, x: Any) -> bool:
        return bool(x.is_pinned())

    def mark(self) -> Any:
        """Return an event whose `synchronize` waits for all the copies so far."""
        return self._stream.record_event()


@contextmanager
def side_stream(callers: Any) -> Iterator[None]:
    """Make this thread upload on its GPU's one side stream, and do the rest on `callers`."""
    if callers is None:
        yield
        return
    gpu = callers.device
    if gpu not in _streams:
        _streams.setdefault(gpu, torch.cuda.Stream(gpu))
    _thread.side = _streams[gpu]
    try:
        with torch.cuda.device(gpu), torch.cuda.stream(callers):
            yield
    finally:
        _thread.side = None


def claim(xs: list[Any]) -> None:
    """Tell the allocator that this thread's stream uses memory from the side stream."""
    for x in xs:
        if x.is_cuda and x.layout == torch.strided:
            x.record_stream(torch.cuda.current_stream(x.device))


def _is_simple(x: Any) -> bool:
    plain = type(x) is torch.Tensor and x.layout == torch.strided and not x.is_nested
    return plain and not (x.requires_grad or x.is_quantized)


def send(xs: list[Any], device: Any, dtype: Any) -> list[Any] | None:
    """Copy to or from a GPU with one wait. Return None to leave it to `Tensor.to`."""
    up = device.type == "cuda"
    side = getattr(_thread, "side", None) if up else None
    packed = packing.enabled()
    if (side is None and not packed) or not all(map(_is_simple, xs)):
        return None
    if not up:
        return download(xs, dtype, Link(xs[0].device))
    with torch.cuda.stream(side if side is not None and side.device == device else None):
        results = upload(xs, device, dtype, Link(device), packed)
    if side is not None:
        claim(results)  # Some, such as a sparse tensor's parts, never reach the caller.
    return results


def _packs(xs: list[Any], dtype: Any) -> tuple[list[list[int]], list[int]]:
    return packing.packs([x.numel() * dtype.itemsize if x.is_contiguous() else 0 for x in xs])


def _windows(flat: Any, xs: list[Any]) -> list[Any]:
    pieces = flat.split_with_sizes([x.numel() for x in xs])
    return [piece.view(x.shape) for piece, x in zip(pieces, xs, strict=True)]


def _copy_all(targets: list[Any], sources: list[Any]) -> None:
    # One kernel for the whole list, which has no wide unsigned types.
    if hasattr(torch, "_foreach_copy_") and (sources[0].is_signed() or sources[0].itemsize == 1):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def upload(xs: list[Any], device: Any, dtype: Any, link: Link, packed: bool) -> list[Any]:
    # Each result owns its memory: views of a pack would keep all of it alive, be saved
    # whole, and share one autograd version counter.
    results = [torch.empty_like(x, device=device, dtype=dtype) for x in xs]
    packs, alone = _packs(xs, dtype) if packed else ([], list(range(len(xs))))
    for pack in packs:
        members = [xs[i] for i in pack]
        staged = link.staging(sum(x.numel() for x in members), dtype)
        _copy_all(_windows(staged, members), members)
        arrived = staged.to(device, non_blocking=True)
        _copy_all([results[i] for i in pack], _windows(arrived, members))
    for i in alone:
        x = xs[i]
        if packed and x.is_contiguous() and x.nbytes > packing.STAGE and not link.is_pinned(x):
            _stage_up(x.view(-1), results[i].view(-1), link)
        else:
            results[i].copy_(link.pinned(x.to(dtype).contiguous()), non_blocking=True)
    link.mark().synchronize()
    return results


def _stage_up(source: Any, target: Any, link: Link) -> None:
    """Fill one pinned buffer while the other is being sent."""
    count = packing.STAGE // target.itemsize
    buffers = [link.staging(count, target.dtype) for _ in range(2)]
    sent: list[Any] = [None, None]
    for turn, (piece, into) in enumerate(
        zip(source.split(count), target.split(count), strict=True)
    ):
        if sent[turn % 2] is not None:
            sent[turn % 2].synchronize()
        into.copy_(buffers[turn % 2][: len(piece)].copy_(piece), non_blocking=True)
        sent[turn % 2] = link.mark()


def download(xs: list[Any], dtype: Any, link: Link) -> list[Any]:
    results = [torch.empty_like(x, device="cpu", dtype=dtype) for x in xs]
    packs, alone = _packs(xs, dtype)
    pending = []
    for pack in packs:
        members = [xs[i] for i in pack]
        gathered = torch.cat([x.view(-1) for x in members]).to(dtype)
        staged = link.staging(len(gathered), dtype).copy_(gathered, non_blocking=True)
        pending.append(([results[i] for i in pack], _windows(staged, members)))
    for i in alone:
        results[i].copy_(xs[i])
    link.mark().synchronize()  # Until now, the staged values are garbage.
    for targets, sources in pending:
        _copy_all(targets, sources)
    return results
