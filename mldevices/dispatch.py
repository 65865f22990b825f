"""What ``x | dev`` does: move data, or wrap a loader."""

from __future__ import annotations

from typing import Any

from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.move import move
from mldevices.adaptors.registry import KNOWN, kind_of
from mldevices.devices.values import Device


def apply(dev: Device, x: Any) -> Any:
    if tracer := compiler():
        return tracer.move(x, dev, _apply)
    return _apply(dev, x)


def _apply(dev: Device, x: Any) -> Any:
    if (KNOWN.get(type(x)) or kind_of(type(x))).loader:
        from mldevices.loaders import DeviceIterator

        return DeviceIterator(dev, x)
    return move(x, dev)
