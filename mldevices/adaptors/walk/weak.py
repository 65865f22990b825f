"""Weak references. The walk doesn't follow one, but it points at its target's copy."""

import weakref
from collections.abc import Sequence
from types import MethodType
from typing import Any

from mldevices.adaptors.walk.kinds import Kind, Parts, Rebuilt


class Weak(Rebuilt):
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


KINDS: dict[type, Kind] = dict.fromkeys(
    (weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes), Weak()
)


def has_finalizer(obj: Any) -> bool:
    return any(
        type(ref) is weakref.ref and isinstance(ref.__callback__, weakref.finalize)
        for ref in weakref.getweakrefs(obj)
    )
