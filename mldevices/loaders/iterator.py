"""Loaders whose batches arrive on a device."""

import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

from mldevices.devices.hardware.places import HOST, NOWHERE
from mldevices.devices.selection import as_device
from mldevices.errors import DeviceError, quote
from mldevices.loaders.prefetch import END, Feed, PrefetchingFeed, allows_threads, wait_until_free

T = TypeVar("T")


class DeviceIterator(Generic[T]):
    """A loader whose batches are on ``dev``. It is what ``loader | dev`` gives.

    A thread keeps ``prefetch`` batches ready: by default 2 on an accelerator and none on the
    CPU. ``len``, repeated epochs and the loader's own attributes work as before. Leaving a
    ``with`` block calls `close`.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> with DeviceIterator(cpu_device(dtype="float16"), [np.ones(1)], prefetch=1) as batches:
    ...     list(batches)
    [array([1.], dtype=float16)]
    """

    def __init__(self, dev: Any, iterable: Iterable[T], prefetch: int | None = None) -> None:
        self._dev = as_device(dev)
        if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
            raise DeviceError(f"{quote(iterable)} is not iterable. Pass a loader or a generator.")
        if prefetch is None:
            prefetch = 0 if self._dev._place in (HOST, NOWHERE) else 2
        if isinstance(prefetch, bool) or not hasattr(prefetch, "__index__") or prefetch < 0:
            raise DeviceError(f"prefetch={quote(prefetch)} is not a whole number from 0.")
        self._iterable, self._prefetch = iterable, int(prefetch)
        self._feeds: weakref.WeakSet[Feed] = weakref.WeakSet()
        # An iterator has one pass, so batches fetched ahead of a `break` wait for the next loop.
        self._only_feed: Feed | None = None
        self._cursor: Iterator[T] | None = None

    @property
    def prefetch(self) -> int:
        """How many batches are kept ready."""
        return self._prefetch if self._prefetch and allows_threads(self._dev) else 0

    def __iter__(self) -> Iterator[T]:
        if self._only_feed is not None and not self._only_feed.is_spent():
            return _drain(self._only_feed, resumable=True)
        wait_until_free(self._iterable)
        dev, source, depth = self._dev, iter(self._iterable), self.prefetch
        feed = PrefetchingFeed(dev, source, depth, self._iterable) if depth else Feed(dev, source)
        self._feeds.add(feed)
        if source is self._iterable and not _rewinds(source):
            self._only_feed = feed
        return _drain(feed, resumable=feed is self._only_feed)

    def __next__(self) -> T:
        if self._cursor is None:
            self._cursor = iter(self)
        return next(self._cursor)

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_iterable":
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._iterable, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceIterator, (self._dev, self._iterable, self._prefetch)

    def __repr__(self) -> str:
        return f"DeviceIterator({self._dev!r}, {quote(self._iterable)}, prefetch={self._prefetch})"

    def close(self) -> None:
        """End every loop over this iterator, stop its threads and drop prefetched batches."""
        for feed in list(self._feeds):
            feed.close()
        self._cursor = self._only_feed = None
        if isinstance(self._iterable, Generator) and not getattr(
            self._iterable, "gi_running", True
        ):
            self._iterable.close()


def _rewinds(source: Any) -> bool:
    """Return whether `__iter__` does more than return the iterator, as one that resets does."""
    code = getattr(type(source).__iter__, "__code__", None)
    return code is not None and bool(code.co_names)


def _drain(feed: Feed, resumable: bool) -> Iterator[Any]:
    # Python closes this generator when a loop ends in any way, which stops the thread.
    try:
        while (box := [feed.take()])[0] is not END:
            yield box.pop()  # A variable would keep the batch after the caller dropped it.
    finally:
        if resumable:
            feed.pause()
        else:
            feed.close()
