"""Taking batches from a loader: when they are asked for, or ahead of that on a thread.

Python raises `KeyboardInterrupt` only at a call or at the end of a loop's pass. So that Ctrl-C
loses no batch, there is neither between taking a batch off a queue and returning it.
"""

import atexit
import contextvars
import ctypes
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

from mldevices import interrupts
from mldevices.adaptors import fast
from mldevices.adaptors.arrays import Array
from mldevices.adaptors.move import move
from mldevices.adaptors.transfer import gpu
from mldevices.adaptors.transfer.mover import Threaded, mover_for
from mldevices.adaptors.walk.graph import Graph
from mldevices.catalog import LIBRARIES
from mldevices.devices import detection
from mldevices.devices.drivers import driver_for
from mldevices.devices.values import Device
from mldevices.errors import DeviceError
from mldevices.interrupts import raise_if_interrupt
from mldevices.loaders import positions
from mldevices.loaders.positions import Beginning, Positions

# A loader may block for ever, so a loop that ends waits no longer than this for its thread.
_PATIENCE = 0.5
# How long the interpreter waits on exit for a thread that is still computing.
_PATIENCE_AT_EXIT = 30
_running: set["Worker"] = set()
# Freeing a thread runs a finalizer, which could swallow Ctrl-C. So threads are kept here, and the
# finished ones are freed in `Worker.start`, while signals are held.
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

    def __init__(self, dev: Device, loader: object, kept: bool) -> None:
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
        contexts: list[AbstractContextManager[object]],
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


def arrays_in(batch: object) -> dict[Threaded, list[object]]:
    """Return the arrays that need care when they pass from one thread to another."""
    arrays: dict[Threaded, list[object]] = {}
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


def wait_until_free(loader: object) -> None:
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
        # A batch may take any time to make, so the thread gets `SystemExit` when it next runs
        # Python code. If the process uses no CPU, the thread is blocked, and can safely be left.
        ident = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
        while thread.is_alive() and time.monotonic() < start + _PATIENCE_AT_EXIT:
            used = time.process_time()
            thread.join(0.1)
            if time.process_time() - used < 0.002:
                break


@dataclass
class Work:
    """What one loop asks of a feed."""

    dev: Device
    loader: object
    source: Iterator[object]
    depth: int
    # Whether the loader keeps the iterator, and so may give it to a later loop.
    kept: bool
    # Whether the loader may refill a batch that the caller still has, even with no thread.
    snapshot: bool = False
    # Whether the loader pins its batches, as a `DataLoader` can.
    pins: bool = False


@dataclass
class _Slot:
    """One call of `next`, made ahead of the caller's."""

    before: Positions
    done: bool = False
    claimed: bool = False
    batch: Any = None
    # None if the batch is as the loader gave it.
    dev: Device | None = None
    arrays: dict[Threaded, list[object]] = field(default_factory=dict)
    error: BaseException | None = None

    @property
    def halts(self) -> bool:
        """Whether the loader must not run on until the caller has been here."""
        return self.done and self.dev is None


class Feed:
    """Prefetched or interrupted batches. It must not keep its loader's iterator alive."""

    def __init__(self) -> None:
        self._interrupted: list[object] = []
        self._ahead: deque[_Slot] = deque()
        self._worker: Worker | None = None
        self._news = Bell()
        # `_turn` is held to run the loader, and `_noting` to read or note its position.
        self._turn, self._noting = threading.Lock(), threading.RLock()
        # After prefetched batches were dropped: the position before them, and their number.
        self.stopped_at: Positions | None = None
        self.abandoned = 0
        # How this loop began. It is noted only if the loader makes a new iterator for each loop.
        self.beginning: Beginning | None = None
        self._has_begun = False
        # The loader's counters before its first batch, which show whether it has since restarted.
        self.start: positions.Counts | None = None
        # To notice a reset of an iterator that a later loop may get: its counters before the
        # thread's first batch, and its marks after the thread's last.
        self._base: positions.Counts = {}
        self._marks: positions.Marks | None = None

    def take(self, work: Work) -> object:
        while not self._interrupted and (work.depth or self._ahead):
            slot = self._wait_for_slot(work)
            if not slot:
                continue
            batch, error = self._claim(slot, work.dev)
            if not self._ahead or self._ahead[0] is not slot:  # Another thread was first.
                continue
            del self._ahead[0]
            slot.batch = slot.error = None
            slot.arrays = {}
            if error is None:
                return batch
            try:
                raise error
            finally:
                del error  # Or the traceback would hold the error in a cycle.
        return self._take_now(work)

    def _take_now(self, work: Work) -> object:
        box, self._interrupted = self._interrupted, []
        try:
            if not box:
                box.extend(map(next, [work.source]))  # No interrupt can land between these two.
            if not box:
                raise StopIteration
            if self.beginning:
                self._note(work, box[0])
            return (_move_pinned if work.pins else _move)(box[0], work.dev, work.snapshot)
        except BaseException as error:
            self._interrupted = box
            if box and isinstance(error, Exception):
                raise_if_interrupt(error)
                self._interrupted = []
            raise

    def _note(self, work: Work, batch: object) -> None:
        if self.beginning and not self._has_begun:
            self._has_begun = True
            self.beginning.note_first(work.loader, batch)

    def _wait_for_slot(self, work: Work) -> _Slot | None:
        worker = self._worker
        if worker and worker.pid != os.getpid():
            raise DeviceError("This loader was being iterated when the process forked. Start anew.")
        slots = list(self._ahead)
        if work.depth and not (worker and worker.wanted) and not (slots and slots[-1].halts):
            self._start(work)
        if slots and slots[0].done:
            return slots[0]
        self._news.wait(0.05)
        return None

    def _claim(self, slot: _Slot, dev: Device) -> tuple[object, BaseException | None]:
        if slot.halts:
            self.pause(patient=True)
        batch, error = slot.batch, slot.error
        try:
            for mover, arrays in slot.arrays.items():
                mover.claim(arrays)
            if error is None and slot.dev is not dev:
                batch = _move(batch, dev, snapshot=slot.dev is None)
        except Exception as fault:
            raise_if_interrupt(fault)
            error = fault
        slot.claimed = True
        if self._worker:
            self._worker.bell.ring()
        return batch, error

    def _start(self, work: Work) -> None:
        worker = Worker(work.dev, work.loader, work.kept)
        savers = positions.savers_of(work.loader, work.source)
        if work.kept and not self._ahead:
            self._base = positions.marks_of(work.source).counts
        try:
            self._worker, self.stopped_at = worker, None
            worker.start(partial(self._step, replace(work), savers), self._fail)
        except BaseException:
            worker.stop()
            raise

    def _step(self, work: Work, savers: list[tuple[object, str]], worker: Worker) -> None:
        with self._turn:  # An earlier thread may still be in the loader.
            slots = list(self._ahead)
            if slots and slots[-1].halts:
                return worker.stop()
            if worker.wanted and sum(not slot.claimed for slot in slots) < work.depth:
                with self._noting:
                    slot = _Slot(positions.save(savers))
                    self._ahead.append(slot)
                _fill(slot, work.source, work.dev, partial(self._note, work))
                self._marks = positions.marks_of(work.source) if work.kept else None
                if slot.dev is None:
                    worker.stop()
                slot.done = True
                return self._news.ring()
        worker.bell.wait(0.5)

    def _fail(self, error: Exception) -> None:
        self._ahead.append(_Slot({}, done=True, error=error))
        self._news.ring()

    def waiting(self) -> int:
        """Return how many batches the loader has given, or is making, that the caller has not."""
        return len(self._interrupted) + sum(slot.error is None for slot in list(self._ahead))

    def count_left(self) -> int:
        """Return how many batches the loader has given that the caller may never get."""
        return self.abandoned + self.waiting()

    def is_prefetching(self) -> bool:
        return self._worker is not None

    def is_from_before_a_fork(self) -> bool:
        return self._worker is not None and self._worker.pid != os.getpid()

    def position(self, owner: object, name: str, /, *args: object, **kwargs: object) -> object:
        """Return what a method of `owner` gave after the caller's last batch."""
        with self._noting:
            saved = self._ahead[0].before if self._ahead else self.stopped_at
            if saved is None:
                return getattr(owner, name)(*args, **kwargs)
        return positions.recall(saved, owner, name, bool(args or kwargs))

    def pause(self, patient: bool = False) -> None:
        """Stop working ahead. Unless `patient`, don't wait long for a loader that blocks."""
        worker = self._worker
        if worker and (worker.wanted or patient or self._ends_soon()):
            worker.stop()
            worker.join(patient)

    def _ends_soon(self) -> bool:
        return all(slot.done for slot in list(self._ahead))

    def abandon(self) -> None:
        """Free the batches that wait, and keep the position from before them."""
        self.pause()
        with self._noting:
            if self._ahead:
                self.stopped_at, self.abandoned = self._ahead[0].before, self.waiting()
            self._ahead.clear()
            self._interrupted = []
        self._news.ring()

    def restart_if_reset(self, source: object) -> None:
        """Drop the waiting batches if `source` has gone back since it gave them.

        It takes no lock, as a loader may block for ever. If the thread runs meanwhile, it gives up.
        """
        marks, slots = self._marks, list(self._ahead)
        if not (marks and slots and self._ends_soon()):
            return
        now = positions.marks_of(source)
        # If all that waits is the end of the data, dropping it loses nothing, so any change counts.
        has_ended = isinstance(slots[0].error, StopIteration) and now.counts != marks.counts
        is_idle = self._ends_soon() and self._marks is marks
        if is_idle and (has_ended or positions.went_back(self._base, marks, now)):
            self.restart()

    def restart(self) -> None:
        """Forget all that came before: the loader is somewhere else now."""
        self.abandon()
        self.stopped_at, self.abandoned, self._marks = None, 0, None
        if self.beginning:
            self.beginning.forget_earlier()


def _fill(
    slot: _Slot, source: Iterator[object], dev: Device, note: Callable[[object], None]
) -> None:
    try:
        slot.batch = next(source)
        note(slot.batch)
    except BaseException as error:
        slot.error = error
        return
    try:
        # The loader runs on while the caller still uses this batch, and may refill it.
        batch = move(slot.batch, dev, snapshot=True)
        arrays = arrays_in(batch)
        for mover, members in arrays.items():
            mover.publish(members)
    except BaseException:
        return  # The caller's thread tries again. It may own a lazy array, or have freed memory.
    slot.batch, slot.arrays, slot.dev = batch, arrays, dev


def _move(batch: object, dev: Device, snapshot: bool = False) -> object:
    try:
        return move(batch, dev, snapshot)
    except StopIteration as error:  # From a function of the user's. It would end the loop.
        raise RuntimeError("StopIteration was raised while a batch was moved") from error


def _move_pinned(batch: object, dev: Device, snapshot: bool) -> object:
    try:
        gpu.thread.has_pinned_batch = True
        return _move(batch, dev, snapshot)
    finally:
        gpu.thread.has_pinned_batch = False
