"""One loop over a loader, and what it takes over from the loop before."""

import inspect
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Self

from mldevices import interrupts
from mldevices.catalog import PACKAGES
from mldevices.devices.values import Device
from mldevices.errors import quote, warn
from mldevices.loaders import methods, positions
from mldevices.loaders.feed import Feed, Work
from mldevices.loaders.prefetch import wait_until_free
from mldevices.loaders.recognise import only_returns_itself

# The modules whose loaders are known to start afresh in each loop.
_RESTARTING = {module for package in PACKAGES for module in package.loaders}
# By an iterator's id, while it lives: its feed, in case it is piped anew.
_feeds: dict[int, tuple[weakref.ref[Any], Feed]] = {}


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
        return methods.attribute(self, self._work.source, name, self._feed, self._work.dev)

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


def feed_of(source: Any) -> Feed | None:
    """Return the feed that an earlier loop has left for `source`."""
    ref, feed = _feeds.get(id(source), (None, None))
    return feed if ref and ref() is source else None


def join(dev: Device, iterator: Any, depth: int, last: tuple[Any, Feed] | None) -> Loop:
    """Return a loop that goes on with `iterator` from where it is."""
    return _loop(Work(dev, iterator, iterator, depth, kept=True), _known(iterator, last))


def begin(dev: Device, loader: Any, depth: int, last: tuple[Any, Feed] | None) -> Loop:
    """Call `iter(loader)`. `last` is the feed of the loop before, with its iterator if kept."""
    if not only_returns_itself(loader):
        wait_until_free(loader)
    held = [loader, *(value for _, value in positions.attributes(loader))]
    behind = [(x, feed) for x in held if (feed := _known(x, last)) and feed.start is not None]
    for x, earlier in behind:
        earlier.restart_if_reset(x)
    before = {id(x): positions.marks_of(x) for x, _ in behind}
    source = iter(loader)
    kept = source is loader or any(x is source for _, x in positions.attributes(loader))
    feed = _known(source, last) if kept else None
    if feed and feed.start is not None and id(source) in before:
        if positions.went_back(feed.start, before[id(source)], positions.marks_of(source)):
            feed.restart()
    elif last and last[1].abandoned and not hasattr(loader, "__len__"):
        _warn_if_lost(loader, last[1])
    new = _loop(Work(dev, loader, source, depth, kept), feed)
    if last and depth and inspect.isgeneratorfunction(getattr(loader, "__iter__", None)):
        new._feed.stopped_at = last[1].stopped_at  # None of the loader's code has run yet.
    return new


def _known(source: Any, last: tuple[Any, Feed] | None) -> Feed | None:
    feed = last[1] if last and last[0] is source is not None else feed_of(source)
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


def _warn_if_lost(loader: Any, feed: Feed) -> None:
    if getattr(getattr(loader, "__iter__", None), "__module__", "") in _RESTARTING:
        return
    if positions.went_on(feed.start or {}, positions.marks_of(loader)):
        warn(
            f"{feed.abandoned} prefetched batches of {quote(loader)} were dropped, as each loop "
            "over it is a new epoch. If it goes on where it stopped, they are lost: give "
            "DeviceIterator iter(loader) instead, or prefetch=0."
        )
