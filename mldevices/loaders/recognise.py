"""Telling a source of batches from a batch that happens to be iterable.

The rule reads a class's methods and an object's attributes, and runs none of its code.
"""

import numpy as np

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import Leaf
from mldevices.adaptors.walk.registry import (
    PYDANTIC,
    defines,
    kind_of,
    may_be_iterated,
    may_be_loader,
    verdict_on,
)
from mldevices.errors import DeviceError


def is_loader(x: object) -> bool:
    """Return whether `x | dev` iterates over `x`. Raise if it may be a loader or may be data."""
    if is_iterated(x):
        return True
    _refuse_if_nothing_moves(x)
    return False


def is_iterated(x: object) -> bool:
    """Return whether `x` is a loader by the rule, which takes what it can't decide for data."""
    return verdict_on(type(x)).is_loader or (may_be_loader(type(x)) and not _is_batch(x))


def refuse_if_of_a_batch(loader: object, name: str, value: object) -> None:
    """Refuse to give arrays as they are, from a piped loader that may really be a batch."""
    cls = type(loader)
    if verdict_on(cls).is_loader or not may_be_loader(cls):
        return
    values = value if isinstance(value, list | tuple) else [value]
    if any(map(_is_array, value.values() if isinstance(value, dict) else values)):
        raise DeviceError(
            f"This {cls.__name__} has __iter__, so it was piped as a loader, and its .{name} has "
            "not moved. If it is a batch, make it a dataclass, or pipe it inside a tuple. If it is "
            f"a loader, read .{name} from the loader itself."
        )


def _is_array(x: object) -> bool:
    return isinstance(kind_of(type(x)), Leaf)


def _is_numeric_array(x: object) -> bool:
    """An array of text is more likely a loader's file names than a part of a batch."""
    return _is_array(x) and not (isinstance(x, np.ndarray) and x.dtype.kind in "OSTU")


def _is_batch(x: object) -> bool:
    kind = kind_of(type(x))
    if not isinstance(kind, Structure):
        return False
    attributes = [value for value in kind.split(x).children if value is not None]
    count = sum(map(_is_numeric_array, attributes))
    if defines(type(x), "to"):
        return count > 0
    return count >= 2 and count == len(attributes)


def _refuse_if_nothing_moves(x: object) -> None:
    """An iterable that looks like data but has no arrays may be a loader that reads files."""
    cls = type(x)
    if not may_be_iterated(cls, kind_of(cls)) or defines(cls, "to", PYDANTIC):
        return
    if any(map(_is_array, getattr(x, "__dict__", {}).values())):  # This spares most batches a walk.
        return
    from mldevices.adaptors.walk.graph import Graph  # A plain first move doesn't need it.

    if not Graph(x).leaves:
        raise DeviceError(
            f"x is a {cls.__name__}, which can be iterated but has no array to move. If it is a "
            "loader, call DeviceIterator(dev, x). If it is data, pipe it inside a tuple, or teach "
            "the walk about it with register_node."
        )
