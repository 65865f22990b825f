"""Running a function when a module has been imported, now or later."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

# By module: what to call each time that it has run.
_wanted: dict[str, dict[Callable[[], object], None]] = {}


def when_imported(module: str, call: Callable[[], object]) -> None:
    """Call `call` once `module` is there. A second request with the same function does nothing."""
    calls = _wanted.setdefault(module, {})
    if call in calls:
        return
    calls[call] = None
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    if sys.modules.get(module):
        call()


class _Watcher:
    """An import finder that finds nothing itself, and hears when a module has loaded."""

    def __init__(self) -> None:
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        search = (threading.get_ident(), name)
        if name not in _wanted or search in self._searching:
            return None
        self._searching.add(search)
        try:
            spec = None if name in sys.modules else importlib.util.find_spec(name)
        finally:
            self._searching.discard(search)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, (self._loader,)  # A blank one would look itself up for ever.

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for call in list(_wanted.get(name, ())):
            call()


_WATCHER = _Watcher()
