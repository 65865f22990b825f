"""Makes ``x | dev`` work for classes whose own ``|`` never gives way.

Their ``__or__`` and ``__ior__`` are wrapped to return ``NotImplemented`` for a device or an
adaptor, and for nothing else. A library that is imported later is wrapped as its import ends.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any, NoReturn

from mldevices import extensions
from mldevices.catalog import PACKAGES, Package
from mldevices.errors import DeviceError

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

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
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

    def __reduce__(self) -> tuple[object, ...]:
        return _Loader, (self._loader,)  # Without `_loader`, `__getattr__` would recurse.

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for call in list(_wanted.get(name, ())):
            call()


_WATCHER = _Watcher()


# `setdefault` is atomic, so the first caller of `make_way` is known even among threads.
_started: dict[None, object] = {}


class _Destination:
    """The base of what data can be piped to."""

    # These make NumPy and pandas leave `x | dev` to `__ror__`.
    __array_ufunc__ = None
    __pandas_priority__ = 10_000

    def __mlx_array__(self) -> NoReturn:
        """MLX's own `|` calls this on its operand. From Python 3.15, that `|` can't be wrapped."""
        raise DeviceError("On this Python, an MLX array can't be piped on its own. Write dev(x).")


def make_way() -> None:
    """Wrap the `|` of each known class, now or when it is imported. Only the first call acts."""
    mine = object()
    if _started.setdefault(None, mine) is mine:
        for package in PACKAGES:
            for module in package.pipes:
                when_imported(module, functools.partial(_wrap_module, package, module))
        extensions.for_each_plugin(lambda plugin: _wrap_class(plugin.array))


def _giving_way(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapped(self: object, other: object, /, *args: object, **kwargs: object) -> object:
        if isinstance(other, _Destination):
            return NotImplemented
        return method(self, other, *args, **kwargs)

    return wrapped


def _wrap_module(package: Package, module: str) -> None:
    for name in package.pipes[module]:
        _wrap_class(getattr(sys.modules[module], name, None))
    if package.pipe_function:
        home, name = package.pipe_function
        function = getattr(sys.modules.get(home), name, None)
        if isinstance(function, FunctionType):
            wrap_in_place(function, _giving_way)  # Classes that are already decorated hold it.


def _wrap_class(cls: object) -> None:
    for operator in ("__or__", "__ior__"):
        # Not `getattr`, which would find the `|` that makes unions of classes.
        owners = [base for base in getattr(cls, "__mro__", ()) if operator in vars(base)]
        if owners:
            with suppress(TypeError):  # Most classes that are written in C can't be changed.
                setattr(cls, operator, _giving_way(getattr(owners[0], operator)))


def wrap_in_place(
    function: FunctionType, wrap: Callable[[FunctionType], Callable[..., object]]
) -> None:
    """Make `function` itself do what `wrap(function)` does, for all who already hold it."""
    code, defaults = function.__code__, function.__defaults__
    original = FunctionType(code, function.__globals__, None, defaults, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__kwdefaults__ = {"_mldevices_call": wrap(original)}
    function.__code__ = _forward.__code__.replace(co_freevars=code.co_freevars)
    vars(function)["__wrapped__"] = original  # `inspect` reads its signature from this.


def _forward(*args: object, _mldevices_call: Callable[..., object], **kwargs: object) -> object:
    return _mldevices_call(*args, **kwargs)
