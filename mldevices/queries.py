"""Where data is."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from mldevices.adaptors.arrays.plan import Array, Dense
from mldevices.adaptors.libraries import compiler
from mldevices.adaptors.transfer.mover import Resident
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.devices.hardware.places import NOWHERE, Place
from mldevices.devices.values import Device, device_at
from mldevices.errors import DeviceError, MixedDevicesError

# The last answer, with the array type and the test that would show it to be right again.
_guess: tuple[Resident, Device] | None = None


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
    if _guess:
        (cls, test), dev = _guess
        if plain.holds_only(x, cls, test):
            return dev
    tree = plain.gather(x)
    if tree is None or len(tree.arrays) != 1:
        return None
    ((cls, arrays),) = tree.arrays.items()
    if not isinstance(kind := tree.kinds[cls], Dense):
        return None
    try:
        places = kind.mover.places(arrays)
    except DeviceError:
        return None
    if len(places) != 1:
        return None
    dev = _device(places.pop(), kind.mover.name, kind.mover.handle(arrays[0]))
    if resident := kind.mover.resident(dev._place):
        _guess = resident, dev
    return dev


def _located(x: Any) -> Iterator[tuple[Visit, str, Place, Any]]:
    for visit in Graph(x, locating=True).leaves:
        kind = visit.kind.refine(visit.obj) if isinstance(visit.kind, Array) else None
        if isinstance(kind, Array) and not visit.rule.stay:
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
                f"{first.name()} is on {place}, but {visit.name()} is on "
                f"{other}. Move them together with x | dev, or ask about one part of x."
            )
    return _device(place, library, handle)
