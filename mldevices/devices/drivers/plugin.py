"""The places of the libraries that the catalog lacks."""

import sys
from typing import Any

from mldevices.devices.drivers import GPU_BACKENDS, Driver, MemoryInfo, Probe, words
from mldevices.devices.places import HOST, Place, parse_index
from mldevices.errors import summarize
from mldevices.extensions import Extension, package_of
from mldevices.interrupts import raise_if_interrupt

# DLPack's device types. Pinned memory is the host's, and managed memory a GPU's.
_TYPES = {
    "cpu": (1, 3, 11),
    "cuda": (2, 13),
    "opencl": (4,),
    "metal": (8,),
    "rocm": (10,),
    "oneapi": (14,),
}
_DLPACK = {number: backend for backend, numbers in _TYPES.items() for number in numbers}


def place_named(spec: str) -> Place:
    name, _, number = spec.partition(":")
    index = parse_index(number or "0")
    return Place(name, index) if name in ("cpu", *GPU_BACKENDS) else Place("plugin", index, name)


class PluginDriver(Driver):
    def __init__(self, extension: Extension) -> None:
        super().__init__(extension.name)
        self.plugin = extension.plugin

    def places(self) -> list[Place]:
        return [place_named(spec) for spec in self.plugin.places()]

    def probe(self, backend: str) -> Probe:
        indices = tuple(place.index for place in self.places() if place.backend == backend)
        return Probe(indices, "" if indices else f"it has no {backend} device")

    def why_not(self, place: Place) -> str | None:
        try:
            places = self.places()
        except Exception as error:
            raise_if_interrupt(error)
            return summarize(error)
        return (
            None if place in places else f"its places are: {', '.join(map(str, places)) or 'none'}"
        )

    def parse(self, native: object) -> tuple[Place, object] | None:
        try:
            known = isinstance(native, str) and any(p.detail == native for p in self.places())
        except Exception as error:  # One broken plug-in must not hide the others.
            raise_if_interrupt(error)
            return None
        return (Place("plugin", 0, str(native)), None) if known else None

    def native(self, place: Place, handle: object = None) -> object:
        return str(place)

    def synchronize(self, place: Place, handle: object) -> None:
        self.plugin.synchronize(str(place))

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        return MemoryInfo(*self.plugin.memory_info(str(place)))


class ProtocolDriver(PluginDriver):
    """A device that DLPack can't name is called after the library, as ``name:1``."""

    # The namespace of the last array seen. A wrapper's arrays may have another package's.
    seen_namespace: Any = None

    @property
    def lib(self) -> Any:
        return sys.modules.get(self.name)

    @property
    def namespace(self) -> Any:
        return self.lib if hasattr(self.lib, "__array_api_version__") else self.seen_namespace

    def devices(self) -> list[object]:
        info = getattr(self.namespace, "__array_namespace_info__", None)
        return list(info().devices()) if info else []

    def _listed(self, device: object) -> Place:
        devices = self.devices()
        index = devices.index(device) if device in devices else 0
        on_host = index == 0 and (device not in devices or "cpu" in words(str(device)))
        return HOST if on_host else Place("plugin", index, self.name)

    def place_of(self, x: Any) -> Place:
        kind, index = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (1, 0)
        backend = _DLPACK.get(kind)
        if backend == "cpu":
            return self._listed(getattr(x, "device", None))
        return Place(backend, index) if backend else Place("plugin", index, self.name)

    def places(self) -> list[Place]:
        return list(map(self._listed, self.devices())) or [HOST]

    def why_not(self, place: Place) -> str | None:
        # No protocol lists GPUs by DLPack's names, so only an upload can tell.
        return None if place.backend in GPU_BACKENDS else super().why_not(place)

    def parse(self, native: object) -> tuple[Place, object] | None:
        if package_of(type(native)) == self.name and native in self.devices():
            return self._listed(native), native
        return super().parse(native)

    def synchronize(self, place: Place, handle: object) -> None:
        """The protocols have no way to wait."""

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        return MemoryInfo(None, None)

    def native(self, place: Place, handle: object = None) -> object:
        """Return the library's device, or None if it is not known."""
        listed = (device for device in self.devices() if self._listed(device) == place)
        return next(listed, None if place == HOST else handle)


def driver(extension: Extension) -> Driver:
    return (PluginDriver if extension.plugin else ProtocolDriver)(extension)
