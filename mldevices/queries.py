"""Where data is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from mldevices.adaptors import quick
from mldevices.adaptors.collect import Graph, Visit
from mldevices.adaptors.kinds import NO_RULE, Leaf
from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.paths import format_path
from mldevices.adaptors.registry import KNOWN, kind_of
from mldevices.devices.driver import NOWHERE, Place
from mldevices.devices.values import Device, device_at
from mldevices.errors import DeviceError, MixedDevicesError

# The last answer, with the array type and the test that would show it to be right again.
_guess: tuple[type, Callable[[Any], bool], Device] | None = None


def get_device(x: Any) -> Device | None:
    """Return the device of the arrays in ``x``, or ``None`` if it has none.

    The device carries their library, so ``y | get_device(x)`` can be used with ``x``.
    Arrays on different devices raise `MixedDevicesError`. Nothing is copied or waited for.

    >>> import numpy as np
    >>> get_device({"x": np.ones(2), "name": "cat"})
    CPUDevice('cpu', library='numpy')
    >>> get_device("cat") is None
    True
    """
    if tracer := compiler():
        return tracer.get_device(x, get_device)  # type: ignore[no-any-return]
    return _locate_quickly(x) or _locate(x, lambda place: place)


def get_device_type(x: Any) -> type[Device] | None:
    """Return the class of `get_device`'s answer. Devices of one class may differ in index.

    >>> import numpy as np
    >>> get_device_type([np.ones(2)]).__name__
    'CPUDevice'
    """
    if tracer := compiler():
        return tracer.get_device_type(x, get_device_type)  # type: ignore[no-any-return]
    dev = _locate_quickly(x) or _locate(x, lambda place: place.backend)
    return None if dev is None else type(dev)


@lru_cache(maxsize=128)
def _device(place: Place, library: str | None, handle: Any) -> Device:
    return device_at(place, {"library": library}, _bridge=library, _handle=handle)


def _locate_quickly(x: Any) -> Device | None:
    """Answer for a plain tree with one type of array in one place, and for nothing else."""
    global _guess
    if (guess := _guess) and quick.holds_only(x, guess[0], guess[1]):
        return guess[2]
    found = quick.gather(x)
    if found is None or len(found[0]) != 1:
        return None
    ((cls, arrays),) = found[0].items()
    mover: Any = KNOWN.get(cls) or kind_of(cls)
    try:
        places = mover.places(arrays)
    except DeviceError:
        return None
    if len(places) != 1:
        return None
    dev = _device(places.pop(), mover.name, mover.handle(arrays[0]))
    hint = mover.resident(dev._place)
    _guess = hint and (*hint, dev)
    return dev


def _located(x: Any) -> Iterator[tuple[Visit, str, Place, Any]]:
    graph = Graph(x, locating=True)
    for visit in graph.leaves:
        kind = visit.kind.refine(visit.obj) if isinstance(visit.kind, Leaf) else None
        if isinstance(kind, Leaf) and not graph.rules.get(id(visit.obj), NO_RULE).stay:
            try:
                yield visit, *kind.locate(visit.obj)
            except DeviceError as error:
                raise visit.blame(error)


def _locate(x: Any, identity: Callable[[Place], Any]) -> Device | None:
    found = list(_located(x))
    if not found:
        return None
    libraries = {library for _, library, _, _ in found}
    if len(libraries) > 1:
        libraries.discard("numpy")  # The other library can take NumPy's data, not the reverse.
    library = libraries.pop() if len(libraries) == 1 else None
    if any(place == NOWHERE for _, _, place, _ in found):
        return _device(NOWHERE, library, None)
    first, _, place, handle = found[0]
    for visit, _, other, _ in found:
        if identity(other) != identity(place):
            raise MixedDevicesError(
                f"{format_path(first.path())} is on {place}, but {format_path(visit.path())} is on "
                f"{other}. Move them together with x | dev, or ask about one part of x."
            )
    return _device(place, library, handle)
