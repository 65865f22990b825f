"""One pass over a loader, fetched ahead on a thread."""

import atexit
import contextvars
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

from mldevices.adaptors.arrays.plan import Array
from mldevices.adaptors.move import move
from mldevices.adaptors.transfer import staging
from mldevices.adaptors.transfer.mover import Threaded, mover_for
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.collect import Graph
from mldevices.catalog import LIBRARIES
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.driver import driver_for
from mldevices.devices.values import Device
from mldevices.errors import DeviceError

END: Any = object()
# A loader may block for ever, so nothing waits longer than this for its thread.
_PATIENCE = 0.5


class _Fetched(NamedTuple):
    batch: Any = END
    arrays: dict[Threaded, list[Any]] = {}  # noqa: RUF012 - never written to
    error: BaseException | None = None


class Feed:
    """Gives each batch on the device, and `END` from then on."""

    def __init__(self, dev: Device, source: Iterator[Any]) -> None:
        self._dev = dev
        self._source: Iterator[Any] = source

    def take(self) -> Any:
        batch = next(self._source, END)
        return END if batch is END else move(batch, self._dev)

    def is_spent(self) -> bool:
        """Return whether nothing is left that a new feed on the same iterator would miss."""
        return True

    def pause(self) -> None:
        """Stop working ahead, and keep what has been fetched."""

    def close(self) -> None:
        self._source = iter(())


class PrefetchingFeed(Feed):
    def __init__(self, dev: Device, source: Iterator[Any], depth: int, loader: Any) -> None:
        super().__init__(dev, source)
        self._loader = loader
        self._depth = depth
        self._ready: deque[_Fetched] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._wanted = self._ended = False
        self._pid = os.getpid()
        _feeds[id(self)] = self

    def take(self) -> Any:
        if self._pid != os.getpid():
            raise DeviceError("This loader was being iterated when the process forked. Start anew.")
        with self._changed:
            self._wanted = True
            if self._thread is None and not self._ended:
                self._start()
            self._changed.wait_for(lambda: self._ready or self._ended)
            if not self._ready:
                return END
            fetched = self._ready.popleft()
            self._changed.notify_all()
        if fetched.error is not None:
            try:
                raise fetched.error
            finally:
                del fetched  # Or the traceback would hold the error in a cycle.
        for mover, arrays in fetched.arrays.items():
            mover.claim(arrays)
        return fetched.batch

    def _start(self) -> None:
        contexts = []
        for name in filter(detection.is_imported, LIBRARIES):
            # A library that is too old for us must not stop those who don't use it.
            with suppress(ImportError, AttributeError):
                if isinstance(mover := mover_for(name), Threaded):
                    contexts.append(mover.prefetching(self._dev._target))
        run = contextvars.copy_context().run
        thread = threading.Thread(
            None, run, "mldevices-prefetch", (self._work, contexts), daemon=True
        )
        _stop_at_exit()
        thread.start()
        self._thread = thread

    def _work(self, contexts: list[AbstractContextManager[Any]]) -> None:
        staging.thread.prefetching = True
        try:
            with ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context)
                while self._wait_for_room():
                    self._deliver(self._fetch())
        except BaseException as error:
            self._deliver(_Fetched(error=error))

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._ended or not self._wanted or len(self._ready) < self._depth
            )
            if not self._wanted:
                self._thread = None  # The next `take` starts another.
            return self._wanted and not self._ended

    def _fetch(self) -> _Fetched:
        batch = next(self._source, END)
        if batch is END:
            return _Fetched()
        # The loader runs on while the caller still uses this batch, and may refill it.
        batch = move(batch, self._dev, snapshot=True)
        arrays = _arrays_in(batch)
        for mover, members in arrays.items():
            mover.publish(members)
        return _Fetched(batch, arrays)

    def _deliver(self, fetched: _Fetched) -> None:
        with self._changed:
            if not self._ended:
                self._ready.append(fetched)
                self._ended = fetched.batch is END
            self._changed.notify_all()

    def _signal_stop(self) -> threading.Thread | None:
        if self._pid != os.getpid():
            return None
        with self._changed:
            self._wanted = False
            self._changed.notify_all()
            return self._thread

    def is_spent(self) -> bool:
        return self._ended and not self._ready

    def pause(self) -> None:
        _join([self._signal_stop()])

    def close(self) -> None:
        self._ended = True
        self.pause()
        self._ready.clear()
        super().close()


def allows_threads(dev: Device) -> bool:
    """Return whether the libraries in use let a thread run a loader for `dev`."""
    names = [name for name in LIBRARIES if detection.is_imported(name) or name == dev._bridge]
    return all(driver_for(name).allows_threads(dev._target) for name in names)


def _arrays_in(batch: Any) -> dict[Threaded, list[Any]]:
    arrays: dict[Threaded, list[Any]] = {}
    tree = plain.gather(batch)
    if tree:
        found = [(tree.kinds[cls], x) for cls, xs in tree.arrays.items() for x in xs]
    else:
        found = [(visit.kind, visit.obj) for visit in Graph(batch).leaves]
    for kind, x in found:
        for mover, array in kind.carriers(x) if isinstance(kind, Array) else ():
            if isinstance(mover, Threaded):
                arrays.setdefault(mover, []).append(array)
    return arrays


def _join(threads: list[threading.Thread | None]) -> None:
    deadline = time.monotonic() + _PATIENCE
    for thread in threads:
        if thread is not None and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


_feeds: weakref.WeakValueDictionary[int, PrefetchingFeed] = weakref.WeakValueDictionary()


def _live_feeds() -> list[PrefetchingFeed]:
    # `valuerefs` is a snapshot, which other threads can't disturb.
    return [feed for ref in _feeds.valuerefs() if (feed := ref()) is not None]


def wait_until_free(loader: Any) -> None:
    """Wait for a thread that a loop has left inside `loader`, before the loader restarts."""
    for feed in _live_feeds():
        if feed._loader is loader and not feed._wanted and feed._pid == os.getpid():
            if thread := feed._thread:
                thread.join()


@cache
def _stop_at_exit() -> None:
    atexit.register(_stop_all)


def _stop_all() -> None:
    """A thread that is inside a library's C++ code when Python shuts down aborts the process."""
    _join([feed._signal_stop() for feed in _live_feeds()])
