"""Where data is."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from mldevices.adaptors import fast
from mldevices.adaptors.arrays import Array, Dense
from mldevices.adaptors.transfer.host import STANDARD
from mldevices.adaptors.transfer.mover import mover_for
from mldevices.adaptors.walk.graph import Graph, Visit
from mldevices.adaptors.walk.registry import kind_of
from mldevices.devices import detection
from mldevices.devices.dtypes import FLOATS, PRECISIONS, parse_dtype, spell
from mldevices.devices.named import cpu_device, device_like
from mldevices.devices.places import NOWHERE, UNCOMMITTED, Place
from mldevices.devices.values import Converting, Device, device_at
from mldevices.dispatch import compiler
from mldevices.errors import DeviceError, MixedDevicesError

T = TypeVar("T")


def get_device(x: object) -> Converting | None:
    """Return the device of the arrays in ``x``, or ``None`` if it has none.

    The device carries their library, so ``y | get_device(x)`` can be used with ``x``.
    Arrays on different devices raise `MixedDevicesError`. Nothing is copied or waited for.

    >>> import numpy as np
    >>> get_device({"x": np.ones(2), "name": "cat"})
    CPUDevice('cpu', library='numpy')
    >>> get_device("cat") is None
    True
    """
    tracer = compiler()
    if tracer:
        return tracer.get_device(x, _get_device)  # type: ignore[no-any-return]
    return _get_device(x)  # type: ignore[return-value]


def _get_device(x: object) -> Device | None:
    return _locate_quickly(x) or _locate(x, lambda place: place)


def get_device_type(x: object) -> type[Device] | None:
    """Return the class of `get_device`'s answer. Devices of one class may differ in index.

    >>> import numpy as np
    >>> get_device_type([np.ones(2)]).__name__
    'CPUDevice'
    """
    tracer = compiler()
    if tracer:
        return tracer.get_device_type(x, _get_device_type)  # type: ignore[no-any-return]
    return _get_device_type(x)


def _get_device_type(x: object) -> type[Device] | None:
    dev = _locate_quickly(x) or _locate(x, lambda place: place.backend)
    return None if dev is None else type(dev)


@lru_cache(maxsize=128)
def _device(place: Place, library: str | None, handle: Any) -> Device:
    return device_at(
        place, {"library": library}, _default_library=library, _handle=handle, _is_answer=True
    )


def _locate_quickly(x: object) -> Device | None:
    """Answer for a plain tree with one type of array in one place, and for nothing else."""
    tree = fast.gather(x)
    if tree is None or len(tree.arrays) != 1:
        return None
    ((cls, arrays),) = tree.arrays.items()
    kind = tree.kinds[cls]
    if not isinstance(kind, Dense):
        return None
    try:
        places = kind.mover.places(arrays)
    except DeviceError:
        return None
    if len(places) != 1:
        return None
    return _device(places.pop(), kind.mover.name, kind.mover.handle(arrays[0]))


def _leaves(x: object) -> Iterator[tuple[Visit, Array]]:
    for visit in Graph(x, locating=True).leaves:
        kind = visit.kind.refine(visit.obj) if isinstance(visit.kind, Array) else None
        if isinstance(kind, Array) and not visit.constraint.why_on_host:
            yield visit, kind


def _asked(visit: Visit, question: Callable[[Any], T]) -> T:
    try:
        return question(visit.obj)
    except DeviceError as error:
        raise visit.blame(error)


def _common_library(libraries: set[str]) -> str | None:
    if len(libraries) > 1:
        libraries.discard("numpy")  # The other library can take NumPy's data, not the reverse.
    return libraries.pop() if len(libraries) == 1 else None


def _mixed(first: Visit, place: Place, second: Visit, other: Place, hint: str = "") -> DeviceError:
    return MixedDevicesError(
        f"{first.name()} is on {place}, but {second.name()} is on {other}. "
        f"{hint or 'Move them together with x | dev, or ask about one part of x.'}"
    )


def _locate(x: object, identity: Callable[[Place], Any]) -> Device | None:
    found = [(visit, kind, *_asked(visit, kind.locate)) for visit, kind in _leaves(x)]
    if not found:
        return None
    library = _common_library({library for _, _, library, _, _ in found})
    if any(place == NOWHERE for *_, place, _ in found):
        return _device(NOWHERE, library, None)
    first, first_kind, _, place, handle = found[0]
    for visit, kind, _, other, _ in found:
        if identity(other) != identity(place):
            meshed = kind.likeness(visit.obj).place == first_kind.likeness(first.obj).place
            hint = "They share a mesh: like(x) gives a device for data that is used with both."
            raise _mixed(first, place, visit, other, hint if meshed else "")
    return _device(place, library, handle)


def like(x: object) -> Converting:
    """Return the device on which data can be used with ``x``: its place, library and precision.

    Complex numbers count as their real type, and integers ask for no cast. Of several precisions,
    that of the most elements wins. The device replicates if ``x`` is sharded, and leaves JAX's
    arrays uncommitted if ``x`` is. With no arrays it is the CPU.

    >>> import numpy as np
    >>> np.hanning(3) | like(np.ones(3, "complex64"))
    array([0., 1., 0.], dtype=float32)
    """
    tracer = compiler()
    if tracer:
        return tracer.like(x, _like)  # type: ignore[no-any-return]
    return _like(x)  # type: ignore[return-value]


def _like(x: object) -> Device:
    kind = kind_of(type(x))
    if isinstance(kind, Dense):
        try:
            one = kind.likeness(x)
        except DeviceError:  # The walk below names the leaf.
            one = None
        if one and one.dtype != "object":
            return device_like(*one)
    found = [(visit, kind, _asked(visit, kind.likeness)) for visit, kind in _leaves(x)]
    if not found:
        return cpu_device()
    library = _common_library({seen.library for *_, seen in found})
    placed = [(visit, seen) for visit, _, seen in found if library in (None, seen.library)]
    placed = [(visit, seen) for visit, seen in placed if seen.placement != UNCOMMITTED] or placed
    # A traced or meta array, or a DTensor, decides for the rest.
    first, chosen = max(placed, key=lambda p: (p[1].place == NOWHERE, p[1].placement is not None))
    for visit, seen in placed:
        if chosen.place not in (NOWHERE, seen.place):
            raise _mixed(first, chosen.place, visit, seen.place)
    counts: Counter[str] = Counter()
    for visit, kind, seen in found:
        precision = PRECISIONS.get(seen.dtype)
        if precision:
            counts[precision] += math.prod(kind.summary(visit.obj)[1])
    dtype = max(reversed(FLOATS), key=lambda name: counts.get(name, -1)) if counts else ""
    return device_like(library, chosen.place, chosen.handle, chosen.placement, dtype)


def supports(dev: Device, dtype: object) -> bool:
    """`Device.supports`."""
    name, place = spell(dtype), dev._place
    name = name if name in STANDARD else parse_dtype(dtype)
    libraries = [detection.default_library(dev._target)]
    if not dev.adaptor.library:
        libraries += [driver.name for driver in detection.drivers_in_use(place)]
    return name != "preserve" and any(mover_for(n).computes(name, place) for n in libraries)
