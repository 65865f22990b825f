"""Copies that this thread has started and not yet waited for.

A mover may return results that are still being written, if it leaves a `Pending` here.
Whoever runs the routes of a move then calls `finish`, so that the move waits only once.
"""

import threading
from contextlib import suppress
from typing import Protocol


class Pending(Protocol):
    def finish(self) -> None:
        """Wait until the results are complete, and the sources are no longer read."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.started: dict[object, Pending] = {}


thread = _Thread()


def finish() -> None:
    """Wait for everything, even if one wait fails."""
    started = thread.started
    if started:
        try:
            started.popitem()[1].finish()
        finally:
            if started:
                finish()


def abandon() -> None:
    """Let the copies of a failed move end, before their memory is used again."""
    with suppress(Exception):  # The move has an error of its own to give.
        finish()
