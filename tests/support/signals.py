"""Real signals, at moments that a test cannot choose."""

import gc
import random
import signal
import time

import pytest


def interrupt(work, times):
    """Repeat `work`, with a real signal at a seeded moment within about two of its calls."""
    for _ in range(4):
        start = time.perf_counter()
        work()
        span = 2 * (time.perf_counter() - start) + 2e-4
    moments, before = random.Random(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # JAX has a callback for each collection, in which Python ignores Ctrl-C.
    try:
        for _ in range(times):
            deadline = time.monotonic() + 3
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, min(span, 0.01)))
                while time.monotonic() < deadline:
                    work()
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
