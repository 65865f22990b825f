"""The text form of a device: ``backend[:index]``."""

import re
from collections.abc import Iterator
from typing import Any

from mldevices import extensions
from mldevices.catalog import LIBRARIES, SIMULATOR
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.driver import driver_for
from mldevices.devices.hardware.places import NOWHERE, Place
from mldevices.errors import DeviceError, quote, unknown

BACKENDS = ("auto", "cpu", "gpu", *detection.GPU_BACKENDS, "xla", "tpu")
_ALIASES = {
    "gpu": "auto",
    "host": "cpu",
    "nvidia": "cuda",
    "hip": "rocm",
    "amd": "rocm",
    "amdgpu": "rocm",
    "mps": "metal",
    "xpu": "oneapi",
    "sycl": "oneapi",
    "cl": "opencl",
    "ocl": "opencl",
}
# The index of a spec that has none, such as "cuda".
ANY_INDEX = -1
# The index of a spec such as "cuda:free".
FREE = -2


def parse_index(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise DeviceError(f"The device index {quote(text)} is not a whole number from 0.")
    return int(text)


def _parse_wanted(text: str) -> int:
    return FREE if text.lower() == "free" else parse_index(text)


def parse_spec(spec: Any) -> Place:
    """Return the place that a spec names, without asking whether it exists."""
    if not isinstance(spec, str):
        raise unknown("backend", spec, BACKENDS)
    name, colon, rest = (part.strip() for part in spec.partition(":"))
    name = _ALIASES.get(name.lower(), name.lower())
    if not colon and (name == "free" or name.isdigit()):
        return Place("auto", _parse_wanted(name))
    if name == "xla" and (":" in rest or rest.startswith("{")):
        return Place("xla", 0, rest)
    if name in BACKENDS:
        return Place(name, _parse_wanted(rest) if colon else ANY_INDEX)
    if name == "meta" and not colon:
        return NOWHERE
    if name == SIMULATOR.name:
        return Place("plugin", _parse_wanted(rest) if colon else ANY_INDEX, name)
    found = parse_native(name)
    if found:
        return found[0]._replace(index=_parse_wanted(rest) if colon else ANY_INDEX)
    raise unknown("backend", spec.partition(":")[0], (*BACKENDS, SIMULATOR.name))


def parse_native(native: Any) -> tuple[Place, Any, str] | None:
    """Return the place, handle and library of an imported library's device object or name."""
    for library in _libraries_to_ask(native):
        found = driver_for(library).parse(native)
        if found:
            return *found, library
    return None


def _libraries_to_ask(native: Any) -> Iterator[str]:
    yield from filter(detection.is_imported, LIBRARIES)
    own = extensions.named(
        native if isinstance(native, str) else extensions.package_of(type(native))
    )
    if own:
        yield own.name
    if isinstance(native, str):
        yield from (plugin.name for plugin in extensions.plugins())
