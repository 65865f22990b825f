"""Ctrl-C, where it must not be delivered at once."""

import _thread
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def held() -> Iterator[None]:
    """Deliver Ctrl-C only after the block."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    calls: list[Any] = []
    try:
        signal.signal(signal.SIGINT, lambda *call: calls.append(call))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if calls:
            handler(*calls[0])


def send_again() -> None:
    """Repeat a Ctrl-C that landed in a finalizer, where Python would ignore it."""
    _thread.start_new_thread(_thread.interrupt_main, ())
