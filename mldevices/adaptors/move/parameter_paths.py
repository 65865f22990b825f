"""An optimizer that moves on its own treats each parameter as its model's move did.

It has no names for them, so a model's move is remembered. The model is what is held, weakly: a
weak reference to a tensor would make torch's `swap_tensors` fail.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.kinds import UNCONSTRAINED, Constraint, InPlace, OptimizerKind
from mldevices.adaptors.walk.paths import Path

# The user's `skip=`, `dtype=` or sharding functions.
Functions = Sequence[Callable[..., Any]]


class _Moved(NamedTuple):
    model: Callable[[], Any]
    # A reference to each function that was asked about the model, with the model's path then.
    asked: list[tuple[Callable[[], Any], Path]]
    # The parameters that its last move could not cast or place, by their paths in it.
    constraints: dict[Path, Constraint]


# By the id of each live model.
_moved: dict[int, _Moved] = {}


def remember(graph: Graph, functions: Functions) -> None:
    """Note the move of each outermost model in `graph`."""
    constraints: dict[Visit, dict[Path, Constraint]] = {}
    outermost: dict[Visit | None, Visit] = {}
    for branch in reversed(graph.branches):
        if isinstance(branch.kind, InPlace) or branch.parent in outermost:
            outermost[branch] = outermost.get(branch.parent, branch)
            constraints.setdefault(outermost[branch], {})
    for leaf in graph.leaves:
        why_on_host, keep_dtype = leaf.constraint[:2]
        if (why_on_host or keep_dtype) and leaf.parent in outermost:
            model = outermost[leaf.parent]
            path = leaf.path()[len(model.path()) :]
            constraints[model][path] = Constraint(why_on_host, keep_dtype)
    for model, kept in constraints.items():
        if isinstance(model.kind, InPlace) and model.kind.is_model:
            _remember(model, functions, kept)


def _remember(model: Visit, functions: Functions, constraints: dict[Path, Constraint]) -> None:
    key = id(model.obj)
    earlier = _moved.pop(key, None)
    asked = earlier.asked if earlier else []
    asked = [pair for pair in asked if pair[0]() is not None and not _is_among(pair[0], functions)]
    asked += [(_reference(function), model.path()) for function in functions]
    if asked or constraints:
        _moved[key] = _Moved(weakref.ref(model.obj, partial(_moved.pop, key)), asked, constraints)


def recall(graph: Graph, functions: Functions) -> Iterator[tuple[Visit, Path]]:
    """Constrain the parameters that only an optimizer holds, and yield their known paths."""
    orphans = {
        id(child.obj): child
        for branch in graph.branches
        if isinstance(branch.kind, OptimizerKind)
        for child in branch.held()
        if child.parent is branch
    }
    if not orphans:
        return
    found: dict[Visit, Path] = {}
    for reference, asked, constraints in _moved.copy().values():
        starts = [path for function, path in asked if _is_among(function, functions)]
        if not (starts or constraints):
            continue
        for visit in Graph(reference()).leaves:
            if id(visit.obj) in orphans:
                orphan, path = orphans[id(visit.obj)], visit.path()
                orphan.constraint = constraints.get(path, UNCONSTRAINED)
                if starts:
                    found[orphan] = (*starts[-1], *path)
    yield from found.items()


def _reference(function: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _is_among(reference: Callable[[], Any], functions: Functions) -> bool:
    return any(reference() is function for function in functions)
