"""Copying the containers above changed leaves, and finding the slots of models that hold one."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple, cast

from mldevices.adaptors.walk.containers import (
    MUTABLE,
    Attachments,
    Cell,
    Frozen,
    Function,
    PlainObject,
    Structure,
)
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import InPlace, Rebuilt
from mldevices.adaptors.walk.registry import Registered
from mldevices.errors import DeviceError, LeafError, summarize

# The new object for each visit that has one.
Made = dict[Visit, object]


class Slot(NamedTuple):
    """Where a container that is edited in place keeps one child."""

    branch: Branch
    position: int

    def put(self, value: object) -> None:
        kind, obj, parts = self.branch.kind, self.branch.obj, self.branch.parts
        if isinstance(kind, InPlace):
            store, key = kind.slot(obj, parts, self.position)
            store[key] = value
        else:
            cast(Structure, kind).assign(obj, parts, self.position, value)


def rebuild(graph: Graph, made: Made, also: Collection[Visit]) -> list[tuple[Slot, Visit]]:
    """Add to `made` the containers above those in it, and those in `also`. Edit nothing.

    Return each slot that is to get one of them, with the visit to what it has now.
    """
    in_slots = (
        graph.has_models and not (also or graph.attachments) and _is_all_in_slots(graph, made)
    )
    owners: set[Branch] = set()
    if not in_slots:
        owners = _kept_by_models(graph, made)
        dirty = to_copy(graph, made, also, owners)
        dirty |= to_copy(graph, (), _parts_of_copies(graph, dirty), owners)
        dirty |= to_copy(graph, (), _containers_of_copies(graph, dirty), owners)
        _copy(graph, made, dirty - owners)
    return [
        (Slot(branch, position), visit)
        for visit in (made if graph.has_models else ())
        for branch, position in graph.holders(visit)
        if isinstance(branch.kind, InPlace) or branch in owners
    ]


def _is_all_in_slots(graph: Graph, made: Made) -> bool:
    return all(isinstance(b.kind, InPlace) for visit in made for b, _ in graph.holders(visit))


def new_root(graph: Graph, made: Made) -> Any:
    root = graph.top.parts.children[0]
    return next((new for visit, new in made.items() if graph.is_root(visit)), root)


def copy_containers(
    graph: Graph, made: Made, also: Iterable[Visit], keep: Collection[Visit]
) -> Any:
    """Return the new root, editing nothing. `made` has a copy of each container that is edited."""
    _copy(graph, made, to_copy(graph, made, also, keep))
    return new_root(graph, made)


def _copy(graph: Graph, made: Made, dirty: set[Visit]) -> None:
    for branch in graph.branches:
        if branch not in dirty or not isinstance(branch.kind, Rebuilt):
            continue
        _create(graph, branch, dirty, made)
        for _, child in graph.edges[branch]:
            if child in dirty and isinstance(child, Branch):
                _create(graph, child, dirty, made)
        try:
            branch.kind.fill(made[branch], branch.obj, branch.parts, _children(graph, branch, made))
        except Exception as error:
            raise _blame(branch, error)
    for leaf, branch in graph.attachments.items():
        if leaf in made and branch in made and type(made[leaf]) is type(leaf.obj):
            vars(made[leaf]).update(cast("dict[str, object]", made[branch]))


def _kept_by_models(graph: Graph, made: Made) -> set[Branch]:
    """Return the lists, dicts and plain objects that a model holds, which are edited with it.

    A hook or a trainer may hold them too, and would lose touch with a copy.
    """
    pending = [branch for branch in graph.branches if isinstance(branch.kind, InPlace)]
    seen, kept = set(pending), set()
    while pending:
        for _, held in graph.edges[pending.pop()]:
            child = held if held in made else graph.attachments.get(held, held)
            if not isinstance(child, Branch) or child in seen:
                continue
            kind = child.kind
            # Any other container may guard its contents, so it is copied and not edited.
            if isinstance(kind, Structure) and type(kind) in (Structure, PlainObject, Attachments):
                if kind.is_mutable:
                    kept.add(child)
                elif type(child.obj) not in (tuple, partial):
                    continue
            elif not isinstance(kind, Cell | Frozen | Function):
                continue
            seen.add(child)
            pending.append(child)
    return kept


def _parts_of_copies(graph: Graph, dirty: set[Visit]) -> set[Visit]:
    """Return what a copied object must not share with its source, such as a model's dropout."""
    parts: set[Visit] = set()
    # For each container: the nearest object above it that is copied.
    copied: dict[Visit | None, Structure] = {}
    for branch in reversed(graph.branches):
        kind, owner = branch.kind, copied.get(branch.parent)
        if not isinstance(kind, Structure):
            continue
        if owner and owner.owns_all:
            if kind.owns_all or type(branch.obj) in (dict, list) or owner.is_related(kind):
                parts.add(branch)
        elif owner and owner.is_related(kind):
            parts.add(branch)
        if kind.family and (branch in dirty or branch in parts):
            copied[branch] = kind
        elif owner and (not kind.family or kind.family == owner.family):
            copied[branch] = owner
    return parts


def _containers_of_copies(graph: Graph, dirty: set[Visit]) -> set[Visit]:
    """Return the lists, sets and dicts of the copied objects, and those inside them."""
    pending: list[Visit] = []
    for branch in dirty:
        if isinstance(branch, Branch) and isinstance(branch.kind, Structure):
            own = branch.kind.own_attributes(branch.parts)
            pending += [child for position, child in graph.edges[branch] if position in own]
    found: set[Visit] = set()
    for visit in pending:
        if isinstance(visit, Branch) and type(visit.obj) in MUTABLE and visit not in found:
            found.add(visit)
            pending += graph.held(visit)
    return found


def to_copy(
    graph: Graph, changed: Iterable[Visit], also: Iterable[Visit], kept: Collection[Visit] = ()
) -> set[Visit]:
    """Return the containers that need a new identity. One that is edited keeps its own."""
    dirty = {visit for visit in also if visit not in kept}
    return dirty | graph.above(
        [*changed, *dirty], lambda branch: isinstance(branch.kind, Rebuilt) and branch not in kept
    )


def _children(graph: Graph, branch: Branch, made: Made) -> list[object]:
    children = list(branch.parts.children)
    for position, child in graph.edges[branch]:
        if child in made:
            children[position] = made[child]
    return children


def _create(graph: Graph, start: Branch, dirty: set[Visit], made: Made) -> None:
    """Give `start` its new identity, after the children that it can't exist without."""
    stack, waiting = [start], set()
    while stack:
        branch = stack[-1]
        if branch in made:
            stack.pop()
            continue
        fixed = branch.parts.fixed
        needed = [c for i, c in graph.edges[branch] if i < fixed and c in dirty and c not in made]
        if needed and branch in waiting:
            raise branch.blame(
                LeafError(
                    "is in a cycle of registered containers, none of which can be made before "
                    "the others. Break the cycle, or let the walk enter one by its attributes."
                )
            )
        waiting.add(branch)
        stack += cast("list[Branch]", needed)
        if not needed:
            try:
                ready = _children(graph, branch, made)[:fixed] if fixed else ()
                made[branch] = cast(Rebuilt, branch.kind).create(branch.obj, branch.parts, ready)
            except Exception as error:
                raise _blame(branch, error)


def _blame(branch: Branch, error: Exception) -> BaseException:
    if isinstance(branch.kind, Registered) or isinstance(error, DeviceError):
        return branch.blame(error)
    return branch.fault(
        f"({type(branch.obj).__name__}) cannot take its moved contents: {summarize(error)}. "
        "Use another container, or teach the walk this one with register_node.",
        error,
    )
