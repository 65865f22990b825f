"""Containers that can't be subclassed: closures, methods, views of mappings and weak references."""

import weakref
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import Any

from mldevices.adaptors.walk.kinds import Kind, Parts, Rebuilt
from mldevices.adaptors.walk.paths import NO_STEP, Attr


class Frozen(Rebuilt):
    """A container that is made in one step from all its children."""

    def __init__(
        self,
        items: Callable[[Any], dict[Any, Any]],
        build: Callable[[Any, dict[Any, Any]], Any],
    ) -> None:
        self._items, self._build = items, build

    def can_change(self, obj: Any) -> bool:
        return False

    def split(self, obj: Any) -> Parts:
        items = self._items(obj)
        return Parts(list(items), list(items.values()), len(items))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        return self._build(obj, dict(zip(parts.keys, fixed, strict=True)))


class Cell(Rebuilt):
    """One captured variable. Closures that shared it still do, as cells are nodes too."""

    def split(self, obj: Any) -> Parts:
        try:
            return Parts([NO_STEP], [obj.cell_contents])
        except ValueError:  # The variable is not bound yet.
            return Parts((), ())

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        return CellType()

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[Any]) -> None:
        (new.cell_contents,) = children


class Function(Rebuilt):
    """A function's captured variables, defaults and attributes, but not its globals."""

    _STATE = ("__defaults__", "__kwdefaults__")
    _LABELS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")

    def split(self, obj: Any) -> Parts:
        cells, attributes = obj.__closure__ or (), dict(vars(obj))
        keys = [*map(Attr, (*obj.__code__.co_freevars, *self._STATE, *attributes))]
        state = [getattr(obj, name) for name in self._STATE]
        return Parts(keys, [*cells, *state, *attributes.values()], len(cells))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        new = FunctionType(obj.__code__, obj.__globals__, closure=tuple(fixed) or None)
        for name in self._LABELS:
            setattr(new, name, getattr(obj, name))
        return new

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[Any]) -> None:
        for name, value in zip(parts.keys[parts.fixed :], children[parts.fixed :], strict=True):
            setattr(new, str(name), value)


KINDS: dict[type, Kind] = {
    CellType: Cell(),
    FunctionType: Function(),
    MethodType: Frozen(
        lambda obj: {Attr("__func__"): obj.__func__, Attr("__self__"): obj.__self__},
        lambda obj, items: MethodType(*items.values()),
    ),
    MappingProxyType: Frozen(dict, lambda obj, items: MappingProxyType(items)),
    type({}.values()): Frozen(lambda obj: dict(enumerate(obj)), lambda obj, items: items.values()),
    type({}.items()): Frozen(dict, lambda obj, items: items.items()),
}


class Weak(Rebuilt):
    """The walk doesn't follow a weak reference, but points it at its target's copy."""

    def split(self, obj: Any) -> Parts:
        return Parts((), ())  # The graph adds the target, if it meets that by another way.

    def target(self, obj: Any) -> Any:
        if type(obj) not in weakref.ProxyTypes:
            return weakref.ref.__call__(obj)
        try:
            return getattr(obj.__repr__, "__self__", None)  # A proxy has no other way to tell.
        except ReferenceError:
            return None

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        if type(obj) is weakref.WeakMethod:
            method: Any = obj()
            return weakref.WeakMethod(MethodType(method.__func__, fixed[0]))
        return (weakref.proxy if type(obj) in weakref.ProxyTypes else weakref.ref)(fixed[0])


# Only these very classes, and not their subclasses.
WEAK_KINDS: dict[type, Kind] = dict.fromkeys(
    (weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes), Weak()
)


def has_finalizer(obj: Any) -> bool:
    return any(
        type(ref) is weakref.ref and isinstance(ref.__callback__, weakref.finalize)
        for ref in weakref.getweakrefs(obj)
    )
