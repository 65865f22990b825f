"""The array libraries that the catalog lacks: plug-ins, and those known by their protocols."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from mldevices.catalog import LIBRARIES, PACKAGES
from mldevices.errors import DeviceError, quote, summarize
from mldevices.interrupts import raise_if_interrupt

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PROTOCOLS = ("__array_namespace__", "__dlpack__")
_SIGNS = ("shape", "__array__", *PROTOCOLS)
_CATALOGED = {module.partition(".")[0] for package in PACKAGES for module in package.kinds}
_METHODS = ("dtype", "place", "holds", "export", "upload")
_METHODS_WITH_DEFAULTS = ("places", "cast", "synchronize", "memory_info")
_GROUP = "mldevices.plugins"


# The plug-ins that come with mldevices, by the backend that each adds: its library and its class.
# A bare checkout has no entry points, so they are listed here. One loads only when it is named.
BUNDLED = {"sim": ("mldevices_sim", "mldevices.sim.plugin:Sim")}


class SharedBackend(ABC):
    """An ability of a plug-in: the backend that it adds can hold other libraries' arrays too."""

    backend: str

    @abstractmethod
    def library(self) -> str:
        """Return the library that NumPy data joins there."""

    @abstractmethod
    def start(self, library: str) -> str | None:
        """Add the backend to one of the catalog's libraries, or return why that can't be."""

    @abstractmethod
    def note_named(self) -> None:
        """Hear that the program has asked for a device of the backend."""


class Extension:
    def __init__(self, name: str, plugin: Any = None) -> None:
        self.name = name
        # A `plugins.ArrayLibrary`, or None for a library that is known by its protocols.
        self.plugin = plugin


ADDED: dict[str, Extension] = {}
# Why an entry point could not be loaded, by its name.
BROKEN: dict[str, str] = {}
_listeners: list[Callable[[Any], None]] = []


def package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "")).partition(".")[0]


def add(plugin: Any, entry_name: str | None = None) -> None:
    try:
        plugin = plugin() if isinstance(plugin, type) else plugin
    except TypeError as error:
        raise DeviceError(f"The plug-in cannot be made: {summarize(error)}") from error
    array = getattr(plugin, "array", None)
    is_whole = all(hasattr(plugin, name) for name in _METHODS + _METHODS_WITH_DEFAULTS)
    if not isinstance(array, type) or not is_whole:
        raise DeviceError(
            f"{quote(plugin)} is not a plug-in. Derive it from mldevices.plugins.ArrayLibrary, "
            "and set its `array` to the class of the arrays."
        )
    name = package_of(array)
    if not _may_be_added(array):
        raise DeviceError(
            f"{name}.{array.__name__} can't be a plug-in's array. It must have one of "
            f"{', '.join(_SIGNS)}, and be of a library that mldevices lacks."
        )
    if entry_name not in (None, name):
        raise DeviceError(f"Its arrays are {name}'s, so the entry point must be called {name!r}.")
    ADDED[name] = Extension(name, plugin)
    for listener in _listeners:
        listener(plugin)


def for_each_plugin(listener: Callable[[Any], None]) -> None:
    """Call `listener` with each plug-in that has been added, and each that is added later."""
    _listeners.append(listener)
    for extension in list(ADDED.values()):
        if extension.plugin:
            listener(extension.plugin)


def _may_be_added(cls: type) -> bool:
    return package_of(cls) not in _CATALOGED and any(hasattr(cls, sign) for sign in _SIGNS)


@cache
def _entry_points() -> "dict[str, EntryPoint]":
    from importlib import metadata

    return {entry.name: entry for entry in metadata.entry_points(group=_GROUP)}


def _entry_point(name: str) -> "EntryPoint | None":
    bundled = dict(BUNDLED.values()).get(name)
    if bundled is None:
        return _entry_points().get(name)
    from importlib import metadata

    return metadata.EntryPoint(name, bundled, _GROUP)


def _load(name: str) -> Extension | None:
    if name not in ADDED and name not in BROKEN and (entry := _entry_point(name)):
        try:
            add(entry.load(), name)
        except Exception as error:
            raise_if_interrupt(error)
            BROKEN[name] = f"its plug-in {entry.value} is broken: {summarize(error)}"
    return ADDED.get(name)


def load_backend(backend: str) -> None:
    """Load the bundled plug-in that adds `backend`, if there is one."""
    if backend in BUNDLED:
        _load(BUNDLED[backend][0])


def shared_backend(backend: str) -> SharedBackend | None:
    """Return the plug-in that adds `backend`, if it shares that with other libraries."""
    load_backend(backend)
    for extension in list(ADDED.values()):
        if isinstance(extension.plugin, SharedBackend) and extension.plugin.backend == backend:
            return extension.plugin
    return None


def plugins() -> list[Extension]:
    """Return all the plug-ins that work, loading those that are installed."""
    for name in _entry_points():
        _load(name)
    return [extension for extension in list(ADDED.values()) if extension.plugin]


def plugin_for(cls: type) -> Extension | None:
    """Return the plug-in whose array class is `cls`."""
    if not _may_be_added(cls):
        return None
    name = package_of(cls)
    found = _load(name)
    if name in BROKEN and not (found and found.plugin):
        raise DeviceError(
            f"{name}'s arrays can't be moved, as {BROKEN[name]}. Update or remove its package."
        )
    return found if found and found.plugin and found.plugin.array is cls else None


def by_protocols(name: str) -> Extension:
    return _load(name) or ADDED.setdefault(name, Extension(name))


def named(name: str) -> Extension | None:
    """Return the plug-in called `name`, or else the imported package if it makes arrays."""
    makers = ("__array_api_version__", "from_dlpack")
    makes_arrays = any(hasattr(sys.modules.get(name), maker) for maker in makers)
    return by_protocols(name) if makes_arrays and name not in LIBRARIES else _load(name)
