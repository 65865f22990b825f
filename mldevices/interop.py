"""A device as an argument to other packages: torch's functions, and pydantic's models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mldevices.devices import detection, patterns
from mldevices.devices.drivers import driver_for
from mldevices.devices.options import options_of
from mldevices.devices.places import NOWHERE
from mldevices.devices.selection import as_device
from mldevices.devices.values import Device
from mldevices.dispatch import compiler
from mldevices.errors import DeviceError, quote
from mldevices.extensions import package_of

_NUMBERS = {cls.__name__: cls for cls in (bool, int, float, complex)}


def call_torch(
    func: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Call a function of torch's with its own device for each of ours."""
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Device)]
    if not given or func.__name__ in ("__eq__", "__ne__", "eq", "ne"):
        return NotImplemented
    return func(*[_for_torch(x) for x in args], **{k: _for_torch(x) for k, x in kwargs.items()})


def _for_torch(x: object) -> object:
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


def restore_storage(dev: Device, storage: object, saved_at: object) -> Any:
    """Serve as ``map_location``, which `torch.load` calls for each storage."""
    if not (isinstance(saved_at, str) and package_of(type(storage)) == "torch"):
        raise TypeError("A device moves one object. Pass several as a tuple, and options by name.")
    serialization = driver_for("torch").lib.serialization
    return serialization.default_restore_location(storage, str(_for_torch(dev)))


def pydantic_schema(cls: type[Device]) -> dict[str, object]:
    """A device is written as its spec; or, if it has options, as a table of those and the spec."""

    def read(stored: object) -> Device:
        dev = _from_table(stored) if isinstance(stored, Mapping) else as_device(stored)
        if not isinstance(dev, cls):
            raise ValueError(f"{dev} is not a {cls.__name__}")
        return dev

    def write(dev: Device) -> str | dict[str, object]:
        options = {name: _as_json(name, value) for name, value in options_of(dev.adaptor).items()}
        return {"spec": dev._spec, **options} if options else dev._spec

    stored = {"type": "union", "choices": [{"type": "str"}, {"type": "dict"}]}
    return {
        "type": "function-plain",
        "function": {"type": "no-info", "function": read},
        "json_schema_input_schema": stored,
        "serialization": {"type": "function-plain", "function": write, "return_schema": stored},
    }


def _as_json(name: str, option: object) -> object:
    option = patterns.plain(option)
    if isinstance(option, tuple) and all(cls in _NUMBERS.values() for cls in option):
        return [cls.__name__ for cls in option]
    if callable(option) or isinstance(option, tuple):
        raise DeviceError(
            f"{name}={quote(option)} can't be written as JSON. Use patterns or Python's own number "
            "types, or set that option in code with dev.with_options."
        )
    return option


def _from_table(table: Mapping[str, Any]) -> Device:
    options = dict(table)
    if "spec" not in options:
        raise ValueError(f'{quote(table)} names no device. Add one, as in "spec": "cuda:0".')
    if isinstance(options.get("scalars"), list):
        options["scalars"] = tuple(_NUMBERS.get(str(name), name) for name in options["scalars"])
    dev: Device = as_device(options.pop("spec"), **options)
    return dev
