"""What ``x | dev`` does: move data, or wrap a loader."""

from __future__ import annotations

from typing import Any

from mldevices.adaptors import quick
from mldevices.adaptors.classify import only_unpacks
from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.move import move_generally
from mldevices.adaptors.registry import KNOWN, kind_of
from mldevices.devices.values import Device


def apply(dev: Device, x: Any) -> Any:
    # The compiler's stand-in calls back, with the compiler off, for what it can't trace.
    if tracer := compiler():
        return tracer.move(x, dev, apply)
    if (hint := dev._memo.get("resident")) and quick.holds_only(x, hint[0], hint[1]):
        return x
    if (KNOWN.get(type(x)) or kind_of(type(x))).loader and not only_unpacks(x):
        from mldevices.loaders import DeviceIterator

        return DeviceIterator(dev, x)
    moved = quick.move(x, dev)
    return move_generally(x, dev) if moved is quick.DECLINED else moved
