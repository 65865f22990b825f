"""Ctrl-C, where it must wait, and in finalizers, where Python would ignore it."""

import _signal as signal  # type: ignore[import-not-found]  # Its wrapper is ten times slower.
import _thread
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any

# The signals whose handlers commonly raise: Ctrl-C, a scheduler's notice, and timeouts.
_RAISING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]


def raise_if_interrupt(error: BaseException) -> None:
    """Raise a timeout or a signal handler's error, which is no fault of the code it landed in."""
    trace = error.__traceback__ and error.__traceback__.tb_next  # The first frame caught it.
    while trace:
        if _is_handler(trace.tb_frame):
            raise error
        trace = trace.tb_next
    if isinstance(error, TimeoutError):
        raise error


def clear_frames(error: BaseException) -> None:
    """Keep an error's traceback, but not the arrays in its frames."""
    import traceback

    traceback.clear_frames(error.__traceback__)
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        frame.f_locals  # noqa: B018  # Before Python 3.13, this renews a copy that `_is_handler` left.


def _is_handler(frame: FrameType) -> bool:
    """Python calls a handler with a signal's number and a frame, and marks it in no other way."""
    import inspect

    names, more, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if more and type(values.get(more)) is tuple:
        arguments += values[more]
    return any(
        type(number) is int and 0 < number < signal.NSIG and type(interrupted) is FrameType
        for number, interrupted in itertools.pairwise(arguments)
    )


@cache
def _sigaction() -> Callable[..., int] | None:
    import ctypes

    return ctypes.CDLL(None).sigaction if os.name == "posix" else None


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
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
