"""The thread that fetches and moves batches ahead of the caller."""

import atexit
import contextvars
import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from mldevices import interrupts
from mldevices.adaptors import fast
from mldevices.adaptors.arrays import Array
from mldevices.adaptors.transfer import gpu
from mldevices.adaptors.transfer.mover import Threaded, mover_for
from mldevices.adaptors.walk.graph import Graph
from mldevices.catalog import LIBRARIES
from mldevices.devices import detection
from mldevices.devices.drivers import driver_for
from mldevices.devices.values import Device

# A loader may block for ever, so a loop that ends waits no longer than this for its thread.
_PATIENCE = 0.5
# How long the interpreter waits on exit for a thread that is still computing.
_PATIENCE_AT_EXIT = 30
_running: set["Worker"] = set()
# Freeing a thread runs a finalizer, which could swallow Ctrl-C. So it is done at a safe time.
_threads: set[threading.Thread] = set()


class Bell:
    """Wakes a thread to look again. Unlike a `Condition`, it is left sound by Ctrl-C."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, timeout: float) -> None:
        """Wait for a ring, but not for ever: the ringer may have been interrupted."""
        with suppress(Empty):
            self._rings.get(timeout=timeout)


class Worker:
    """Calls `step` on a thread, in the caller's modes, for as long as it is `wanted`."""

    def __init__(self, dev: Device, loader: Any, kept: bool) -> None:
        self.wanted, self.bell, self.pid = True, Bell(), os.getpid()
        self._dev, self._loader, self._kept = dev, id(loader), kept
        self._thread: Callable[[], threading.Thread | None] = lambda: None

    def start(self, step: Callable[["Worker"], None], fail: Callable[[Exception], None]) -> None:
        contexts = []
        for name in filter(detection.is_imported, LIBRARIES):
            # A library that is too old for us must not stop those who don't use it.
            with suppress(ImportError, AttributeError):
                mover = mover_for(name)
                if isinstance(mover, Threaded):
                    contexts.append(mover.prefetching(self._dev._target))
        run, args = contextvars.copy_context().run, (self._work, contexts, step, fail)
        thread = threading.Thread(None, run, "mldevices-prefetch", args, daemon=True)
        _stop_at_exit()
        with interrupts.held():
            thread.start()
            self._thread = weakref.ref(thread)
            _threads.difference_update([old for old in list(_threads) if not old.is_alive()])
            _threads.add(thread)

    def _work(
        self,
        contexts: list[AbstractContextManager[Any]],
        step: Callable[["Worker"], None],
        fail: Callable[[Exception], None],
    ) -> None:
        gpu.thread.prefetching = True
        _running.add(self)
        try:
            with ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context)
                while self.wanted:
                    step(self)
        except Exception as error:
            fail(error)
        except SystemExit:
            pass
        finally:
            self.wanted = False
            _running.discard(self)

    def stop(self) -> None:
        self.wanted = False
        self.bell.ring()

    def join(self, patient: bool) -> None:
        """Wait for it to end. Unless `patient`, don't wait long for a loader that blocks."""
        thread = self._thread()
        if thread and self.pid == os.getpid() and thread is not threading.current_thread():
            thread.join(None if patient else _PATIENCE)


def allows_threads(dev: Device) -> bool:
    """Return whether the libraries in use let a thread run a loader for `dev`."""
    names = [
        name for name in LIBRARIES if detection.is_imported(name) or name == dev._default_library
    ]
    return all(driver_for(name).allows_threads(dev._target) for name in names)


def arrays_in(batch: Any) -> dict[Threaded, list[Any]]:
    """Return the arrays that need care when they pass from one thread to another."""
    arrays: dict[Threaded, list[Any]] = {}
    tree = fast.gather(batch)
    if tree:
        found = [(tree.kinds[cls], x) for cls, xs in tree.arrays.items() for x in xs]
    else:
        found = [(visit.kind, visit.obj) for visit in Graph(batch).leaves]
    for kind, x in found:
        if isinstance(kind, Array):
            for mover, array in kind.dense_parts(x):
                if isinstance(mover, Threaded):
                    arrays.setdefault(mover, []).append(array)
    return arrays


def wait_until_free(loader: Any) -> None:
    """Wait for the threads that would be disturbed by `iter(loader)`."""
    for worker in list(_running):
        if worker._loader == id(loader) and (worker._kept or not worker.wanted):
            worker.stop()
            worker.join(patient=True)


@cache
def _stop_at_exit() -> None:
    atexit.register(_stop_all)


def _stop_all() -> None:
    """A thread that is inside a library's C++ code when Python shuts down aborts the process."""
    workers = [worker for worker in list(_running) if worker.pid == os.getpid()]
    for worker in workers:
        worker.stop()
    threads = [thread for worker in workers if (thread := worker._thread())]
    start = time.monotonic()
    for thread in threads:
        thread.join(max(start + _PATIENCE - time.monotonic(), 0))
    for thread in filter(threading.Thread.is_alive, threads):
        # This ends it when it next runs Python code. One that uses no CPU is blocked, and is left.
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
        while thread.is_alive() and time.monotonic() < start + _PATIENCE_AT_EXIT:
            used = time.process_time()
            thread.join(0.1)
            if time.process_time() - used < 0.002:
                break
