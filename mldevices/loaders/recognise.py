"""Telling a source of batches from a batch that happens to be iterable."""

import dis
from collections.abc import Iterator, Mapping, Sequence, Set
from types import CodeType
from typing import Any

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import BUILT_ON_RUNTIME, FINALIZED, LOADER, OPAQUE, Leaf
from mldevices.adaptors.walk.registry import kind_of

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


def _code(obj: Any) -> Any:
    return getattr(getattr(type(obj), "__iter__", None), "__code__", None)


def only_unpacks(obj: Any) -> bool:
    """Guess whether an iterable just lists its own attributes, as for ``x, y = batch``.

    Nothing else tells such a batch from a loader. If it is a loader, it is moved whole.
    """
    code = _code(obj)
    if code is None or hasattr(type(obj), "__next__"):
        return False
    state = getattr(obj, "__dict__", {})
    steps = list(_outside_comprehensions(code))
    used = {step.argval for step in steps if step.opcode in dis.hasname}
    names = used - {"iter", "list", "tuple", "values"}
    fields = set(state) if names and names <= {"vars", "__dict__"} else names
    has_loop = any(step.opname == "FOR_ITER" for step in steps)
    if has_loop or len(fields) < 2 or not fields <= set(state):
        return False
    return any(hasattr(state[name], "dtype") for name in fields)


def _outside_comprehensions(code: CodeType) -> Iterator[dis.Instruction]:
    """Before Python 3.12, a comprehension was a function of its own. Leave out the same on each."""
    is_starting, end = False, 0
    for step in dis.get_instructions(code):
        if step.offset < end:
            continue
        is_starting = is_starting or step.opname == "LOAD_FAST_AND_CLEAR"
        if is_starting and step.opname == "FOR_ITER":
            is_starting, end = False, step.argval
        else:
            yield step


def only_returns_itself(obj: Any) -> bool:
    """Return whether `iter(obj)` touches nothing. That only spares a wait for a thread."""
    code = _code(obj)
    return isinstance(obj, Iterator) and not (code and (code.co_names or code.co_freevars))
