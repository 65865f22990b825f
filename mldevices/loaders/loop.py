"""One loop over a loader, and what it takes over from the loop before."""

import inspect
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, Self

from mldevices import interrupts
from mldevices.devices.values import Device
from mldevices.loaders import methods, positions, restarts, trainers
from mldevices.loaders.feed import Feed, Work
from mldevices.loaders.prefetch import allows_threads, wait_until_free
from mldevices.loaders.recognise import only_returns_itself

# By an iterator's id, while it lives: its feed, in case it is piped anew.
_feeds: dict[int, tuple[weakref.ref[Any], Feed]] = {}
# The same for a loader that makes a new iterator for each loop, and the feed of the last.
_earlier: dict[int, tuple[weakref.ref[Any], Feed]] = {}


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


def depth_of(dev: Device, loader: Any, prefetch: int) -> int:
    """Return how many batches a thread keeps ready, if `prefetch` are asked for."""
    has_thread = prefetch and allows_threads(dev) and not trainers.must_keep_step(loader)
    return prefetch if has_thread else 0


def join(dev: Device, iterator: Any, prefetch: int, last: tuple[Any, Feed] | None) -> Loop:
    """Return a loop that goes on with `iterator` from where it is."""
    depth = depth_of(dev, iterator, prefetch)
    work = Work(dev, iterator, iterator, depth, kept=True, snapshot=prefetch > 0)
    return _loop(work, _known(iterator, last))


def begin(dev: Device, loader: Any, prefetch: int, last: tuple[Any, Feed] | None) -> Loop:
    """Call `iter(loader)`. `last` is the feed of the loop before, with its iterator if kept."""
    if not only_returns_itself(loader):
        wait_until_free(loader)
    held = [loader, *(value for _, value in positions.attributes(loader))]
    behind = [(x, feed) for x in held if (feed := _known(x, last)) and feed.start is not None]
    for x, earlier in behind:
        earlier.restart_if_reset(x)
    before = {id(x): positions.marks_of(x) for x, _ in behind}
    depth = depth_of(dev, loader, prefetch)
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


def _beginning(loader: Any, before: Feed | None, depth: int) -> restarts.Beginning | None:
    """Return what compares a loop's first batch with that of the loop before, by any pipe."""
    ref, by_any_pipe = _earlier.get(id(loader), (None, None))
    before = by_any_pipe if ref and ref() is loader else before
    earlier = before.beginning if before else None
    if not ((depth or earlier) and restarts.may_go_on(loader)):
        return None
    return restarts.Beginning(loader, earlier, before.count_left if before else int)
