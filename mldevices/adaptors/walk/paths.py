"""Paths to leaves, and errors that name them."""

from collections.abc import Sequence
from typing import Any

from mldevices.errors import printable, quote

Path = tuple[Any, ...]


class Attr(str):
    """An attribute's name in a path. It equals the plain string, but prints as ``.name``."""

    __slots__ = ()


class Hidden(Attr):
    """A private attribute that users reach through its owner. It prints as nothing."""

    __slots__ = ()


class Exposed(Attr):
    """A private attribute that a property of the same name gives. It prints as that."""

    __slots__ = ()


class Steps(tuple[Any, ...]):
    """Several steps of a path, or none, between a container and one child."""

    __slots__ = ()


# For storage that users don't name, such as the `data` of a `UserDict`.
NO_STEP = Steps()
_MAX_SHOWN = 24


def steps(key: Any) -> Sequence[Any]:
    return key if type(key) is Steps else (key,)


def _format_step(key: Any) -> str:
    if not isinstance(key, Attr):
        return f"[{quote(key)}]"
    if type(key) is not Attr:
        return "" if type(key) is Hidden else f".{printable(key.lstrip('_'))}"
    return f"[{key}]" if key.isdigit() else f".{printable(key)}"


def format_path(path: Path) -> str:
    """Write a path as a user would type it, calling the whole structure ``x``."""
    if len(path) <= _MAX_SHOWN:
        return "x" + "".join(map(_format_step, path))
    half = _MAX_SHOWN // 2
    tail = "".join(map(_format_step, path[-half:]))
    return f"{format_path(path[:half])} <{len(path) - _MAX_SHOWN} more> {tail}"
