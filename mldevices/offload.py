"""Parking a model or an optimizer's state, to make room for something else."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.move import general
from mldevices.adaptors.move.planning import LeafTarget
from mldevices.adaptors.walk.collect import Graph
from mldevices.adaptors.walk.kinds import InPlace, OptimizerKind
from mldevices.adaptors.walk.paths import Path
from mldevices.devices.hardware.places import Place
from mldevices.devices.options import options_of
from mldevices.devices.selection import as_device
from mldevices.devices.values import device_at
from mldevices.errors import DeviceError, quote

T = TypeVar("T")


@contextmanager
def offloaded(x: T, to: Any = "cpu") -> Iterator[T]:
    """Park a module's tensors, or an optimizer's state without its parameters, during a block.

    On leaving, also by an error, each tensor returns to the device that it came from. ``x`` may
    hold several modules and optimizers.
    """
    dev = as_device(to)
    if set(options_of(dev.adaptor)) - {"library", "non_blocking"}:
        raise DeviceError(f"offloaded only parks, but {dev!r} has options. Pass a bare place.")
    dev = dev.with_options(library=None, non_blocking=False)
    homes = _homes(x)
    general.move(x, dev, decide=lambda visit: LeafTarget(dev if visit.path() in homes else None))
    try:
        yield x
    finally:
        devices = {place: device_at(place, {}) for place in set(homes.values())}
        if devices:
            ((usual, _),) = Counter(homes.values()).most_common(1)
            choices = {path: LeafTarget(devices[place]) for path, place in homes.items()}
            general.move(
                x, devices[usual], decide=lambda v: choices.get(v.path(), LeafTarget(None))
            )


def _homes(x: Any) -> dict[Path, Place]:
    graph = Graph(x)
    if not any(isinstance(branch.kind, InPlace) for branch in graph.branches):
        raise DeviceError(
            f"{quote(type(x))} holds no torch module or optimizer, so nothing in it can be parked "
            "in place. Move it with x | cpu_device(), and keep the result."
        )
    borrowed = {
        id(array)
        for branch in graph.branches
        if isinstance(branch.kind, OptimizerKind)
        for array in branch.kind.borrowed(branch.obj)
    }
    homes = {}
    for visit in graph.owned():
        is_lent = id(visit.obj) in borrowed and isinstance(
            visit.parent and visit.parent.kind, OptimizerKind
        )
        kind = visit.kind
        if isinstance(kind, Array) and not (is_lent or visit.constraint.why_on_host):
            library, place, _ = kind.locate(visit.obj)
            if library == visit.library:
                homes[visit.path()] = place
    return homes
