"""Loaders whose batches arrive on a device."""

import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic, Self, SupportsIndex, TypeVar

from mldevices.devices.options import whole
from mldevices.devices.selection import as_device
from mldevices.errors import DeviceError, quote
from mldevices.loaders import loop, methods, trainers
from mldevices.loaders.feed import Feed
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

    def __init__(self, dev: Any, iterable: Iterable[T], prefetch: int | None = None) -> None:
        self._dev = as_device(dev)
        if not isinstance(iterable, Iterable) and not hasattr(type(iterable), "__getitem__"):
            raise DeviceError(f"{quote(iterable)} is not iterable. Pass a loader or a generator.")
        prefetch = 0 if prefetch is None else prefetch
        if isinstance(prefetch, bool) or not hasattr(prefetch, "__index__") or prefetch < 0:
            raise DeviceError(f"prefetch={quote(prefetch)} is not a whole number from 0.")
        self._iterable, self._prefetch = iterable, int(prefetch)
        self._loops: list[weakref.ref[loop.Loop]] = []
        # The last loop's iterator, if a later loop may get the same one, and its feed.
        self._last: tuple[Any, Feed] | None = None
        self._cursor: loop.Loop | None = None
        if type(self) is DeviceIterator and all(hasattr(iterable, name) for name in _STATE):
            self.__class__ = _Stateful
        trainers.teach()

    def _around(self, loader: Any) -> Any:
        return DeviceIterator(self._dev, loader, self._prefetch)

    @property
    def prefetch(self) -> int:
        """How many batches are kept ready."""
        return loop.depth_of(self._dev, self._iterable, self._prefetch)

    def __iter__(self) -> Iterator[T]:
        trainers.check(self._iterable)
        return self._note(loop.begin(self._dev, self._iterable, self._prefetch, self._last))

    def __next__(self) -> T:
        if self._cursor is None:
            start = loop.join if isinstance(self._iterable, Iterator) else loop.begin
            self._cursor = self._note(start(self._dev, self._iterable, self._prefetch, self._last))
            try:
                return self._cursor.__next__()  # type: ignore[no-any-return]
            except AttributeError as error:  # Some iterators are set up by their `__iter__`.
                if start is loop.begin or error.obj is not self._iterable:
                    raise
            self._cursor = iter(self)  # type: ignore[assignment]
        # Unlike `next`, this can't be interrupted with the batch in hand.
        return self._cursor.__next__()  # type: ignore[no-any-return, union-attr]

    def _note(self, new: loop.Loop) -> loop.Loop:
        self._last = new._work.source if new._work.kept else None, new._feed
        self._loops = [*(ref for ref in self._loops if ref()), weakref.ref(new)]
        return new

    def _feed(self) -> Feed | None:
        return self._last[1] if self._last else loop.feed_of(self._iterable)

    def __len__(self) -> int:
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_iterable", "_last"):
            raise AttributeError(name)
        return methods.attribute(self, self._iterable, name, self._feed(), self._dev)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._iterable, name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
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
            feed.beginning = None  # The caller means them to go.
        self._cursor = None
        if isinstance(self._iterable, Generator) and not getattr(
            self._iterable, "gi_running", True
        ):
            self._iterable.close()


class _Stateful(DeviceIterator[T]):
    """From Python 3.12 a `Protocol` doesn't ask `__getattr__`, and Lightning finds these by one."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("state_dict")(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("load_state_dict")(*args, **kwargs)
