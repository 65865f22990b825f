"""``copy=True`` and ``share=False``: results with containers and memory of their own."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from types import FunctionType
from typing import Any

from mldevices.adaptors.arrays import Array, dense_parts
from mldevices.adaptors.walk.containers import MUTABLE, Function, Structure, Weak
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import GENERATOR, Inert, InPlace, Rebuilt
from mldevices.adaptors.walk.rebuild import copy_containers
from mldevices.errors import LeafError, summarize


def clone(x: object) -> Any:
    """Return `x` with new containers, models and parameters, over the same memory."""
    graph = Graph(x)
    models = [(b, b.kind) for b in graph.branches if isinstance(b.kind, InPlace)]
    made: dict[Visit, Any] = {}
    aliases: dict[int, Any] = {}
    for visit in graph.below(branch for branch, _ in models):
        leaf = visit.kind.refine(visit.obj, True) if isinstance(visit.kind, Array) else None
        if isinstance(leaf, Array):
            alias = leaf.alias(visit.obj, aliases)
            if alias is not visit.obj:
                made[visit] = alias
    whole = graph.below(branch for branch, kind in models if kind.caches_arrays)
    for branch, kind in reversed(models):
        if branch not in whole:
            made[branch] = object.__new__(type(branch.obj))
        elif branch not in made and kind.caches_arrays:
            pairs = zip(Graph(branch.obj).visits, Graph(kind.deepcopy(branch.obj)).visits.values())
            made.update((graph.visits[key], new.obj) for key, new in pairs if key in graph.visits)
    root = copy_containers(graph, made, set(_data(graph)) - whole, keep=whole)
    memo = {id(visit.obj): made.get(visit, visit.obj) for visit in graph.visits.values()}
    for branch, kind in models:
        for child in branch.parts.children:
            inert = graph.kinds[type(child)]
            if isinstance(inert, Inert) and inert is not GENERATOR:
                memo[id(child)] = child
        try:
            if branch not in whole:
                kind.fill_copy(made[branch], branch.obj, memo)
                _renew_functions(vars(made[branch]), memo)
        except Exception as error:
            raise branch.fault(f"cannot be copied: {summarize(error)}.", error)
    return root


def _renew_functions(attributes: dict[str, Any], memo: dict[int, Any]) -> None:
    """From Python 3.14, `deepcopy` doesn't look for a function or a weak reference in `memo`."""
    hooks = [value for value in attributes.values() if type(value) is OrderedDict]
    for table in (attributes, *hooks):
        for key, value in table.items():
            if type(value) in (FunctionType, weakref.ref):
                table[key] = memo.get(id(value), value)


def _data(graph: Graph) -> Iterator[Visit]:
    """Yield the containers that are not just a function's."""
    reached: set[Visit | None] = {graph.top}
    pending = [graph.top]
    while pending:
        for child in graph.held(pending.pop()):
            if isinstance(child, Branch) and child not in reached:
                if not isinstance(child.kind, Function | Weak):
                    reached.add(child)
                    pending.append(child)
                    if isinstance(child.kind, Rebuilt) and child.kind.can_change(child.obj):
                        yield child


def unshare(x: object, copy_of: Callable[[Any], Any]) -> Any:
    """Return `x` with memory of its own at each path. Models keep their ties."""
    graph = Graph(x)
    overlapping = _overlapping(graph)
    # The arrays outside models, and the containers that lead to them.
    holders = {v for v in graph.leaves if isinstance(v.kind, Array) and not v.owned}
    holders |= graph.above(holders, lambda b: b.holds_strongly() and not b.owned)
    used: set[Visit] = set()
    # For each container on the present path: its children so far, and those still to come.
    stack = [(graph.top, list(graph.top.parts.children), iter(graph.edges[graph.top]), 0)]
    on_path: set[Visit] = set()
    while True:
        branch, children, edges, slot = stack[-1]
        for position, child in edges:
            if child not in holders or isinstance(branch.kind, Weak):
                continue
            if child in on_path:
                raise child.blame(
                    LeafError("holds itself, so share=False has no end. Break the cycle.")
                )
            if isinstance(child, Branch):
                on_path.add(child)
                stack.append(
                    (child, list(child.parts.children), iter(graph.edges[child]), position)
                )
                break
            if child in used or child in overlapping:
                children[position] = copy_of(child.obj)
            used.add(child)
        else:
            stack.pop()
            if not stack:
                return children[0]
            on_path.remove(branch)
            if any(new is not old for new, old in zip(children, branch.parts.children)):
                assert isinstance(branch.kind, Rebuilt)
                if isinstance(branch.kind, Structure):
                    for i in branch.kind.own_attributes(branch.parts):
                        if type(children[i]) in MUTABLE:
                            children[i] = copy(children[i])
                new = branch.kind.create(branch.obj, branch.parts, children[: branch.parts.fixed])
                branch.kind.fill(new, branch.obj, branch.parts, children)
                stack[-1][1][slot] = new


def _overlapping(graph: Graph) -> set[Visit]:
    """Return arrays that share memory with a model's, or with one that is not returned."""
    spans: dict[Any, list[tuple[int, int, int, Visit]]] = {}
    for order, visit in enumerate(graph.leaves):
        for mover, array in dense_parts(visit.kind, visit.obj):
            for memory, low, high in mover.addresses(array):
                spans.setdefault(memory, []).append((low, -high, order, visit))
    found = set()
    for members in spans.values():
        end, keeper = -1, members[0][3]
        for low, minus_high, _, visit in sorted(members, key=lambda span: span[:3]):
            if low < end and not visit.owned:
                found.add(visit)
                continue
            if low < end:
                found.add(keeper)
            end, keeper = max(end, -minus_high), visit
    return found
