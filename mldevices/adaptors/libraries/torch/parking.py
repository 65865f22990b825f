"""Seeing a module's own `to`, which leaves no trace on a parked module if it names the host."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch

from mldevices.adaptors.libraries.torch.overrides.converter import Converter, own_tensors
from mldevices.adaptors.libraries.torch.tensors import MOVER
from mldevices.devices.hardware.places import Place, Target
from mldevices.devices.libraries.torch import private

Module = torch.nn.Module
# It is given a module, its own tensors by name, and where the call would send those of a place.
Watcher = Callable[[Any, dict[str, Any], Callable[[Place], Place | None]], None]

_watchers: list[Watcher] = []
_lock = threading.Lock()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    with _lock:
        if private.HAS_APPLY and not _watchers:
            setattr(Module, private.APPLY, _watched(getattr(Module, private.APPLY)))
        _watchers.append(watcher)
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(watcher)
            if private.HAS_APPLY and not _watchers:
                setattr(Module, private.APPLY, getattr(Module, private.APPLY).__wrapped__)


def _watched(apply: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(apply)
    def watched(module: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = apply(module, fn, *args, **kwargs)
        for watcher in [] if isinstance(fn, Converter) else list(_watchers):
            tensors = own_tensors(module) | own_tensors(module, private.BUFFERS)
            watcher(module, tensors, partial(_destination, fn))
        return result

    return watched


def _destination(fn: Callable[[Any], Any], place: Place) -> Place | None:
    try:
        return MOVER.place(fn(torch.empty(0, device=MOVER.native(Target(place)))))
    except Exception:  # It is a function of the user's, for real tensors only.
        return None
