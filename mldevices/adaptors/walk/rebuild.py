"""Step three of a move: copy the containers above changed leaves, and list the edits to others."""

from collections.abc import Collection, Iterable
from functools import partial
from operator import setitem
from typing import Any, cast

from mldevices.adaptors.walk.collect import Branch, Graph, Visit
from mldevices.adaptors.walk.commit import Edit
from mldevices.adaptors.walk.containers import Record
from mldevices.adaptors.walk.kinds import Edited, Rebuilt, Slot
from mldevices.adaptors.walk.registry import Registered
from mldevices.errors import DeviceError, LeafError, summarize


def rebuild(graph: Graph, made: dict[Visit, Any], edits: list[Edit], also: Iterable[Visit]) -> Any:
    """Return the new root, given the changed leaves in `made`, and add to `edits`.

    The containers in `also` are rebuilt even if nothing in them changed.
    """
    owners = _owners(graph)
    dirty = above(graph, made, also, owners)
    for branch in graph.branches:
        if branch not in dirty or branch in owners or not isinstance(branch.kind, Rebuilt):
            continue
        _create(branch, dirty, made)
        for _, child in branch.edges:
            if child in dirty and isinstance(child, Branch):
                _create(child, dirty, made)
        try:
            branch.kind.fill(made[branch], branch.obj, branch.parts, _children(branch, made))
        except Exception as error:
            raise _blame(branch, error)
    for branch in graph.branches:
        if isinstance(branch.kind, Edited) or branch in owners:
            changed = [(position, child) for position, child in branch.edges if child in made]
            slots = _slots(branch) if changed else []
            for position, child in changed:
                assign = partial(setitem, *slots[position][1:])
                edits.append(Edit(partial(assign, made[child]), partial(assign, child.obj), child))
    return _children(graph.top, made)[0]


def _slots(branch: Branch) -> list[Slot]:
    if isinstance(branch.kind, Edited):
        return list(branch.kind.slots(branch.obj))
    return [(name, vars(branch.obj), name) for name in vars(branch.obj)]


def _owners(graph: Graph) -> set[Branch]:
    """Return the plain objects on a cycle from a model back to itself, which are edited too.

    A model's trainer is one. If it were copied, the model would lose touch with the real one.
    """
    models: dict[Branch | None, Branch | None] = {}
    for branch in reversed(graph.branches):
        models[branch] = branch if isinstance(branch.kind, Edited) else models.get(branch.parent)
    on_cycle = set()
    for branch in graph.branches:
        model = models[branch]
        if model is not None and any(child is model for _, child in branch.edges):
            while branch is not model and branch not in on_cycle and branch.parent:
                on_cycle.add(branch)
                branch = branch.parent
    return {branch for branch in on_cycle if type(branch.kind) is Record}


def above(
    graph: Graph, changed: Iterable[Visit], also: Iterable[Visit], kept: Collection[Visit] = ()
) -> set[Visit]:
    """Return the containers that need a new identity. One that is edited keeps its own."""
    parents: dict[Visit, list[Visit]] = {}
    for branch in graph.branches:
        if isinstance(branch.kind, Rebuilt) and branch not in kept:
            for _, child in branch.edges:
                parents.setdefault(child, []).append(branch)
    dirty = {visit for visit in also if visit not in kept}
    pending = [*changed, *dirty]
    while pending:
        for parent in parents.get(pending.pop(), ()):
            if parent not in dirty:
                dirty.add(parent)
                pending.append(parent)
    return dirty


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
