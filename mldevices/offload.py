"""Parking a model or an optimizer's state, to make room for something else."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.move import general
from mldevices.adaptors.move.planning import LeafTarget
from mldevices.adaptors.walk.collect import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import InPlace, OptimizerKind
from mldevices.adaptors.walk.paths import Path, steps
from mldevices.devices.hardware.places import Place
from mldevices.devices.options import options_of
from mldevices.devices.selection import as_device
from mldevices.devices.values import device_at
from mldevices.errors import DeviceError, quote

T = TypeVar("T")
# The id of the nearest module or optimizer, and the path from there.
Slot = tuple[int, Path]


@contextmanager
def offloaded(x: T, to: Any = "cpu") -> Iterator[T]:
    """Park a module's tensors, or an optimizer's state without its parameters, during a block.

    On leaving, also by an error, each tensor returns to the device that it came from, wherever
    the block has put its layer. ``x`` may hold several modules and optimizers.
    """
    dev = as_device(to)
    if set(options_of(dev.adaptor)) - {"library", "non_blocking"}:
        raise DeviceError(f"offloaded only parks, but {dev!r} has options. Pass a bare place.")
    dev = dev.with_options(library=None, non_blocking=False)
    homes = _Homes(x, dev._place)
    general.move(x, dev, decide=lambda visit: LeafTarget(dev if homes.parks(visit) else None))
    try:
        homes.note_parked(x)
        yield x
    finally:
        homes.bring_back(x)


class _Homes:
    """A tensor is known by its identity. One that replaces it in its slot takes its home."""

    def __init__(self, x: Any, parking: Place) -> None:
        graph, self._parking = Graph(x), parking
        holders = [branch.obj for branch in graph.branches if isinstance(branch.kind, InPlace)]
        if not holders:
            raise DeviceError(
                f"{quote(type(x))} holds no torch module or optimizer, so nothing in it can be "
                "parked in place. Move it with x | cpu_device(), and keep the result."
            )
        self._holders = {id(holder): weakref.ref(holder) for holder in holders}
        self._by_slot = {
            _slot(parent, parent.parts.keys[position]): home
            for visit, home in _movable(graph)
            for parent, position in graph.parents.get(visit, ())
        }
        # By id, with the tensor, which keeps that id from being used again.
        self._by_identity: dict[int, tuple[Any, Place]] = {}
        self._decided: dict[int, tuple[Any, Place | None]] = {}

    def parks(self, visit: Visit) -> bool:
        return _slot(visit.parent, visit.key) in self._by_slot

    def note_parked(self, x: Any) -> None:
        for visit in filter(self.parks, Graph(x).leaves):
            self._by_identity[id(visit.obj)] = (
                visit.obj,
                self._by_slot[_slot(visit.parent, visit.key)],
            )

    def _home_of(self, visit: Visit) -> Place | None:
        """The answer for a parameter must not change once it is on its way."""
        if id(visit.obj) not in self._decided:
            self._decided[id(visit.obj)] = visit.obj, self._find_home(visit)
        return self._decided[id(visit.obj)][1]

    def _find_home(self, visit: Visit) -> Place | None:
        kind = visit.kind
        if not isinstance(kind, Array) or visit.constraint.why_on_host:
            return None
        if kind.locate(visit.obj)[1] != self._parking:  # The block has put it somewhere.
            return None
        for x in (visit.obj, visit.constraint.owner):
            if id(x) in self._by_identity:
                return self._by_identity[id(x)][1]
        return self._by_slot.get(_slot(visit.parent, visit.key))

    def bring_back(self, x: Any) -> None:
        if not self._by_slot:
            return
        alive = {key: holder for key, ref in self._holders.items() if (holder := ref()) is not None}
        self._by_slot = {slot: home for slot, home in self._by_slot.items() if slot[0] in alive}
        visits = Graph(x).visits
        removed = [holder for key, holder in alive.items() if key not in visits]
        del visits
        counts = Counter(home for _, home in self._by_identity.values())
        counts.update(self._by_slot.values())
        targets: dict[Place | None, LeafTarget] = {
            home: LeafTarget(device_at(home, {})) for home in counts
        }
        for usual, _ in counts.most_common(1):
            general.move(
                (x, removed) if removed else x,
                device_at(usual, {}),
                decide=lambda visit: targets.get(self._home_of(visit), LeafTarget(None)),
            )


def _slot(parent: Branch | None, key: Any) -> Slot:
    path = tuple(steps(key))
    while parent and not isinstance(parent.kind, InPlace):
        path, parent = (*steps(parent.key), *path), parent.parent
    return id(parent and parent.obj), path


def _movable(graph: Graph) -> Iterator[tuple[Visit, Place]]:
    borrowed = {
        id(array)
        for branch in graph.branches
        if isinstance(branch.kind, OptimizerKind)
        for array in branch.kind.borrowed(branch.obj)
    }
    for visit in graph.owned():
        is_lent = id(visit.obj) in borrowed and isinstance(
            visit.parent and visit.parent.kind, OptimizerKind
        )
        kind = visit.kind
        if isinstance(kind, Array) and not (is_lent or visit.constraint.why_on_host):
            library, place, _ = kind.locate(visit.obj)
            if library == visit.library:
                yield visit, place
