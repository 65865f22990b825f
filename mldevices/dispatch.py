"""What ``x | dev`` does: move data, or wrap a loader. Each is imported when it is first needed."""

from typing import Any

from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.move import fast_path
from mldevices.adaptors.walk.plain import BUILT_IN
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice
from mldevices.loaders.recognise import is_loader, may_be_loader


def apply(dev: Device, x: Any) -> Any:
    # The compiler's stand-in calls back, with the compiler off, for what it can't trace.
    tracer = compiler()
    if tracer:
        return tracer.trace_move(x, dev, apply, may_be_loader)
    if type(x) not in BUILT_IN and is_loader(x):
        from mldevices.loaders.iterator import DeviceIterator

        return DeviceIterator(dev, x)
    moved = fast_path.try_move(x, dev)
    if moved is fast_path.DECLINED or not dev.adaptor.share:
        from mldevices.adaptors.move.general import finish

        return finish(x, moved, dev)
    return moved


def apply_policy(adaptor: Adaptor, x: Any) -> Any:
    return apply(UnknownDevice(adaptor=adaptor), x)
