"""A signal that arrives in the middle of a move."""

import functools
import signal

import pytest
from support import need

import mldevices as md

torch = need("torch")
HALF = md.cpu_device(dtype="float16")


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, ValueError])
def test_a_signal_handlers_error_reaches_the_caller(error, either_path):
    """The signal comes in each of the calls that a move makes to a tensor, in turn."""
    calls = []

    class Signalling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            if len(calls) == moment:
                signal.raise_signal(signal.SIGINT)
            return super().__torch_function__(func, types, args, kwargs)

    def handler(*arguments):
        raise error("time is up")

    x, dev = [torch.ones(2).as_subclass(Signalling) for _ in range(2)], HALF.with_options()
    moment = 0
    x | dev, calls.clear(), x | dev  # The first move makes more calls, to find its routes.
    before = signal.signal(signal.SIGINT, handler)
    try:
        for moment in range(1, len(calls) + 1):  # noqa: B007
            calls.clear()
            with pytest.raises(error, match="time is up"):
                x | dev
    finally:
        signal.signal(signal.SIGINT, before)
    assert moment > 4


class Alarm:
    def __call__(self, *arguments):
        raise RuntimeError("time is up")

    def ring(self, *arguments):
        raise RuntimeError("time is up")


@pytest.mark.parametrize("handler", [Alarm(), Alarm().ring, functools.partial(Alarm.ring, None)])
def test_a_handler_need_not_be_a_function(handler):
    def dtype(path, leaf):
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(RuntimeError, match="time is up"):
            [torch.ones(2)] | md.cpu_device(dtype=dtype)
    finally:
        signal.signal(signal.SIGINT, before)
