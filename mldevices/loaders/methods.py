"""A loader's own attributes, as they are through the pipe. Batches from its methods are moved."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

from mldevices.adaptors.move import move
from mldevices.adaptors.walk.kinds import InPlace, Node
from mldevices.adaptors.walk.registry import kind_of
from mldevices.devices import call
from mldevices.devices.values import Device
from mldevices.errors import DeviceError
from mldevices.loaders import positions
from mldevices.loaders.feed import Feed
from mldevices.loaders.recognise import is_loader


def attribute(piped: Any, owner: Any, name: str, feed: Feed | None, dev: Device) -> Any:
    """Return an attribute of `owner`, a loader or its iterator, for the caller of `piped`."""
    found = getattr(owner, name)
    if name in positions.SAVERS:
        return partial(feed.position, owner, name) if feed and callable(found) else found
    if name in positions.RESTORERS:
        return partial(_restore, feed, found) if feed and callable(found) else found
    if not inspect.isroutine(found) or getattr(found, "__self__", None) is not owner:
        return found

    @wraps(found)
    def method(*args: Any, **kwargs: Any) -> Any:
        if feed and feed.is_prefetching():
            feed.pause(patient=True)
            if name == "next" and isinstance(owner, Iterator) and not (args or kwargs):
                return next(piped)
            if name in ("send", "throw") and isinstance(owner, Iterator):
                raise DeviceError(
                    f"The loader runs ahead of you, so {name}() would reach a later batch. "
                    "Pass prefetch=0."
                )
        result = found(*args, **kwargs)
        if feed:
            feed.restart_if_reset(owner)
        return piped if result is owner else _on_device(result, dev)

    return method


def _restore(feed: Feed, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    feed.pause(patient=True)
    result = method(*args, **kwargs)
    feed.restart()
    return result


def _on_device(result: Any, dev: Device) -> Any:
    if is_loader(result):
        return call.apply(dev, result)
    kind = kind_of(type(result))
    # A model or a data set is no batch.
    if isinstance(kind, InPlace) or (isinstance(kind, Node) and kind.why_left(result, True)):
        return result
    return move(result, dev)
