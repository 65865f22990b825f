"""What ``x | dev`` does: move data, or wrap a loader. Each is imported when it is first needed."""

import sys
from types import ModuleType
from typing import Any

from mldevices.adaptors.move import move
from mldevices.adaptors.walk.containers import BUILT_IN
from mldevices.adaptors.walk.registry import may_be_loader
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device, UnknownDevice
from mldevices.loaders.recognise import is_loader


def compiler() -> ModuleType | None:
    """Return the module that stands in for the walk while a compiler traces our code."""
    if not sys.modules.get("torch._dynamo"):
        return None
    # After a graph break torch runs a frame as it is, but still traces those that it calls.
    if not sys.modules["torch"].compiler.is_dynamo_compiling():
        import mldevices.adaptors.torch.private as private

        if not private.frame_callback():
            return None
    import mldevices.adaptors.torch.compile as tracer

    return tracer


def apply(dev: Device, x: object) -> Any:
    tracer = compiler()
    if tracer:  # It calls `_apply`, with the compiler off, for what it can't trace.
        return tracer.trace_move(x, dev, _apply, may_be_loader)
    return _apply(dev, x)


def _apply(dev: Device, x: Any) -> Any:
    if type(x) not in BUILT_IN and is_loader(x):
        from mldevices.loaders.iterator import DeviceIterator

        return DeviceIterator(dev, x)
    return move(x, dev)


def apply_policy(adaptor: Adaptor, x: object) -> Any:
    return apply(UnknownDevice(adaptor=adaptor), x)
