"""The text form of a device: ``backend[:index]``."""

from collections.abc import Iterator
from typing import Any

from mldevices import extensions
from mldevices.catalog import LIBRARIES
from mldevices.devices import detection
from mldevices.devices.drivers import GPU_BACKENDS, driver_for
from mldevices.devices.places import NOWHERE, Place, parse_index
from mldevices.errors import unknown

BACKENDS = ("auto", "cpu", "gpu", *GPU_BACKENDS, "xla", "tpu")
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


def _parse_wanted(text: str) -> int:
    return FREE if text.lower() == "free" else parse_index(text)


def parse_spec(spec: object) -> Place:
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
    extensions.load_backend(name)
    found = parse_native(name)
    if found:
        return found[0]._replace(index=_parse_wanted(rest) if colon else ANY_INDEX)
    raise unknown("backend", spec.partition(":")[0], (*BACKENDS, *extensions.BUNDLED))


def parse_native(native: object) -> tuple[Place, Any, str] | None:
    """Return the place, handle and library of an imported library's device object or name."""
    for library in _libraries_to_ask(native):
        found = driver_for(library).parse(native)
        if found:
            return *found, library
    return None


def _libraries_to_ask(native: object) -> Iterator[str]:
    yield from filter(detection.is_imported, LIBRARIES)
    own = extensions.named(
        native if isinstance(native, str) else extensions.package_of(type(native))
    )
    if own:
        yield own.name
    if isinstance(native, str):
        yield from (plugin.name for plugin in extensions.plugins())
