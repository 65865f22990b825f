"""Keeping `DistributedDataParallel` averaging, when its parameters change device or dtype.

Its hooks are on the nodes that accumulate the gradients, and torch drops such a node when its
parameter changes. So the parameter gets new innards, and the old ones wait, emptied, for its
return. That needs nothing of the other ranks. If it trains before it is back, as after a cast,
the wrapper is set up again.
"""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel as DDP

from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.tensors import is_wrapper
from mldevices.errors import DeviceError


class _Replica:
    def __init__(self, ddp: DDP) -> None:
        self.parameters = {id(p): p for p in ddp.module.parameters()}
        # By id, for each parameter that is away: a tensor with the innards that have the hooks.
        self.homes: dict[int, Any] = {}


# By a reference to each live wrapper. A `WeakKeyDictionary` is slow to find empty.
_replicas: dict[weakref.ref[DDP], _Replica] = {}


def _live() -> list[tuple[DDP, _Replica]]:
    return [(ddp, x) for ref, x in list(_replicas.items()) if (ddp := ref()) is not None]


def look_for_wrappers(p: Tensor) -> bool:
    """Find the wrappers that `p` may be in. Return True if that has found all that there are."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return True
    if not _is_watched(p):
        return False
    _find_wrappers()
    return True


def _is_watched(p: Tensor) -> bool:
    """Return whether something keeps the node of a parameter alive."""
    if torch.nn.parameter.is_lazy(p) or is_wrapper(p) or p.layout != torch.strided:
        return False
    if p.is_inference() or not (p.is_floating_point() or p.is_complex()):
        return False
    trains, node_of = p.requires_grad, torch.autograd.graph.get_gradient_edge
    with torch.inference_mode(False):
        try:
            node_of(p.requires_grad_()).node.metadata["mldevices"] = True
            return "mldevices" in node_of(p).node.metadata
        finally:
            p.requires_grad_(trains)


def _find_wrappers() -> None:
    """Nothing leads from a module to its wrapper, so the garbage collector is asked."""
    classes = [DDP]
    for cls in classes:
        classes += cls.__subclasses__()
    found = gc.get_referrers(*classes)
    if not any(x is DDP.__mro__ for x in found):  # `gc.freeze` has hidden all that is old.
        gc.unfreeze()
        found = gc.get_referrers(*classes)
        gc.freeze()
    for ddp in found:
        if issubclass(type(ddp), DDP) and hasattr(ddp, "reducer"):
            if weakref.ref(ddp) not in _replicas:
                _replicas[weakref.ref(ddp, _replicas.pop)] = _Replica(ddp)


def leave(p: Tensor) -> None:
    """Call this before `p` changes."""
    home = None
    for ddp, replica in _live() if _replicas else ():
        if id(p) in replica.parameters and id(p) not in replica.homes:
            if not private.HAS_DDP_ENTRY:
                raise DeviceError(
                    f"With torch {torch.__version__}, mldevices can't move or cast what is in a "
                    "DistributedDataParallel. Move it before you wrap it, or upgrade mldevices."
                )
            if not replica.homes:
                vars(ddp)[private.DDP_ENTRY] = _Guard(ddp)
            if home is None:
                home = p.detach()
                _exchange(p, home)
            replica.homes[id(p)] = home


def come_home(p: Tensor) -> None:
    """Call this after `p` has changed."""
    back = None
    for ddp, replica in _live() if _replicas else ():
        home = replica.homes.get(id(p))
        if home is None:
            continue
        if back is None and (home.device, home.dtype) == (p.device, p.dtype):
            back, home.data = home, p.data
            _exchange(p, home)
        if home is back:
            del replica.homes[id(p)]
            if not replica.homes:
                vars(ddp).pop(private.DDP_ENTRY, None)


@contextmanager
def away(parameters: list[Tensor]) -> Iterator[None]:
    """Do all of the above around other code that changes parameters."""
    for p in parameters:
        if look_for_wrappers(p):
            break
    try:
        for p in parameters:
            leave(p)
        yield
    finally:
        for p in parameters:
            come_home(p)


def _exchange(p: Tensor, other: Tensor) -> None:
    """Give `p` the innards of `other`, which has the same values, and empty its old ones."""
    # The gradient may be the wrapper's own view of a bucket, which an override would repoint.
    grad, p.grad = None if p.grad is None else p.grad.detach(), None
    other.requires_grad_(p.requires_grad)
    if getattr(p, "grad_dtype", p.dtype) != p.dtype:
        other.grad_dtype = p.grad_dtype
    private.swap(p, other)
    p.grad, other.data = grad, torch.empty(0, dtype=p.dtype, device=p.device)


class _Guard:
    """It stands before a wrapper's forward, while some of its parameters are away."""

    def __init__(self, ddp: DDP) -> None:
        self._ddp = weakref.ref(ddp)
        self._prepare = torch.compiler.disable(_prepare)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ddp = self._ddp()
        self._prepare(ddp)
        return getattr(type(ddp), private.DDP_ENTRY)(ddp, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._ddp(), private.DDP_ENTRY)  # A copy sets itself up anew.


def _prepare(ddp: DDP) -> None:
    replica = _replicas[weakref.ref(ddp)]
    for key in list(replica.homes):
        come_home(replica.parameters[key])  # torch's own `to` may have brought it back.
    if not (replica.homes and torch.is_grad_enabled()):
        return
    device = replica.parameters[next(iter(replica.homes))].device
    has_left = ddp.device_ids and device != torch.device(ddp.device_type, ddp.device_ids[0])
    why = f"its device_ids don't name {device}" if has_left else private.why_ddp_is_fixed(ddp)
    if why:
        raise DeviceError(
            f"This DistributedDataParallel was moved or cast, and can't average its gradients, as "
            f"{why}. Move it back, or wrap its .module again."
        )
    ddp.device_type = device.type
    private.set_up_ddp_again(ddp)
    del _replicas[weakref.ref(ddp)], vars(ddp)[private.DDP_ENTRY]
