"""Moves and queries while `torch.compile` traces.

The compiler can't trace the walk, so plain tensors in plain containers are handled by the little
code here, which it can. Whatever that can't prove plain breaks the graph, and takes the walk.
"""

# ruff: noqa: C419 - the compiler traces lists better than generators

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mldevices.adaptors import fast
from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.modules import ModuleNode, RNNNode
from mldevices.adaptors.torch.parameters import DENSE
from mldevices.adaptors.torch.tensors import DTYPES, META, MOVER, plain_to
from mldevices.adaptors.transfer.routes import cast_dtype
from mldevices.adaptors.walk.containers import DEVICE_ATTRIBUTES, PlainObject, Structure
from mldevices.adaptors.walk.kinds import A_DEVICE, Inert
from mldevices.adaptors.walk.registry import verdict_on
from mldevices.catalog import OPTIMIZER_KEY
from mldevices.devices.drivers.torch import DRIVER
from mldevices.devices.named import device_like
from mldevices.devices.places import NOWHERE, ON_META, Place
from mldevices.devices.values import Device, device_at

_DEVICE_ATTRIBUTES = tuple(DEVICE_ATTRIBUTES)
_MAX_DEPTH = 16  # A cycle would be traced for ever.


class _Devices:
    """The answers of `get_device`. The compiler only calls methods of objects it can look up."""


@torch.compiler.assume_constant_result
def _untraced(question: Callable[[type], bool], cls: type) -> bool:
    return question(cls)


@torch.compiler.assume_constant_result
def _may_break() -> bool:
    return private.may_break_graph()


@torch.compiler.assume_constant_result
def _form(cls: type) -> str:
    kind, _, _, fields, is_loader = verdict_on(cls)
    if any(fields) or is_loader:
        return ""
    named = type(kind) is Structure and issubclass(cls, tuple) and not kind.has_dict
    if named or cls in (dict, list):
        return "items"
    if kind is A_DEVICE:
        return "device"
    if type(kind) in (ModuleNode, RNNNode):
        return "module"
    forms = {PlainObject: "object", Inert: "inert", type(DENSE): "tensor"}
    return forms.get(type(kind), "")


def _children(x: Any) -> list[Any] | None:
    form = _form(type(x))
    if form == "object":
        return list(x.__dict__.values())
    if type(x) is dict:
        return None if OPTIMIZER_KEY in x else list(x.values())
    return list(x) if form == "items" else None


def _tensors(x: Any, querying: bool, depth: int = 0) -> list[Tensor] | None:
    """Return the tensors of `x`, or None if it holds anything that is not plain."""
    if not torch.compiler.is_dynamo_compiling() or depth > _MAX_DEPTH:
        return None
    form = _form(type(x))
    if form in ("tensor", "inert", "device"):
        return [x] if form == "tensor" else []
    if form == "module":
        return ([*x.parameters(), *x.buffers()] or None) if querying else None
    children = _children(x)
    if children is None:
        return None
    found = []
    for child in children:
        below = _tensors(child, querying, depth + 1)
        if below is None:
            return None
        found += below
    return found


def _position(x: object, xs: list[Tensor]) -> int:
    """Return the index of `x` itself in `xs`, or -1."""
    for i, other in enumerate(xs):
        if other is x:
            return i
    return -1


@torch.compiler.assume_constant_result
def _arrival(
    named: tuple[Any, ...], device: torch.device, dtype: torch.dtype, wanted: str | None
) -> tuple[torch.device, torch.dtype] | None:
    """Return the device and dtype of a tensor after the move, or None if that is not plain."""
    place = Place(*named)
    name = cast_dtype(str(dtype).rpartition(".")[2], wanted)
    if place == NOWHERE:
        return device, DTYPES[name]
    if place.backend in ("opencl", "xla") or device.type == "meta" or not MOVER.holds(name, place):
        return None
    return DRIVER.native(place), DTYPES[name]


def _outline(x: object, old: list[Tensor]) -> str:
    """Return text that is equal for two containers if they might be one."""
    if _form(type(x)) == "tensor":
        return str(_position(x, old))
    inner = [_outline(child, old) for child in _children(x) or []]
    return f"{type(x).__name__}({','.join(inner)})"


def _shares_memory(x: Tensor, others: list[Tensor]) -> bool:
    base = private.base_of(x)
    if base is None:
        return not private.KNOWS_VIEWS
    return any([t is base or private.base_of(t) is base for t in others if t is not x])


@torch.compiler.assume_constant_result
def _are_related(first: type, second: type) -> bool:
    a, b = verdict_on(first).kind, verdict_on(second).kind
    return isinstance(a, Structure) and isinstance(b, Structure) and a.is_related(b)


def _needs_transaction(x: Any, above: list[type]) -> bool:
    """Return whether copying `x` may take more than replacing its tensors."""
    if _form(type(x)) == "object":
        for name, value in x.__dict__.items():
            if name in _DEVICE_ATTRIBUTES or _form(type(value)) == "device":
                return True
        if not _tensors(x, False) and any([_are_related(cls, type(x)) for cls in above]):
            return True
        above = [*above, type(x)]
    return any([_needs_transaction(child, above) for child in _children(x) or []])


def _replace(x: Any, old: list[Tensor], new: list[Tensor], copied: list[str]) -> Any:
    """Return `x` with `new` for `old`. `copied` gets the outline of each container that changes."""
    if _form(type(x)) == "tensor":
        i = _position(x, old)
        return x if i < 0 else new[i]
    children = _children(x) or []
    moved = [_replace(child, old, new, copied) for child in children]
    if all([a is b for a, b in zip(moved, children)]):
        return x
    copied.append(_outline(x, old))
    if type(x) is dict:
        return dict(zip(x, moved))
    if type(x) in (list, tuple):
        return type(x)(moved)
    if isinstance(x, tuple):
        return tuple.__new__(type(x), moved)
    copy = object.__new__(type(x))
    for name, value in zip(x.__dict__, moved):
        object.__setattr__(copy, name, _unshared(value))
    return copy


def _unshared(x: Any) -> Any:
    if type(x) is dict:
        return {key: _unshared(value) for key, value in x.items()}
    return [_unshared(value) for value in x] if type(x) is list else x


@torch.compiler.disable
def _eagerly(function: Callable[..., object], *args: object) -> object:
    return function(*args)


def trace_move(
    x: Any,
    dev: Device,
    walk: Callable[[Device, object], object],
    may_be_loader: Callable[[type], bool],
) -> Any:
    policy = dev.adaptor
    asks = not fast.accepts(dev)
    if not asks and policy.library == "torch" and torch.compiler.is_dynamo_compiling():
        x = torch.from_numpy(x) if isinstance(x, np.ndarray) else x
    found = None if asks or policy.library not in (None, "torch") else _tensors(x, False)
    if found is None or _untraced(may_be_loader, type(x)):
        return _eagerly(walk, dev, x)
    place = (dev._place.backend, dev._place.index, dev._place.detail)
    old: list[Tensor] = []
    arrivals = []
    for tensor in found:
        arrival = _arrival(place, tensor.device, tensor.dtype, policy.dtype)
        if arrival is not None and dev._placement is not None:
            arrival = (META, arrival[1]) if dev._place.backend == "unknown" else None
        if arrival is None or arrival[0] != tensor.device or arrival[1] != tensor.dtype:
            if arrival is None or type(tensor) is not torch.Tensor:
                return _eagerly(walk, dev, x)
            if _position(tensor, old) < 0:
                old.append(tensor)
                arrivals.append(arrival)
    if len(old) > 1 and _may_break() and any([_shares_memory(t, old) for t in old]):
        return _eagerly(walk, dev, x)
    if old and _needs_transaction(x, []):
        return _eagerly(walk, dev, x)
    new = [
        t.to(device, dtype, non_blocking=True)
        if policy.non_blocking and device.type == "cuda"
        else plain_to(t, device, dtype)
        for t, (device, dtype) in zip(old, arrivals)
    ]
    copied: list[str] = []
    moved = _replace(x, old, new, copied)
    # The compiler would use one graph for a shared container and for two that look alike.
    return moved if len(set(copied)) == len(copied) else _eagerly(walk, dev, x)


@torch.compiler.assume_constant_result
def _name_device(device: torch.device) -> str:
    name = f"{device.type}{device.index}"
    if not hasattr(_Devices, name):
        place = DRIVER.place_of(device)
        dev = device_at(place, {"library": "torch"}, _default_library="torch", _is_answer=True)
        setattr(_Devices, name, dev)
    return name


def _only_device(x: object) -> object:
    found = _tensors(x, True)
    if found and all([t.device == found[0].device for t in found]):
        return getattr(_Devices, _name_device(found[0].device))
    return None


def get_device(x: object, walk: Callable[[object], object]) -> object:
    dev = _only_device(x)
    return _eagerly(walk, x) if dev is None else dev


def get_device_type(x: object, walk: Callable[[object], object]) -> object:
    dev = _only_device(x)
    return _eagerly(walk, x) if dev is None else type(dev)


@torch.compiler.assume_constant_result
def native(backend: str, index: int, detail: str | None) -> torch.device:
    return META if backend == "unknown" else DRIVER.native(Place(backend, index, detail))


@torch.compiler.assume_constant_result
def _name_likeness(device: torch.device, dtype: torch.dtype) -> str:
    precision = str(dtype).rpartition(".")[2]
    name, placement = (
        f"{device.type}{device.index}_{precision}",
        ON_META if device == META else None,
    )
    if not hasattr(_Devices, name):
        setattr(
            _Devices,
            name,
            device_like("torch", DRIVER.place_of(device), None, placement, precision),
        )
    return name


def like(x: object, walk: Callable[[object], object]) -> object:
    found = _tensors(x, True)
    if found and all([t.device == found[0].device and t.dtype == found[0].dtype for t in found]):
        if all([type(t) in (torch.Tensor, torch.nn.Parameter) for t in found]):
            return getattr(_Devices, _name_likeness(found[0].device, found[0].dtype))
    return _eagerly(walk, x)
