"""What ``x | dev`` does: move data, or wrap a loader. Each is imported when it is first needed."""

from typing import Any

from mldevices.adaptors import quick, shortcuts
from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.walk.plain import BUILT_IN, holds_only
from mldevices.devices import call
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice
from mldevices.loaders.recognise import is_loader, may_be_loader


def apply(dev: Device, x: Any) -> Any:
    # The compiler's stand-in calls back, with the compiler off, for what it can't trace.
    if tracer := compiler():
        return tracer.move(x, dev, apply, may_be_loader)
    hints = dev._hints
    if (resident := hints.resident) and holds_only(x, resident[0], resident[1]):
        return x
    if hints.steps and (moved := shortcuts.convert(x, hints.steps)) is not None:
        return moved
    if type(x) not in BUILT_IN and is_loader(x):
        from mldevices.loaders.iterator import DeviceIterator

        return DeviceIterator(dev, x)
    moved = quick.move(x, dev)
    if moved is quick.DECLINED or not dev.adaptor.share:
        from mldevices.adaptors.move import finish

        return finish(x, moved, dev)
    return moved


def apply_policy(adaptor: Adaptor, x: Any) -> Any:
    return apply(UnknownDevice(adaptor=adaptor), x)


call.apply = apply
