"""Telling a source of batches from a batch that happens to be iterable."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import BUILT_ON_RUNTIME, FINALIZED, LOADER, OPAQUE, Leaf
from mldevices.adaptors.walk.registry import kind_of
from mldevices.loaders.bytecode import only_unpacks

_OURS = "mldevices.loaders."


def is_loader(x: Any) -> bool:
    """Return whether `x | dev` iterates over `x`."""
    return may_be_loader(type(x)) and not only_unpacks(x)


def may_be_loader(cls: type) -> bool:
    kind = kind_of(cls)
    if isinstance(kind, Leaf):
        return False
    if kind is OPAQUE:
        return issubclass(cls, Iterator) or cls.__name__.endswith("Loader")
    # Users build loaders on threads and queues.
    if kind in (BUILT_ON_RUNTIME, FINALIZED) or (isinstance(kind, Structure) and kind.is_guess):
        return hasattr(cls, "__iter__") and _looks_like_loader(cls)
    return kind is LOADER or any(str(base.__module__).startswith(_OURS) for base in cls.__mro__)


def _looks_like_loader(cls: type) -> bool:
    names = {name for base in cls.__mro__ for name in vars(base)}
    if "__iter__" not in names or issubclass(cls, Mapping | Sequence | Set):
        return False
    if "__next__" in names or cls.__name__.endswith(("Loader", "Generator", "Stream")):
        return True
    record = {"__getitem__", "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields_set__"}
    return not names & record
