"""What ``x | dev`` does: move data, or wrap a loader. Each is imported when it is first needed."""

from typing import Any

from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.move import move
from mldevices.adaptors.walk.plain import BUILT_IN
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice
from mldevices.loaders.recognise import is_loader, may_be_loader


def apply(dev: Device, x: Any) -> Any:
    tracer = compiler()
    if tracer:  # It calls `_apply`, with the compiler off, for what it can't trace.
        return tracer.trace_move(x, dev, _apply, may_be_loader)
    return _apply(dev, x)


def _apply(dev: Device, x: Any) -> Any:
    if type(x) not in BUILT_IN and is_loader(x):
        from mldevices.loaders.iterator import DeviceIterator

        return DeviceIterator(dev, x)
    return move(x, dev)


def apply_policy(adaptor: Adaptor, x: Any) -> Any:
    return apply(UnknownDevice(adaptor=adaptor), x)
