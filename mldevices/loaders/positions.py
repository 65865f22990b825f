"""A loader's position: what it saves, what its attributes show, and whether it starts afresh."""

import copy
import hashlib
import io
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from mldevices.adaptors.arrays import dense_parts
from mldevices.adaptors.packages import RESTARTING_LOADERS
from mldevices.adaptors.transfer import host
from mldevices.adaptors.walk.graph import Graph
from mldevices.adaptors.walk.kinds import ATOMS
from mldevices.adaptors.walk.registry import table_name
from mldevices.errors import DeviceError, quote, summarize

# The names that torchdata, Hugging Face and Grain use.
SAVERS = ("state_dict", "get_state")
RESTORERS = ("load_state_dict", "set_state")
# By the owner's id and the method's name: what it gave, or raised.
Positions = dict[tuple[int, str], object]


def savers_of(*owners: object) -> list[tuple[object, str]]:
    distinct = {id(owner): owner for owner in owners}.values()
    return [(o, name) for o in distinct for name in SAVERS if callable(getattr(o, name, None))]


def save(savers: list[tuple[object, str]]) -> Positions:
    positions: Positions = {}
    for owner, name in savers:
        try:
            positions[id(owner), name] = copy.deepcopy(getattr(owner, name)())
        except Exception as error:
            positions[id(owner), name] = error.with_traceback(None)
    return positions


def recall(positions: Positions, owner: object, name: str, has_arguments: bool) -> object:
    saved = positions.get((id(owner), name), DeviceError("it was not saved"))
    if has_arguments:
        why = "it is saved without arguments"
    elif isinstance(saved, Exception):
        why = summarize(saved)
    else:
        return copy.deepcopy(saved)
    raise DeviceError(
        f"The loader has run ahead of your last batch, and its {name}() from then is not known: "
        f"{why}. Pass prefetch=0, or ask between epochs."
    )


Path = tuple[object, ...]
Counts = dict[Path, float]
# How deep an object's attributes are searched for its position, and how many of them.
_DEPTH, _MOST = 3, 256


class Marks(NamedTuple):
    """An object's counters and inner iterators, by the path of attribute names."""

    counts: Counts
    iterators: dict[Path, object]


def marks_of(obj: object) -> Marks:
    marks = Marks({}, {})
    found: list[tuple[Path, object]] = [((), obj)]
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


def attributes(x: object) -> Iterator[tuple[object, object]]:
    if isinstance(x, type | ModuleType):
        return
    yield from list((x if type(x) is dict else getattr(x, "__dict__", {})).items())
    for cls in type(x).__mro__:
        yield from ((name, getattr(x, name, None)) for name in vars(cls).get("__slots__", ()))


def went_back(start: Counts, before: Marks, after: Marks) -> bool:
    """Return whether an inner iterator was replaced, or a count went back the way it came."""
    if any(after.iterators.get(path) is not old for path, old in before.iterators.items()):
        return True
    for path, old in before.counts.items():
        first, new = start.get(path, 0), after.counts.get(path, old)
        rose_then_fell, fell_then_rose = first < old > new, first > old < new
        if rose_then_fell or fell_then_rose:
            return True
    return False


def went_on(first: Marks, last: Marks, now: Marks) -> bool:
    """Return whether an object has kept a position of its own from one loop to the next.

    The marks are from after one loop's first batch, after its last, and after the next's first.
    """
    keeps_iterator = any(now.iterators.get(path) is old for path, old in last.iterators.items())
    has_moved = any(last.counts.get(path, n) != n for path, n in first.counts.items())
    return keeps_iterator or (has_moved and not went_back(first.counts, last, now))


def may_go_on(loader: object) -> bool:
    """Return False if no loop over `loader` could give what the one before had fetched ahead."""
    if isinstance(loader, Sequence):
        return False
    if any(table_name(cls) in RESTARTING_LOADERS for cls in type(loader).__mro__):
        return False
    return not getattr(loader, "num_workers", 0)  # Workers drop what they have fetched, too.


class Beginning:
    """How one loop began. `count_left` counts what the `earlier` loop fetched in vain."""

    def __init__(
        self, loader: object, earlier: "Beginning | None", count_left: Callable[[], int]
    ) -> None:
        self._earlier, self._count_left = earlier, count_left
        self._before = marks_of(loader)
        self._digest: bytes | None = None
        self._after: Marks | None = None

    def forget_earlier(self) -> None:
        self._earlier, self._count_left = None, int

    def note_first(self, loader: object, batch: object) -> None:
        """Raise if the loader may have gone on from where the loop before left it."""
        self._digest, self._after = _digest_of(batch), marks_of(loader)
        earlier, count = self._earlier, self._count_left()
        self.forget_earlier()  # Or each loop would keep all before it.
        if not (earlier and earlier._after and count):
            return
        if self._digest is not None and self._digest == earlier._digest:
            return
        has_gone_on = went_on(earlier._after, self._before, self._after)
        if has_gone_on or not _has_length(loader):
            raise DeviceError(
                f"The last loop over {quote(loader)} left {count} prefetched batches, and this one "
                "doesn't begin as that did, so they may be lost. If it goes on where it stopped, "
                "give DeviceIterator iter(loader), or prefetch=0. If it starts afresh, call "
                "close() on the DeviceIterator between loops."
            )


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _digest_of(batch: object) -> bytes | None:
    graph, digest = Graph([batch]), hashlib.blake2b()
    for branch in graph.branches:
        digest.update(ascii([x for x in branch.parts.children if type(x) in ATOMS]).encode())
    try:
        for visit in graph.leaves:
            for mover, array in dense_parts(visit.kind, visit.obj):
                digest.update(host.as_bytes(mover.export([array], leaving=False)[0]))
    except Exception:  # It can't be read on the host, so it shows nothing.
        return None
    return digest.digest()
