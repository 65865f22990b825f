"""Parking a model or an optimizer's state, to make room for something else."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from mldevices.adaptors import attributes, transaction
from mldevices.adaptors.arrays import Array
from mldevices.adaptors.planner import LeafTarget, observers
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import Attr, Inert, InPlace, Kind, OptimizerKind, Path, steps
from mldevices.devices.options import options_of
from mldevices.devices.places import Place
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
    the block has put its layer. A move in the block stands, and a tensor that the block adds to a
    parked layer goes with that layer. ``x`` may hold several modules and optimizers.
    """
    dev = as_device(to)
    if set(options_of(dev.adaptor)) - {"library", "non_blocking"}:
        raise DeviceError(f"offloaded only parks, but {dev!r} has options. Pass a bare place.")
    dev = dev.with_options(library=None, non_blocking=False)
    homes = _Homes(x, dev._place)
    transaction.move(x, dev, decide=lambda visit: LeafTarget(dev if homes.parks(visit) else None))
    try:
        with homes.watching(x):
            yield x
    finally:
        homes.bring_back(x)


class _Homes:
    """A tensor is known by its identity. One that replaces it in its slot takes its home."""

    def __init__(self, x: object, parking: Place) -> None:
        graph, self._parking = Graph(x), parking
        holders = [branch.obj for branch in graph.branches if isinstance(branch.kind, InPlace)]
        if not holders:
            raise DeviceError(
                f"{quote(type(x))} holds no torch module or optimizer, so nothing in it can be "
                "parked in place. Move it with x | cpu_device(), and keep the result."
            )
        self._holders = {id(holder): weakref.ref(holder) for holder in holders}
        self._by_slot: dict[Slot, Place | None] = {
            _slot(parent, parent.parts.keys[position]): home
            for visit, home in _movable(graph)
            for parent, position in graph.holders(visit)
        }
        # Where each model's new tensors belong: with its own, or else with those of its layers.
        self._by_holder = _homes_of_models(graph)
        self._kinds = {b.kind.library: b.kind for b in graph.branches if _is_model(b.kind)}
        # By the id of its object and its name: each attribute that names a device.
        self._attributes = dict(_device_attributes(graph))
        # By id, with the tensor, which keeps that id from being used again. None is for one that
        # the block has placed.
        self._by_identity: dict[int, tuple[Any, Place | None]] = {}
        self._decided: dict[int, tuple[Any, Place | None]] = {}

    def parks(self, visit: Visit) -> bool:
        return _slot(visit.parent, visit.key) in self._by_slot

    @contextmanager
    def watching(self, x: object) -> Iterator[None]:
        """Note what was parked, and then the moves that the block makes."""
        for visit in filter(self.parks, Graph(x).leaves):
            home = self._by_slot[_slot(visit.parent, visit.key)]
            self._by_identity[id(visit.obj)] = visit.obj, home
        for attribute in self._attributes.values():
            attribute.parked = attribute.now()
        with ExitStack() as stack:
            observers.append(self._note_move)
            stack.callback(observers.remove, self._note_move)
            for kind in self._kinds.values():
                stack.enter_context(cast(InPlace, kind).watching(self._note_own_move))
            yield

    def _note_move(self, graph: Graph, placed: list[Visit]) -> None:
        for visit in placed:
            for parent, position in graph.holders(visit):
                self._stays(visit.obj, _slot(parent, parent.parts.keys[position]))
        for branch in graph.above(placed, Branch.holds_strongly):
            self._by_holder.pop(id(branch.obj), None)
            for key in branch.parts.keys if self._attributes else ():
                self._attributes.pop((id(branch.obj), key), None)

    def _note_own_move(
        self, model: object, tensors: dict[str, Any], destination: Callable[[Place], Place | None]
    ) -> None:
        home = self._by_holder.get(id(model))
        if home and destination(home) == self._parking:
            del self._by_holder[id(model)]
            for name, tensor in tensors.items():
                self._stays(tensor, (id(model), (name,)))

    def _stays(self, tensor: object, slot: Slot) -> None:
        if slot in self._by_slot:
            self._by_slot[slot] = None
        if id(tensor) in self._by_identity:
            self._by_identity[id(tensor)] = tensor, None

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
        slot = _slot(visit.parent, visit.key)
        return self._by_slot[slot] if slot in self._by_slot else self._home_of_new(visit)

    def _home_of_new(self, visit: Visit) -> Place | None:
        """A parked layer's new tensor goes with it, as `prune` and parametrizations need."""
        holder = visit.parent
        if not (holder and _is_model(holder.kind)):
            return None
        if cast(Array, visit.kind).library_of(visit.obj) != visit.library:
            return None
        # torch keeps a layer's parametrized tensors in new modules, under this name.
        above: Branch | None = holder
        while above and id(above.obj) not in self._holders and above.key != "parametrizations":
            above = above.parent
        if above and above.key == "parametrizations" and above.parent:
            holder = above.parent
        return self._by_holder.get(id(holder.obj))

    def bring_back(self, x: object) -> None:
        if not self._by_slot:
            return
        alive = {key: holder for key, ref in self._holders.items() if (holder := ref()) is not None}
        self._by_slot = {slot: home for slot, home in self._by_slot.items() if slot[0] in alive}
        self._by_holder = {key: home for key, home in self._by_holder.items() if key in alive}
        untouched = [a for a in self._attributes.values() if a.now() is a.parked]
        visits = Graph(x).visits
        removed = [holder for key, holder in alive.items() if key not in visits]
        del visits
        counts = Counter(home for _, home in self._by_identity.values())
        counts.update(self._by_slot.values())
        homes = [home for home, _ in counts.most_common() if home]
        targets: dict[Place | None, LeafTarget] = {
            home: LeafTarget(device_at(home, {})) for home in homes
        }
        for usual in homes[:1]:
            transaction.move(
                (x, removed) if removed else x,
                device_at(usual, {}),
                decide=lambda visit: targets.get(self._home_of(visit), LeafTarget(None)),
            )
        # The way back can't tell an attribute that named the host before from one that was parked.
        for attribute in untouched:
            if attribute.now() is not attribute.before:
                object.__setattr__(attribute.obj, attribute.name, attribute.before)


@dataclass
class _Attribute:
    obj: object
    name: str
    before: Any
    parked: Any = None

    def now(self) -> Any:
        return getattr(self.obj, self.name, None)


def _device_attributes(graph: Graph) -> Iterator[tuple[tuple[int, Hashable], _Attribute]]:
    for branch in graph.branches:
        for key, value in zip(branch.parts.keys, branch.parts.children):
            if isinstance(key, Attr) and type(kind := graph.kinds[type(value)]) is Inert:
                if attributes.is_updated(key, kind) and "dtype" not in key:
                    yield (id(branch.obj), key), _Attribute(branch.obj, key, value)


def _is_model(kind: Kind) -> bool:
    return isinstance(kind, InPlace) and kind.is_model


def _homes_of_models(graph: Graph) -> dict[int, Place]:
    places = dict(_movable(graph))
    for branch in graph.branches:
        if _is_model(branch.kind):
            inside = sorted(graph.held(branch), key=lambda child: isinstance(child, Branch))
            home = next((places[child] for child in inside if child in places), None)
            if home:
                places[branch] = home
    return {id(visit.obj): home for visit, home in places.items() if isinstance(visit, Branch)}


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
    for visit in graph.leaves:
        is_lent = id(visit.obj) in borrowed and isinstance(
            visit.parent and visit.parent.kind, OptimizerKind
        )
        kind = visit.kind
        if (
            isinstance(kind, Array)
            and visit.owned
            and not (is_lent or visit.constraint.why_on_host)
        ):
            library, place, _ = kind.locate(visit.obj)
            if library == visit.library:
                yield visit, place
