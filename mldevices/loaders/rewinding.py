"""Whether `iter()` has sent a loader back to its start, as its attributes show."""

import io
import numbers
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

Path = tuple[Any, ...]
_DEPTH, _MOST = 3, 256


class Marks(NamedTuple):
    """What may hold an object's position, by the path of attribute names."""

    counts: dict[Path, Any]
    iterators: dict[Path, Any]


def marks_of(obj: Any) -> Marks:
    marks = Marks({}, {})
    found: list[tuple[Path, Any]] = [((), obj)]
    for path, x in islice(found, _MOST):
        if isinstance(x, numbers.Real):
            marks.counts[path] = float(x)
        elif isinstance(x, list | deque | set):
            marks.counts[path] = len(x)
        elif isinstance(x, io.IOBase):
            with suppress(OSError, ValueError):
                marks.counts[path] = getattr(x, "buffer", x).tell()
        else:
            if path and isinstance(x, Iterator):
                marks.iterators[path] = x
            if len(path) < _DEPTH:
                found += [((*path, name), item) for name, item in islice(attributes(x), _MOST)]
    return marks


def attributes(x: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(x, type | ModuleType):
        return
    yield from list((x if type(x) is dict else getattr(x, "__dict__", {})).items())
    for cls in type(x).__mro__:
        yield from ((name, getattr(x, name, None)) for name in vars(cls).get("__slots__", ()))


def went_back(start: dict[Path, Any], before: Marks, after: Marks) -> bool:
    """Return whether an inner iterator was replaced, or a count went back the way it came."""
    if any(after.iterators.get(path) is not old for path, old in before.iterators.items()):
        return True
    return any(
        (old - start.get(path, 0)) * (after.counts.get(path, old) - old) < 0
        for path, old in before.counts.items()
    )


def went_on(start: dict[Path, Any], now: Marks) -> bool:
    """Return whether an object may have a position of its own, which is past its start."""
    return bool(now.iterators) or any(start.get(path, 0) != n for path, n in now.counts.items())
