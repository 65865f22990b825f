"""``copy=True``: a structure of its own, whose arrays a move then copies."""

import copy
from collections.abc import Iterator
from typing import Any

from mldevices.adaptors.arrays.plan import Array
from mldevices.adaptors.walk.builtin_nodes import Function
from mldevices.adaptors.walk.collect import Branch, Graph, Visit, below
from mldevices.adaptors.walk.kinds import GENERATOR, Edited, Inert, Rebuilt
from mldevices.adaptors.walk.rebuild import copy_containers
from mldevices.adaptors.walk.weak import Weak
from mldevices.errors import summarize


def clone(x: Any) -> Any:
    """Return `x` with new containers, models and parameters, over the same memory."""
    graph = Graph(x)
    models = [(b, b.kind) for b in graph.branches if isinstance(b.kind, Edited)]
    made: dict[Visit, Any] = {}
    aliases: dict[int, Any] = {}
    for visit in below(branch for branch, _ in models):
        if isinstance(visit.kind, Array) and isinstance(
            kind := visit.kind.refine(visit.obj, True), Array
        ):
            if (alias := kind.alias(visit.obj, aliases)) is not visit.obj:
                made[visit] = alias
    whole = below(branch for branch, kind in models if kind.holds_contents)
    for branch, kind in reversed(models):
        if branch not in whole:
            made[branch] = object.__new__(type(branch.obj))
        elif branch not in made and kind.holds_contents:
            pairs = zip(Graph(branch.obj).visits, Graph(copy.deepcopy(branch.obj)).visits.values())
            made.update((graph.visits[key], new.obj) for key, new in pairs if key in graph.visits)
    root = copy_containers(graph, made, set(_data(graph)) - whole, keep=whole)
    memo = {id(visit.obj): made.get(visit, visit.obj) for visit in graph.visits.values()}
    for branch, kind in models:
        for child in branch.parts.children:
            if isinstance(inert := graph.kinds[type(child)], Inert) and inert is not GENERATOR:
                memo[id(child)] = child
        try:
            if branch not in whole:
                vars(made[branch]).update(copy.deepcopy(kind.state(branch.obj), memo))
        except Exception as error:
            raise branch.fault(f"cannot be copied: {summarize(error)}.", error)
    return root


def _data(graph: Graph) -> Iterator[Visit]:
    """Yield the containers that are not just a function's."""
    reached: set[Visit | None] = {graph.top}
    pending = [graph.top]
    while pending:
        for child in pending.pop().held():
            if isinstance(child, Branch) and child not in reached:
                if not isinstance(child.kind, Function | Weak):
                    reached.add(child)
                    pending.append(child)
                    if isinstance(child.kind, Rebuilt) and child.kind.can_change(child.obj):
                        yield child
