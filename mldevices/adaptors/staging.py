"""Pinned, packed copies for a GPU library whose arrays behave like NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from mldevices.adaptors import host, packing

# Each array starts at a multiple of this many bytes in its pack, as it would on its own.
_ALIGNMENT = 256


class Link:
    """The driver's side of a copy. All the arrays here have one axis."""

    def staging(self, count: int, dtype: Any) -> Any:
        """Return a NumPy array in pinned memory."""
        raise NotImplementedError

    def empty(self, count: int, dtype: Any) -> Any:
        raise NotImplementedError

    def send(self, target: Any, staged: Any) -> None:
        """Start a copy to the device."""
        raise NotImplementedError

    def receive(self, staged: Any, source: Any) -> None:
        """Start a copy to the host."""
        raise NotImplementedError

    def join(self, arrays: list[Any]) -> Any:
        raise NotImplementedError

    def mark(self) -> Any:
        """Return an event whose `synchronize` waits for all the copies so far."""
        raise NotImplementedError


def _is_in_c_order(x: Any) -> bool:
    return bool(x.flags.c_contiguous or host.is_broadcast(x.shape, x.strides))


def _ordered(x: Any) -> Any:
    return x if _is_in_c_order(x) else x.transpose(host.memory_order(x.strides)[0])


def flatten(x: Any) -> Any:
    """Return the elements in the order in which they lie in memory."""
    return _ordered(x).ravel()


def unflatten(flat: Any, like: Any) -> Any:
    """Undo `flatten`, giving `flat` the shape and memory format of `like`."""
    if _is_in_c_order(like):
        return flat.reshape(like.shape)
    axes, back = host.memory_order(like.strides)
    return flat.reshape([like.shape[axis] for axis in axes]).transpose(back)


def upload(hosts: list[Any], dtype: Any, link: Link, packed: bool) -> list[Any]:
    sizes = [x.size * dtype.itemsize for x in hosts]
    packs, alone = packing.packs(sizes) if packed else ([], list(range(len(hosts))))
    results, in_flight = list(hosts), []
    unit = max(_ALIGNMENT // dtype.itemsize, 1)
    for pack in packs:
        starts = np.cumsum([0, *(-(-hosts[i].size // unit) * unit for i in pack)]).tolist()
        staged, arrived = link.staging(starts[-1], dtype), link.empty(starts[-1], dtype)
        for i, start in zip(pack, starts, strict=False):
            window = slice(start, start + hosts[i].size)
            staged[window] = flatten(hosts[i])
            results[i] = unflatten(arrived[window], hosts[i])
        link.send(arrived, staged)
        in_flight.append(staged)
    for i in alone:
        arrived = link.empty(hosts[i].size, dtype)
        in_flight += _stage_up(_ordered(hosts[i]), arrived, link) if hosts[i].size else []
        results[i] = unflatten(arrived, hosts[i])
    link.mark().synchronize()  # `in_flight` keeps the pinned memory from reuse until here.
    return results


def _stage_up(source: Any, target: Any, link: Link) -> list[Any]:
    """Fill one pinned buffer while the other is being sent, and return the buffers."""
    count = min(packing.STAGE // target.itemsize, source.size)
    buffers, start = [], 0
    sent: list[Any] = []
    for turn, piece in enumerate(host.chunks(source, count)):
        if turn < 2:
            buffers.append(link.staging(count, target.dtype))
        else:
            sent[turn - 2].synchronize()
        staged = buffers[turn % 2][: piece.size]
        np.copyto(staged.reshape(piece.shape), piece, casting="unsafe")
        link.send(target[start : start + piece.size], staged)
        sent.append(link.mark())
        start += piece.size
    return buffers


def download(xs: list[Any], link: Link) -> list[Any]:
    packs, alone = packing.packs([x.nbytes for x in xs])
    results, pending = list(xs), []
    for pack in packs:
        gathered = link.join([flatten(xs[i]) for i in pack])
        staged = link.staging(gathered.size, gathered.dtype)
        link.receive(staged, gathered)
        pending.append((pack, staged))
    for i in alone:
        flat = np.empty(xs[i].size, xs[i].dtype)
        if flat.size:
            link.receive(flat, flatten(xs[i]))
        results[i] = unflatten(flat, xs[i])
    link.mark().synchronize()  # Until now, the staged values are garbage.
    for pack, staged in pending:
        start = 0
        for i in pack:
            results[i] = unflatten(staged[start : start + xs[i].size].copy(), xs[i])
            start += xs[i].size
    return results
