"""Telling a source of batches from a batch that happens to be iterable."""

import dis
from collections.abc import Iterator
from types import CodeType
from typing import Any

from mldevices.adaptors.walk.registry import may_be_iterated, verdict_on


def is_loader(x: Any) -> bool:
    """Return whether `x | dev` iterates over `x`."""
    return may_be_loader(type(x)) and not only_unpacks(x)


def may_be_loader(cls: type) -> bool:
    verdict = verdict_on(cls)
    if verdict.is_loader or not may_be_iterated(cls, verdict.kind):
        return verdict.is_loader
    record = {"__getitem__", "__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields_set__"}
    return all(record.isdisjoint(vars(base)) for base in cls.__mro__)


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
