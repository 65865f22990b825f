"""Step three of a move: rebuild the containers above changed leaves, then edit in place."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from operator import setitem
from typing import Any

from mldevices.adaptors.collect import Graph, Visit
from mldevices.adaptors.containers import Record
from mldevices.adaptors.kinds import Node
from mldevices.adaptors.paths import LeafError
from mldevices.adaptors.plan import Edit
from mldevices.adaptors.registry import Registered
from mldevices.errors import DeviceError, summarize


def rebuild(graph: Graph, made: dict[Visit, Any], edits: list[Edit], also: Iterable[Visit]) -> Any:
    """Return the new root, given the changed leaves in `made`, and add to `edits`.

    The containers in `also` are rebuilt even if nothing in them changed.
    """
    _keep_owners(graph)
    dirty = above(graph, made, also)
    for visit in graph.nodes:
        node: Any = visit.kind
        if node.in_place or visit not in dirty:
            continue
        _create(visit, dirty, made)
        for _, child in visit.edges:
            if child in dirty:
                _create(child, dirty, made)
        try:
            node.fill(made[visit], visit.obj, visit.parts, _children(visit, made))
        except Exception as error:
            raise _blame(visit, error)
    for visit in graph.nodes:
        if visit.kind.in_place:  # type: ignore[attr-defined]
            for position, child in visit.edges:
                if child in made:
                    assign = partial(setitem, *visit.parts.aux[position])
                    edits.append(
                        Edit(partial(assign, made[child]), partial(assign, child.obj), child)
                    )
    return _children(graph.top, made)[0]


class _Edited(Node):
    in_place = True


def _keep_owners(graph: Graph) -> None:
    """Edit in place the objects on a cycle from a model back to itself.

    A model's trainer is one. If it were copied, the model would lose touch with the real one.
    """
    models: dict[Visit | None, Visit | None] = {}
    for visit in reversed(graph.nodes):
        models[visit] = visit if visit.kind.in_place else models.get(visit.parent)  # type: ignore[attr-defined]
    done = set()
    for visit in graph.nodes:
        model = models[visit]
        if model is None or all(child is not model for _, child in visit.edges):
            continue
        while visit is not model and visit not in done and visit.parent:
            done.add(visit)
            if type(visit.kind) is Record:
                state = vars(visit.obj)
                visit.kind = _Edited()
                visit.parts = visit.parts._replace(aux=[(state, name) for name in state])
            visit = visit.parent


def above(graph: Graph, changed: Iterable[Visit], also: Iterable[Visit]) -> set[Visit]:
    """Return the containers that need a new identity. One edited in place keeps its own."""
    parents: dict[Visit, list[Visit]] = {}
    for visit in graph.nodes:
        if not visit.kind.in_place:  # type: ignore[attr-defined]
            for _, child in visit.edges:
                parents.setdefault(child, []).append(visit)
    dirty = set(also)
    pending = [*changed, *dirty]
    while pending:
        for parent in parents.get(pending.pop(), ()):
            if parent not in dirty:
                dirty.add(parent)
                pending.append(parent)
    return dirty


def _children(visit: Visit, made: dict[Visit, Any]) -> list[Any]:
    children = list(visit.parts.children)
    for position, child in visit.edges:
        if child in made:
            children[position] = made[child]
    return children


def _create(start: Visit, dirty: set[Visit], made: dict[Visit, Any]) -> None:
    """Give `start` its new identity, after the children that it can't exist without."""
    stack, waiting = [start], set()
    while stack:
        visit = stack[-1]
        if visit in made:
            stack.pop()
            continue
        fixed = visit.parts.fixed
        needed = [c for i, c in visit.edges if i < fixed and c in dirty and c not in made]
        if needed and visit in waiting:
            raise visit.blame(
                LeafError(
                    "is in a cycle of registered containers, none of which can be made before "
                    "the others. Break the cycle, or let the walk enter one by its attributes."
                )
            )
        waiting.add(visit)
        stack += needed
        if not needed:
            node: Any = visit.kind
            try:
                ready = _children(visit, made)[:fixed] if fixed else ()
                made[visit] = node.create(visit.obj, visit.parts, ready)
            except Exception as error:
                raise _blame(visit, error)


def _blame(visit: Visit, error: Exception) -> BaseException:
    if isinstance(visit.kind, Registered) or isinstance(error, DeviceError):
        return visit.blame(error)
    return visit.fault(
        f"({type(visit.obj).__name__}) cannot take its moved contents: {summarize(error)}. "
        "Use another container, or teach the walk this one with register_node.",
        error,
    )


def commit(graph: Graph, edits: list[Edit]) -> None:
    """Make all the edits, or, if anything at all interrupts them, none."""
    started = 0
    try:
        for edit in edits:
            started += 1
            try:
                edit.do()
            except Exception as error:
                raise edit.visit.fault(f"cannot be changed in place: {summarize(error)}.", error)
        for visit in graph.nodes if edits else ():
            visit.kind.edited(visit.obj)  # type: ignore[attr-defined]
    except BaseException:
        with ExitStack() as undoing:  # It runs them all, last first, even if one fails.
            for edit in edits[:started]:
                undoing.callback(edit.undo)
        raise
