"""Deciding a type's kind: the nearest base class that a table knows wins."""

from __future__ import annotations

import dis
import enum
import importlib
import io
import numbers
import pathlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from types import BuiltinFunctionType, ModuleType, NoneType
from typing import Any

from mldevices.adaptors import builtin_nodes
from mldevices.adaptors.containers import BASES, structure_for
from mldevices.adaptors.kinds import Inert, Kind
from mldevices.adaptors.libraries import EXTENSIONS, PYTREES, SEALED
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device

NUMBER = Inert("a number; scalars=True moves numbers", number=True)
LOADER = Inert("a loader or iterator; pipe it on its own to move its batches", loader=True)
RUNTIME = Inert("a runtime object")
GENERATOR = Inert("a random generator, which stays as it was seeded")
OPAQUE = Inert("a type whose state is hidden; register_node teaches the walk about it")

_KINDS: dict[type, Kind] = {
    **dict.fromkeys((bool, int, float, complex), NUMBER),
    **dict.fromkeys((str, bytes, bytearray, memoryview), Inert("text or bytes")),
    **dict.fromkeys((NoneType, range, slice, type(...), pathlib.PurePath), Inert("not an array")),
    **dict.fromkeys((type, ModuleType, BuiltinFunctionType, Device, Adaptor), RUNTIME),
    random.Random: GENERATOR,
    **builtin_nodes.KINDS,
}
_RUNTIME_PACKAGES = frozenset(
    "_thread _weakrefset asyncio concurrent contextvars http logging multiprocessing queue "  # noqa: SIM905
    "sched selectors socket sqlite3 ssl subprocess tarfile tempfile threading unittest weakref "
    "zipfile".split()
)
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _module_of(cls: type) -> str:
    module = getattr(cls, "__module__", "")
    return module if isinstance(module, str) else ""


def _extension(name: str) -> Any:
    return importlib.import_module(f"mldevices.adaptors.libraries.{name}")


def _library_kind(base: type, cls: type) -> Kind | None:
    module = _module_of(base)
    if module.startswith("mldevices.") and (own := vars(base).get("_kind")):
        return own()  # type: ignore[no-any-return]
    while module:
        if module in EXTENSIONS and (kind := _extension(EXTENSIONS[module]).KINDS.get(base)):
            # A kind that depends on the subclass is listed as the function that makes it.
            return kind if isinstance(kind, Kind) else kind(cls)
        module = module.rpartition(".")[0]
    return None


def _is_written_in_python(cls: type) -> bool:
    flags, new = cls.__flags__, vars(cls).get("__new__")
    native = isinstance(new, BuiltinFunctionType) or flags & _IMMUTABLE_TYPE
    return bool(flags & HEAP_TYPE) and not native


def _is_loader(cls: type) -> bool:
    """Tell a source of batches from a batch that happens to be iterable."""
    names = {name for base in cls.__mro__ for name in vars(base)}
    if "__iter__" not in names or issubclass(cls, Mapping | Sequence | Set):
        return False
    if "__next__" in names or cls.__name__.endswith(("Loader", "Generator", "Stream")):
        return True
    record = {"__getitem__", "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields_set__"}
    return not names & record


def only_unpacks(obj: Any) -> bool:
    """Return whether an iterable just lists its own attributes, as for ``x, y = batch``."""
    code = getattr(getattr(type(obj), "__iter__", None), "__code__", None)
    if code is None or hasattr(type(obj), "__next__"):
        return False
    state = getattr(obj, "__dict__", {})
    names = set(code.co_names) - {"iter", "list", "tuple", "values"}
    fields = set(state) if names and names <= {"vars", "__dict__"} else names
    has_loop = any(step.opname == "FOR_ITER" for step in dis.get_instructions(code))
    if has_loop or len(fields) < 2 or not fields <= set(state):
        return False
    return any(hasattr(state[name], "dtype") for name in fields)


def classify(cls: type, registered: Mapping[type, Kind]) -> Kind:
    builtin: type | None = None
    hidden = False
    for base in cls.__mro__:
        if kind := registered.get(base):
            return kind
        if issubclass(cls, enum.Enum):  # An IntEnum is a name, not a number.
            continue
        if kind := _KINDS.get(base) or _library_kind(base, cls):
            return kind
        package = _module_of(base).partition(".")[0]
        if reason := SEALED.get(package) or SEALED.get(_module_of(base)):
            return Inert(reason)
        if package in _RUNTIME_PACKAGES:  # Users build loaders on threads and queues.
            return LOADER if base is not cls and _is_loader(cls) else RUNTIME
        if base in BASES:
            builtin = builtin or base
        elif not _is_written_in_python(base) and not hasattr(base, "n_sequence_fields"):
            # Python 3.12 writes `Generic` in C, but it stores nothing.
            hidden = hidden or base.__name__ != "Generic"
    return _by_shape(cls, None if hidden else builtin)


def _by_shape(cls: type, builtin: type | None) -> Kind:
    """Classify a type that no table names. `builtin` is None if it can't be copied."""
    if issubclass(cls, enum.Enum):
        return Inert("an enum")
    if issubclass(cls, io.IOBase):
        return RUNTIME
    if issubclass(cls, numbers.Number):
        return Inert("a number with no dtype")
    if not issubclass(cls, dict | list | tuple) or builtin is None:
        for module, reader in PYTREES.items():
            # A library that is too old for us must not stop those who don't use it.
            with suppress(ImportError, AttributeError):
                if sys.modules.get(module) and (node := _extension(reader).node_for(cls, builtin)):
                    return node  # type: ignore[no-any-return]
    if builtin is None:
        return LOADER if issubclass(cls, Iterator) or cls.__name__.endswith("Loader") else OPAQUE
    node = structure_for(cls, builtin)
    node.loader = builtin is object and _is_loader(cls)
    return node
