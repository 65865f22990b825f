"""Step three of a move: copy the containers above changed leaves, and list the edits to others."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from operator import setitem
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


class Edit(NamedTuple):
    """One change. `undo` is safe whether `do` ran wholly, partly or not at all."""

    do: Callable[[], Any]
    undo: Callable[[], Any]
    visit: Visit


def commit(edits: list[Edit], changed: Iterable[Visit]) -> None:
    """Make all the edits, or, if anything at all interrupts them, none."""
    started = 0
    try:
        for edit in edits:
            started += 1
            try:
                edit.do()
            except DeviceError:
                raise
            except Exception as error:
                raise edit.visit.fault(f"cannot be changed in place: {summarize(error)}.", error)
        for branch in changed:
            if isinstance(branch.kind, InPlace):
                branch.kind.after_move(branch.obj)
    except BaseException:
        with ExitStack() as undoing:  # It runs them all, last first, even if one fails.
            for edit in edits[:started]:
                undoing.callback(edit.undo)
        raise


def rebuild(graph: Graph, made: dict[Visit, Any], edits: list[Edit], also: Iterable[Visit]) -> Any:
    """Return the new root, given the changed leaves in `made`, and add to `edits`.

    The containers in `also` are rebuilt even if nothing in them changed.
    """
    owners = _kept_by_models(graph, made)
    dirty = to_copy(graph, made, also, owners)
    dirty |= to_copy(graph, (), _parts_of_copies(graph, dirty), owners)
    dirty |= to_copy(graph, (), _containers_of_copies(dirty), owners)
    _copy(graph, made, dirty - owners)
    for branch in graph.branches:
        if isinstance(branch.kind, InPlace) or branch in owners:
            edits += _edits(branch, made)
        if isinstance(branch.kind, InPlace) and branch.kind.caches_arrays:
            _set_again(branch, made, edits)
    return _children(graph.top, made)[0]


def copy_containers(
    graph: Graph, made: dict[Visit, Any], also: Iterable[Visit], keep: Collection[Visit]
) -> Any:
    """Return the new root, editing nothing. `made` has a copy of each container that is edited."""
    _copy(graph, made, to_copy(graph, made, also, keep))
    return _children(graph.top, made)[0]


def _copy(graph: Graph, made: dict[Visit, Any], dirty: set[Visit]) -> None:
    for branch in graph.branches:
        if branch not in dirty or not isinstance(branch.kind, Rebuilt):
            continue
        _create(branch, dirty, made)
        for _, child in branch.edges:
            if child in dirty and isinstance(child, Branch):
                _create(child, dirty, made)
        try:
            branch.kind.fill(made[branch], branch.obj, branch.parts, _children(branch, made))
        except Exception as error:
            raise _blame(branch, error)
    for leaf, branch in graph.attachments.items():
        if leaf in made and branch in made and type(made[leaf]) is type(leaf.obj):
            vars(made[leaf]).update(made[branch])


def _set_again(branch: Branch, made: dict[Visit, Any], edits: list[Edit]) -> None:
    """Put the branch's arrays back in their slots, after the edits to them or their undoing."""
    kept = [
        (branch.parts.slots[i][1:], child.obj)
        for i, child in branch.edges
        if not (child in made or isinstance(child, Branch))
    ]

    def again() -> None:
        for (store, key), array in kept:
            store[key] = array

    edits.insert(0, Edit(lambda: None, again, branch))
    edits.append(Edit(again, lambda: None, branch))


def _edits(branch: Branch, made: dict[Visit, Any]) -> Iterator[Edit]:
    kind = branch.kind
    for position, child in branch.edges:
        if child not in made:
            continue
        assign: Callable[[Any], Any]
        if isinstance(kind, Structure):
            assign = partial(kind.assign, branch.obj, branch.parts, position)
        else:
            assign = partial(setitem, *branch.parts.slots[position][1:])
        yield Edit(partial(assign, made[child]), partial(assign, child.obj), child)


def _kept_by_models(graph: Graph, made: dict[Visit, Any]) -> set[Branch]:
    """Return the lists, dicts and plain objects that a model holds, which are edited with it.

    A hook or a trainer may hold them too, and would lose touch with a copy.
    """
    pending = [branch for branch in graph.branches if isinstance(branch.kind, InPlace)]
    seen, kept = set(pending), set()
    while pending:
        for held in pending.pop().held():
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


def _containers_of_copies(dirty: set[Visit]) -> set[Visit]:
    """Return the lists, sets and dicts of the copied objects, and those inside them."""
    pending: list[Visit] = []
    for branch in dirty:
        if isinstance(branch, Branch) and isinstance(branch.kind, Structure):
            own = branch.kind.own_attributes(branch.parts)
            pending += [child for position, child in branch.edges if position in own]
    found: set[Visit] = set()
    for visit in pending:
        if isinstance(visit, Branch) and type(visit.obj) in MUTABLE and visit not in found:
            found.add(visit)
            pending += visit.held()
    return found


def to_copy(
    graph: Graph, changed: Iterable[Visit], also: Iterable[Visit], kept: Collection[Visit] = ()
) -> set[Visit]:
    """Return the containers that need a new identity. One that is edited keeps its own."""
    dirty = {visit for visit in also if visit not in kept}
    return dirty | graph.above(
        [*changed, *dirty], lambda branch: isinstance(branch.kind, Rebuilt) and branch not in kept
    )


def _children(branch: Branch, made: dict[Visit, Any]) -> list[Any]:
    children = list(branch.parts.children)
    for position, child in branch.edges:
        if child in made:
            children[position] = made[child]
    return children


def _create(start: Branch, dirty: set[Visit], made: dict[Visit, Any]) -> None:
    """Give `start` its new identity, after the children that it can't exist without."""
    stack, waiting = [start], set()
    while stack:
        branch = stack[-1]
        if branch in made:
            stack.pop()
            continue
        fixed = branch.parts.fixed
        needed = [c for i, c in branch.edges if i < fixed and c in dirty and c not in made]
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
                ready = _children(branch, made)[:fixed] if fixed else ()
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
