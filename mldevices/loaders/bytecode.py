"""All that is read from a class's `__iter__` without calling it. No batch can be lost by it."""

import dis
from collections.abc import Iterator
from typing import Any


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
    names = set(code.co_names) - {"iter", "list", "tuple", "values"}
    fields = set(state) if names and names <= {"vars", "__dict__"} else names
    has_loop = any(step.opname == "FOR_ITER" for step in dis.get_instructions(code))
    if has_loop or len(fields) < 2 or not fields <= set(state):
        return False
    return any(hasattr(state[name], "dtype") for name in fields)


def only_returns_itself(obj: Any) -> bool:
    """Return whether `iter(obj)` touches nothing. That only spares a wait for a thread."""
    code = _code(obj)
    return isinstance(obj, Iterator) and not (code and (code.co_names or code.co_freevars))
