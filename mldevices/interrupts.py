"""Ctrl-C, where it must wait, and in finalizers, where Python would ignore it."""

import _signal as signal  # type: ignore[import-not-found]  # Its wrapper is ten times slower.
import _thread
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

# The signals whose handlers commonly raise: Ctrl-C, a scheduler's notice, and timeouts.
_RAISING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]


def raise_if_interrupt(error: BaseException) -> None:
    """Raise a timeout or a signal handler's error, which is no fault of the code it landed in."""
    import traceback

    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A handler is called with the frame that it interrupts.
    for interrupted, frame in itertools.pairwise(frames):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value[:3]]
        if any(value is interrupted for value in values):
            raise error
    if isinstance(error, TimeoutError):
        raise error


@contextmanager
def held() -> Iterator[None]:
    """Deliver Ctrl-C, and signals like it, only after the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    calls: list[tuple[int, Any]] = []
    handlers = {n: handler for n in _RAISING if callable(handler := signal.getsignal(n))}

    def note(number: int, frame: Any) -> None:
        if holding:
            calls.append((number, frame))
        else:  # An interrupt kept the handler from being put back.
            handlers[number](number, frame)

    holding = True
    try:
        for number in handlers:
            signal.signal(number, note)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            holding = False
        for number, frame in calls:
            handlers[number](number, frame)


def keep_weakly(table: dict[int, Any], x: Any) -> None:
    """Have `table[id(x)]` refer to `x` while it lives. No Python runs when it dies."""
    table[id(x)] = weakref.ref(x, partial(table.pop, id(x)))


def finalizer(function: Callable[[], None]) -> object:
    """Return an object that calls `function` when it dies, and passes on a Ctrl-C during it.

    Unlike a `__del__`, a waiting generator is inside its `try` from the first instruction.
    """

    def wait() -> Iterator[None]:
        try:
            try:
                yield
            finally:
                function()
        except KeyboardInterrupt:
            function()
            _thread.start_new_thread(_thread.interrupt_main, ())

    waiting = wait()
    next(waiting)
    return waiting
