"""Ctrl-C and timeouts: passing them on, making them wait, and keeping them in a finalizer."""

import _signal as signal  # type: ignore[import-not-found]  # Its wrapper is ten times slower.
import _thread
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

# The signals whose handlers commonly raise: Ctrl-C, a scheduler's notice, and timeouts.
_RAISING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]


def raise_if_interrupt(error: BaseException) -> None:
    """Raise `error` again if it is a `TimeoutError`, or if an installed signal handler raised it.

    Such an error is no fault of the code that it landed in, so it must not be retried or reworded.
    """
    if isinstance(error, TimeoutError):
        raise error
    handlers = {_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)}
    trace = error.__traceback__ and error.__traceback__.tb_next  # The first frame caught it.
    while trace:
        if trace.tb_frame.f_code in handlers:
            raise error
        trace = trace.tb_next


def _code_of(handler: object) -> CodeType | None:
    """Return the code that a call of a function, method, partial or other object runs first."""
    while isinstance(handler, partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def clear_frames(error: BaseException) -> None:
    """Keep an error's traceback, but not the arrays in its frames."""
    import traceback

    traceback.clear_frames(error.__traceback__)


@cache
def _sigaction() -> Callable[..., int] | None:
    import ctypes

    return ctypes.CDLL(None).sigaction if os.name == "posix" else None


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Replace only Python's handler. `signal.signal` also drops one that C put in front of it."""
    import ctypes

    sigaction = _sigaction()
    if sigaction is None:
        signal.signal(number, handler)
        return
    action = ctypes.create_string_buffer(512)  # More than any system's `struct sigaction`.
    sigaction(number, None, action)
    try:
        signal.signal(number, handler)
    finally:
        sigaction(number, action, None)


@contextmanager
def held() -> Iterator[None]:
    """Deliver Ctrl-C, and signals like it, only after the block."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    calls: list[tuple[int, FrameType | None]] = []
    handlers = {n: handler for n in _RAISING if callable(handler := signal.getsignal(n))}

    def note(number: int, frame: FrameType | None) -> None:
        if holding:
            calls.append((number, frame))
        else:  # An interrupt kept the handler from being put back.
            handlers[number](number, frame)

    holding = True
    try:
        for number in handlers:
            _set_handler(number, note)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                _set_handler(number, handler)
        finally:
            holding = False
        for number, frame in calls:
            handlers[number](number, frame)


def keep_weakly(table: dict[int, Any], x: object) -> None:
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
