"""`DeviceIterator`: its loops over a loader, and the loader's attributes through it."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Generic, Self, SupportsIndex, TypeVar

from mldevices import interrupts
from mldevices.adaptors.move import move
from mldevices.adaptors.walk.kinds import InPlace, Node
from mldevices.adaptors.walk.registry import kind_of
from mldevices.devices.options import whole
from mldevices.devices.selection import as_device
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, quote
from mldevices.loaders import positions, trainers
from mldevices.loaders.prefetch import Feed, Work, allows_threads, wait_until_free
from mldevices.loaders.recognise import is_iterated, refuse_if_of_a_batch
from mldevices.loaders.trainers import _Piped

T = TypeVar("T")
_STATE = ("state_dict", "load_state_dict")


class DeviceIterator(_Piped, Generic[T]):
    """A loader whose batches are on ``dev``. It is what ``loader | dev`` gives.

    The loader runs on your thread, when a batch is asked for. With ``prefetch``, another thread
    keeps that many batches ready. ``len``, repeated epochs and the loader's own attributes work
    as before. Leaving a ``with`` block calls `close`.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> with DeviceIterator(cpu_device(dtype="float16"), [np.ones(1)], prefetch=1) as batches:
    ...     list(batches)
    [array([1.], dtype=float16)]
    """

    def __init__(self, dev: object, iterable: Iterable[T], prefetch: int | None = None) -> None:
        self._dev = as_device(dev)
        if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
            raise DeviceError(f"{quote(iterable)} is not iterable. Pass a loader or a generator.")
        prefetch = 0 if prefetch is None else prefetch
        if isinstance(prefetch, bool) or not hasattr(prefetch, "__index__") or prefetch < 0:
            raise DeviceError(f"prefetch={quote(prefetch)} is not a whole number from 0.")
        self._iterable, self._prefetch = iterable, int(prefetch)
        self._loops: list[weakref.ref[Loop]] = []
        # Of the last loop: its iterator, or None if no later loop can get that, and its feed.
        self._last: tuple[object, Feed] | None = None
        self._cursor: Loop | None = None
        if type(self) is DeviceIterator and all(hasattr(iterable, name) for name in _STATE):
            self.__class__ = _Stateful
        trainers.teach()

    def _around(self, loader: Iterable[object]) -> DeviceIterator[object]:
        return DeviceIterator(self._dev, loader, self._prefetch)

    @property
    def prefetch(self) -> int:
        """How many batches are kept ready."""
        return _depth_of(self._dev, self._iterable, self._prefetch)

    def __iter__(self) -> Iterator[T]:
        trainers.check(self._iterable)
        return self._note(_begin(self._dev, self._iterable, self._prefetch, self._last))

    def __next__(self) -> T:
        if self._cursor is None:
            start = _join if isinstance(self._iterable, Iterator) else _begin
            self._cursor = self._note(start(self._dev, self._iterable, self._prefetch, self._last))
            try:
                return self._cursor.__next__()  # type: ignore[no-any-return]
            except AttributeError as error:  # Some iterators are set up by their `__iter__`.
                if start is _begin or error.obj is not self._iterable:
                    raise
            self._cursor = iter(self)  # type: ignore[assignment]
        # Unlike `next`, this can't be interrupted with the batch in hand.
        return self._cursor.__next__()  # type: ignore[no-any-return, union-attr]

    def _note(self, new: Loop) -> Loop:
        self._last = new._work.source if new._work.kept else None, new._feed
        self._loops = [*(ref for ref in self._loops if ref()), weakref.ref(new)]
        return new

    def _feed(self) -> Feed | None:
        return self._last[1] if self._last else _feed_of(self._iterable)

    def __len__(self) -> int:
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_iterable", "_last"):
            raise AttributeError(name)
        found = _attribute(self, self._iterable, name, self._feed(), self._dev)
        if not self._prefetch:  # Nobody prefetches from a batch.
            refuse_if_of_a_batch(self._iterable, name, found)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._iterable, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if self._last and self._last[0] is not None and (count := self._last[1].waiting()):
            raise DeviceError(
                f"The loader is {count} prefetched batches ahead of you, and a copy of it would "
                "lack them. Save its state_dict(), or pass prefetch=0."
            )
        return DeviceIterator, (whole(self._dev, protocol), self._iterable, self._prefetch)

    def __repr__(self) -> str:
        return f"DeviceIterator({self._dev!r}, {quote(self._iterable)}, prefetch={self._prefetch})"

    def close(self) -> None:
        """End every loop over this iterator, stop its threads and drop prefetched batches."""
        for ref in self._loops:
            open_loop = ref()
            if open_loop:
                open_loop.close()
        feed = self._feed()
        if feed:
            feed.abandon()
            feed.beginning = None  # The batches were dropped on purpose, so refuse no later loop.
        self._cursor = None
        if isinstance(self._iterable, Generator) and not getattr(
            self._iterable, "gi_running", True
        ):
            self._iterable.close()


class _Stateful(DeviceIterator[T]):
    """A piped loader whose class has the two methods that save and restore a position.

    Lightning looks for them with a `Protocol`, which from Python 3.12 doesn't ask `__getattr__`.
    """

    def state_dict(self, *args: object, **kwargs: object) -> Any:
        return self.__getattr__("state_dict")(*args, **kwargs)

    def load_state_dict(self, *args: object, **kwargs: object) -> Any:
        return self.__getattr__("load_state_dict")(*args, **kwargs)


# The feed of each live iterator, by its id. If it is piped anew, its waiting batches come first.
_feeds: dict[int, tuple[weakref.ref[object], Feed]] = {}
# The last loop's feed, by the id of each live loader that makes a new iterator for each loop.
_earlier: dict[int, tuple[weakref.ref[object], Feed]] = {}


class Loop:
    """What `iter` gives for a piped loader. It has the attributes of the loader's iterator."""

    def __init__(self, work: Work, feed: Feed) -> None:
        self._work, self._feed = work, feed
        self._finalizer = interrupts.finalizer(partial(_leave, work, feed)) if work.depth else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._feed.take(self._work)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _attribute(self, self._work.source, name, self._feed, self._work.dev)

    def close(self) -> None:
        """End this loop."""
        self._work.depth, self._work.source = 0, iter(())
        _leave(self._work, self._feed)
        self._feed, self._finalizer = Feed(), None


def _leave(work: Work, feed: Feed) -> None:
    if work.kept:
        feed.pause()
    else:
        feed.abandon()


def _feed_of(source: object) -> Feed | None:
    """Return the feed that an earlier loop has left for `source`."""
    ref, feed = _feeds.get(id(source), (None, None))
    return feed if ref and ref() is source else None


def _depth_of(dev: Device, loader: object, prefetch: int) -> int:
    """Return how many batches a thread keeps ready, if `prefetch` are asked for."""
    has_thread = prefetch and allows_threads(dev) and not trainers.must_keep_step(loader)
    return prefetch if has_thread else 0


def _join(
    dev: Device, iterator: Iterator[object], prefetch: int, last: tuple[object, Feed] | None
) -> Loop:
    """Return a loop that goes on with `iterator` from where it is."""
    depth = _depth_of(dev, iterator, prefetch)
    work = Work(dev, iterator, iterator, depth, kept=True, snapshot=prefetch > 0)
    return _loop(work, _known(iterator, last))


def _begin(
    dev: Device, loader: Iterable[object], prefetch: int, last: tuple[object, Feed] | None
) -> Loop:
    """Call `iter(loader)`. `last` is the feed of the loop before, with its iterator if kept."""
    # A generator's `__iter__`, like any built-in iterator's, touches nothing that a thread uses.
    if not (isinstance(loader, Iterator) and inspect.ismethoddescriptor(type(loader).__iter__)):
        wait_until_free(loader)
    held = [loader, *(value for _, value in positions.attributes(loader))]
    behind = [(x, feed) for x in held if (feed := _known(x, last)) and feed.start is not None]
    for x, earlier in behind:
        earlier.restart_if_reset(x)
    before = {id(x): positions.marks_of(x) for x, _ in behind}
    depth = _depth_of(dev, loader, prefetch)
    beginning = _beginning(loader, last and last[1], depth)
    source = iter(loader)
    kept = source is loader or any(x is source for _, x in positions.attributes(loader))
    feed = _known(source, last) if kept else None
    if feed and feed.start is not None and id(source) in before:
        if positions.went_back(feed.start, before[id(source)], positions.marks_of(source)):
            feed.restart()
    pins = getattr(loader, "pin_memory", None) is True
    new = _loop(Work(dev, loader, source, depth, kept, prefetch > 0, pins), feed)
    if beginning and not kept:
        new._feed.beginning = beginning
        with suppress(TypeError):
            _earlier[id(loader)] = weakref.ref(loader, partial(_earlier.pop, id(loader))), new._feed
    if last and depth and inspect.isgeneratorfunction(getattr(loader, "__iter__", None)):
        new._feed.stopped_at = last[1].stopped_at  # None of the loader's code has run yet.
    return new


def _known(source: object, last: tuple[object, Feed] | None) -> Feed | None:
    feed = last[1] if last and last[0] is source is not None else _feed_of(source)
    return None if feed and feed.is_from_before_a_fork() and not feed.waiting() else feed


def _loop(work: Work, feed: Feed | None) -> Loop:
    feed = feed or Feed()
    if feed.start is None and (work.kept or work.depth):
        feed.start = positions.marks_of(work.source if work.kept else work.loader).counts
    if work.kept and work.depth:
        with suppress(TypeError):  # Most built-in iterators have no weak references.
            key = id(work.source)
            _feeds[key] = weakref.ref(work.source, partial(_feeds.pop, key)), feed
    return Loop(work, feed)


def _beginning(loader: object, before: Feed | None, depth: int) -> positions.Beginning | None:
    """Return what compares a loop's first batch with that of the loop before, by any pipe."""
    ref, by_any_pipe = _earlier.get(id(loader), (None, None))
    before = by_any_pipe if ref and ref() is loader else before
    earlier = before.beginning if before else None
    if not ((depth or earlier) and positions.may_go_on(loader)):
        return None
    return positions.Beginning(loader, earlier, before.count_left if before else int)


def _attribute(
    piped: Iterator[object], owner: object, name: str, feed: Feed | None, dev: Device
) -> object:
    """Return an attribute of `owner`, a loader or its iterator, for the caller of `piped`."""
    found = getattr(owner, name)
    if name in positions.SAVERS:
        return partial(feed.position, owner, name) if feed and callable(found) else found
    if name in positions.RESTORERS:
        return partial(_restore, feed, found) if feed and callable(found) else found
    if not inspect.isroutine(found) or getattr(found, "__self__", None) is not owner:
        return found

    @wraps(found)
    def method(*args: object, **kwargs: object) -> object:
        if feed and feed.is_prefetching():
            feed.pause(patient=True)
            if name == "next" and isinstance(owner, Iterator) and not (args or kwargs):
                return next(piped)
            if name in ("send", "throw") and isinstance(owner, Iterator):
                raise DeviceError(
                    f"The loader runs ahead of you, so {name}() would reach a later batch. "
                    "Pass prefetch=0."
                )
        result = found(*args, **kwargs)
        if feed:
            feed.restart_if_reset(owner)
        return piped if result is owner else _on_device(result, dev)

    return method


def _restore(
    feed: Feed, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    feed.pause(patient=True)
    result = method(*args, **kwargs)
    feed.restart()
    return result


def _on_device(result: Any, dev: Device) -> object:
    if is_iterated(result):
        return DeviceIterator(dev, result)
    kind = kind_of(type(result))
    # A model or a data set is no batch.
    if isinstance(kind, InPlace) or (isinstance(kind, Node) and kind.why_left(result, True)):
        return result
    return move(result, dev)
