"""What ``x | dev`` does: move data, or wrap a loader."""

from typing import Any

from mldevices.adaptors import quick
from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.move import move
from mldevices.adaptors.walk.plain import BUILT_IN
from mldevices.devices import call
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice
from mldevices.loaders import DeviceIterator as DeviceIterator
from mldevices.loaders.recognise import is_loader, may_be_loader


def apply(dev: Device, x: Any) -> Any:
    # The compiler's stand-in calls back, with the compiler off, for what it can't trace.
    if tracer := compiler():
        return tracer.move(x, dev, apply, may_be_loader)
    if quick.is_there(x, dev):
        return x
    return DeviceIterator(dev, x) if type(x) not in BUILT_IN and is_loader(x) else move(x, dev)


def apply_policy(adaptor: Adaptor, x: Any) -> Any:
    return apply(UnknownDevice(adaptor=adaptor), x)


call.apply = apply
