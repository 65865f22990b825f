"""Moves and queries while `torch.compile` traces.

The compiler can't trace the walk, so tensors in plain containers are handled by the little
code here, which it can. Anything else breaks the graph, and goes through the walk.
"""

from collections.abc import Callable
from typing import Any

import torch

from mldevices.adaptors.libraries.torch.tensors import DTYPES, MOVER
from mldevices.adaptors.transfer.policy import cast_dtype
from mldevices.adaptors.walk.collect import ATOMS
from mldevices.adaptors.walk.containers import Record, Structure
from mldevices.adaptors.walk.registry import kind_of
from mldevices.devices.hardware.places import Place
from mldevices.devices.libraries.torch import DRIVER
from mldevices.devices.values import Device, UnknownDevice, device_at

_ATOMS = tuple(ATOMS)


class _Devices:
    """The answers of `get_device`. The compiler only calls methods of objects it can look up."""


@torch.compiler.assume_constant_result
def _form(cls: type) -> str:
    kind = kind_of(cls)
    if type(kind) is Record:
        return "record"
    named = type(kind) is Structure and issubclass(cls, tuple) and not kind.has_dict
    return "items" if named or cls in (dict, list) else ""


def _children(x: Any) -> list[Any] | None:
    form = _form(type(x))
    if form == "record":
        return list(x.__dict__.values())
    return list(x.values() if type(x) is dict else x) if form else None


def _tensors(x: Any, found: list[Any], querying: bool) -> bool:
    """Add the tensors of `x` to `found`. Return False if it holds anything not plain."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    if isinstance(x, torch.Tensor):
        found.append(x)
        return True
    if querying and isinstance(x, torch.nn.Module):
        found += [*x.parameters(), *x.buffers()]
        return True
    children = _children(x)
    if children is None:
        return isinstance(x, _ATOMS)
    return all([_tensors(child, found, querying) for child in children])  # noqa: C419


@torch.compiler.assume_constant_result
def _target(place: tuple[Any, ...], dtype: Any, wanted: str | None) -> tuple[Any, Any] | None:
    dev = _device_at(place)
    name = cast_dtype(str(dtype).rpartition(".")[2], wanted)
    if dev.backend in ("opencl", "xla") or not MOVER.holds(name, dev._place):
        return None
    return (None if isinstance(dev, UnknownDevice) else DRIVER.native(dev._place)), DTYPES[name]


def _device_at(place: tuple[Any, ...]) -> Device:
    return device_at(Place(*place), {"library": "torch"}, _bridge="torch")


@torch.compiler.assume_constant_result
def _name_device(device: Any) -> str:
    name = f"{device.type}{device.index}"
    if not hasattr(_Devices, name):
        setattr(_Devices, name, _device_at(DRIVER.place_of(device)))
    return name


def _replace(x: Any, old: list[Any], new: list[Any]) -> Any:
    if isinstance(x, torch.Tensor):
        return next(moved for source, moved in zip(old, new) if source is x)
    children = _children(x)
    if children is None:
        return x
    moved = [_replace(child, old, new) for child in children]
    if all([a is b for a, b in zip(moved, children)]):  # noqa: C419
        return x
    if type(x) is dict:
        return dict(zip(x, moved))
    if type(x) in (list, tuple):
        return type(x)(moved)
    if isinstance(x, tuple):
        return tuple.__new__(type(x), moved)
    copy = object.__new__(type(x))
    for name, value in zip(x.__dict__, moved):
        object.__setattr__(copy, name, value)
    return copy


@torch.compiler.disable
def _eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def move(x: Any, dev: Device, walk: Callable[[Device, Any], Any], may_be_loader: Any) -> Any:
    policy = dev.adaptor
    old: list[Any] = []
    simple = not (policy.skip or policy.scalars or callable(policy.dtype))
    if not (simple and policy.library in (None, "torch") and _tensors(x, old, False)):
        return _eagerly(walk, dev, x)
    place = (dev._place.backend, dev._place.index, dev._place.detail)
    new = []
    for tensor in old:
        target = _target(place, tensor.dtype, policy.dtype)
        if target is None:
            return _eagerly(walk, dev, x)
        new.append(tensor.to(tensor.device if target[0] is None else target[0], target[1]))
    return _replace(x, old, new)


def _only_device(x: Any) -> Any:
    found: list[Any] = []
    if _tensors(x, found, True) and found and all([t.device == found[0].device for t in found]):  # noqa: C419
        return getattr(_Devices, _name_device(found[0].device))
    return None


def get_device(x: Any, walk: Callable[[Any], Any]) -> Any:
    dev = _only_device(x)
    return _eagerly(walk, x) if dev is None else dev


def get_device_type(x: Any, walk: Callable[[Any], Any]) -> Any:
    dev = _only_device(x)
    return _eagerly(walk, x) if dev is None else type(dev)
