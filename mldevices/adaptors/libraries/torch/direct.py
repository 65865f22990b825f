"""The quick move of a module that keeps plain tensors, and only in its own attributes."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from mldevices import interrupts
from mldevices.adaptors import chunks
from mldevices.adaptors.libraries.torch import own_way
from mldevices.adaptors.libraries.torch.tensors import MOVER
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.kinds import A_DEVICE, ATOMS, Inert, Kind
from mldevices.adaptors.walk.registry import Kinds
from mldevices.devices.values import Device

Tensor, Parameter = torch.Tensor, torch.nn.Parameter
# Hooks are among these. A copy of one would write to a copy of the user's dict.
MODULE_RECORDS = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_NEED_TIDYING = (torch.nn.RNNBase, torch.nn.parallel.DistributedDataParallel)
_GRAD, _DATA = attrgetter("grad"), attrgetter("data")


class _Contents(NamedTuple):
    parameters: list[Any]
    # The dict and key of each other tensor.
    slots: list[tuple[dict[str, Any], str]]
    # Whether an attribute might have to follow a change, or forbid it.
    has_records: bool


def _read(root: Any, kind: Kind) -> _Contents | None:
    modules, seen, kinds = [root], {id(root)}, Kinds()
    parameters: list[Any] = []
    slots, others, has_records = [], [], False
    for module in modules:
        state = module.__dict__
        parameters += state["_parameters"].values()
        if buffers := state["_buffers"]:
            slots += [(buffers, name) for name, x in buffers.items() if x is not None]
        for child in state["_modules"].values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
        for name in state.keys() - MODULE_RECORDS:
            has_records = has_records or name in plain.RECORD_NAMES
            if (cls := type(state[name])) is Tensor:
                slots.append((state, name))
            elif cls not in ATOMS:
                others.append(state[name])
    for cls in set(map(type, modules)):
        if kinds[cls] is not kind or issubclass(cls, _NEED_TIDYING) or own_way.overrides_moves(cls):
            return None
    rest = plain.gather(others)
    if rest is None or rest.arrays or not {Parameter, type(None)}.issuperset(map(type, parameters)):
        return None
    if kinds[Parameter] is not kinds[Tensor] or kinds.fields:  # The user has registered one.
        return None
    inert = [k for k in rest.kinds.values() if isinstance(k, Inert)]
    has_records = has_records or any(k is A_DEVICE or k.pins for k in inert)
    return _Contents(
        list({id(p): p for p in parameters if p is not None}.values()), slots, has_records
    )


def move(root: Any, kind: Kind, dev: Device, send: Callable[[list[Any]], Any]) -> bool:
    """Edit the module, or return False with nothing changed. `send` moves a list of tensors."""
    if dev.adaptor.library not in (None, MOVER.name) or not (found := _read(root, kind)):
        return False
    parameters, slots, has_records = found
    graded = [p for p in parameters if p.grad is not None]
    rest = [*map(_GRAD, graded), *(store[key] for store, key in slots)]
    if not {Tensor}.issuperset(map(type, rest)) or any(x.requires_grad for x in rest):
        return False
    if not dev.adaptor.dtype and MOVER.resides(parameters + rest, dev._target):
        return True
    old = [*map(_DATA, parameters), *rest]
    # A cast can make them four times as large.
    if (
        has_records
        or not all(map(Tensor.is_contiguous, old))
        or 4 * sum(map(attrgetter("nbytes"), old)) > chunks.WHOLE
    ):
        return False
    if hasattr(Tensor, "grad_dtype") and any(p.grad_dtype is not p.dtype for p in parameters):
        return False
    if (new := send(old)) is old:
        return True
    if type(new) is not list or list(map(Tensor.stride, new)) != list(map(Tensor.stride, old)):
        return False
    # Some devices can't take another's data. The general move swaps it instead.
    if not torch._has_compatible_shallow_copy_type(old[0], new[0]):
        return False
    try:
        _assign(parameters, graded, slots, new)
    except BaseException:
        with interrupts.held():
            _assign(parameters, graded, slots, old)
        raise
    return True


def _assign(parameters: list[Any], graded: list[Any], slots: list[Any], values: list[Any]) -> None:
    rest = iter(values)
    for p, data in zip(parameters, rest):
        p.data = data
    for p, grad in zip(graded, rest):
        p.grad = grad
    for (store, key), x in zip(slots, rest):
        store[key] = x
