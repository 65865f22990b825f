"""A device as an argument to other packages: torch's functions, and pydantic's models."""

from typing import Any

from mldevices.adaptors.libraries import compiler
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.driver import driver_for
from mldevices.devices.hardware.places import NOWHERE
from mldevices.devices.selection import as_device
from mldevices.devices.values import Device, warn_if_options_are_lost
from mldevices.errors import DeviceError


def call_torch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function of torch's with its own device for each of ours."""
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Device)]
    if not given or func.__name__ in ("__eq__", "__ne__", "eq", "ne"):
        return NotImplemented
    return func(*[_for_torch(x) for x in args], **{k: _for_torch(x) for k, x in kwargs.items()})


def _for_torch(x: Any) -> Any:
    if not isinstance(x, Device):
        return x
    tracer = compiler()
    if tracer:
        return tracer.native(x._place.backend, x._place.index, x._place.detail)
    if x._place == NOWHERE and x._default_library == "torch":
        return driver_for("torch").lib.device("meta")
    reason = detection.why_not("torch", x._place)
    if reason:
        raise DeviceError(
            f'torch cannot reach {x._target}: {reason}. Choose the device with library="torch", or '
            "convert the tensor with dev(tensor, library=...)."
        )
    return driver_for("torch").native(x._place)


def restore_storage(dev: Device, storage: Any, saved_at: Any) -> Any:
    """Serve as ``map_location``, which `torch.load` calls for each storage."""
    if not (isinstance(saved_at, str) and type(storage).__module__.startswith("torch")):
        raise TypeError("A device moves one object. Pass several as a tuple, and options by name.")
    serialization = driver_for("torch").lib.serialization
    return serialization.default_restore_location(storage, str(_for_torch(dev)))


def pydantic_schema(cls: type[Device]) -> dict[str, Any]:
    def read(spec: Any) -> Device:
        dev = as_device(spec)
        if not isinstance(dev, cls):
            raise ValueError(f"{dev} is not a {cls.__name__}")
        return dev

    def write(dev: Device) -> str:
        warn_if_options_are_lost(dev, "pydantic", "Give them fields of their own.")
        return str(dev)

    text = {"type": "str"}
    return {
        "type": "function-plain",
        "function": {"type": "no-info", "function": read},
        "json_schema_input_schema": text,
        "serialization": {
            "type": "function-plain",
            "function": write,
            "return_schema": text,
        },
    }
