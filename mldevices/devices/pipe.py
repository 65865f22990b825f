"""Makes ``x | dev`` work for classes whose own ``|`` never gives way.

Their ``__or__`` and ``__ior__`` are wrapped to return ``NotImplemented`` for a device,
and for nothing else. A library that is imported later is wrapped as its import ends.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mldevices.catalog import PACKAGES

_GREEDY = {module: package for package in PACKAGES for module in package.pipes}
_watcher: dict[type, _Watcher] = {}


def make_way_for(device_type: type) -> None:
    if device_type in _watcher:
        return
    watcher = _Watcher(device_type)
    if _watcher.setdefault(device_type, watcher) is watcher:
        sys.meta_path.insert(0, watcher)
        for name in _GREEDY:
            watcher.wrap(name)


def _giving_way(method: Callable[..., Any], device_type: type) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(self: Any, other: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(other, device_type):
            return NotImplemented
        return method(self, other, *args, **kwargs)

    return wrapped


class _Watcher:
    """An import finder that finds nothing itself, and hears when a module has loaded."""

    def __init__(self, device_type: type) -> None:
        self._device_type = device_type
        self._searching: set[tuple[int, str]] = set()

    def wrap(self, module: str) -> None:
        package = _GREEDY[module]
        for name in package.pipes[module]:
            cls = getattr(sys.modules.get(module), name, None)
            for operator in ("__or__", "__ior__"):
                # Not `getattr`, which would find the `|` that makes unions of classes.
                owners = [base for base in getattr(cls, "__mro__", ()) if operator in vars(base)]
                if owners:
                    method = getattr(owners[0], operator)
                    setattr(cls, operator, _giving_way(method, self._device_type))
        if package.pipe_function:
            home, name = package.pipe_function
            self._wrap_function(sys.modules.get(home), name)

    def _wrap_function(self, home: ModuleType | None, name: str) -> None:
        function = getattr(home, name, None)
        if function is None:
            return
        wrapped = _giving_way(function, self._device_type)
        setattr(home, name, wrapped)  # For classes that are decorated from now on.
        classes: list[Any] = [object]
        for cls in classes:
            classes += [sub for sub in type.__subclasses__(cls) if sub.__base__ is cls]
            if vars(cls).get("__or__") is function:
                cls.__or__ = wrapped

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if name not in _GREEDY or search in self._searching:
            return None
        self._searching.add(search)
        try:
            spec = None if name in sys.modules else importlib.util.find_spec(name)
        finally:
            self._searching.discard(search)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.wrap)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, loaded: Callable[[str], None]) -> None:
        self._loader, self._loaded = loader, loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, (self._loader, self._loaded)  # A blank one would look itself up for ever.

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded(module.__spec__.name)
