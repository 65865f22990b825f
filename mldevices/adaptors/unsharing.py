"""``share=False``: memory of its own at each path."""

from collections.abc import Callable
from typing import Any

from mldevices.adaptors.arrays.plan import Array, dense_parts
from mldevices.adaptors.walk.collect import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import Rebuilt
from mldevices.adaptors.walk.weak import Weak
from mldevices.errors import LeafError


def unshare(x: Any, copy_of: Callable[[Any], Any]) -> Any:
    """Return `x` with memory of its own at each path. Models keep their ties."""
    graph = Graph(x)
    owned, overlapping = graph.owned(), _overlapping(graph)
    holders = _holders(graph, owned)
    used: set[Visit] = set()
    # For each container on the present path: its children so far, and those still to come.
    stack = [(graph.top, list(graph.top.parts.children), iter(graph.top.edges), 0)]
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
                stack.append((child, list(child.parts.children), iter(child.edges), position))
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
                new = branch.kind.create(branch.obj, branch.parts, children[: branch.parts.fixed])
                branch.kind.fill(new, branch.obj, branch.parts, children)
                stack[-1][1][slot] = new


def _holders(graph: Graph, owned: set[Visit]) -> set[Visit]:
    """Return the arrays outside models, and the containers that lead to them."""
    parents: dict[Visit, list[Branch]] = {}
    for branch in graph.branches:
        for child in branch.held() if branch not in owned else ():
            parents.setdefault(child, []).append(branch)
    pending = [v for v in graph.leaves if isinstance(v.kind, Array) and v not in owned]
    found = set(pending)
    while pending:
        fresh = set(parents.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def _overlapping(graph: Graph) -> set[Visit]:
    """Return arrays that share memory with one that is not returned."""
    spans: dict[Any, list[tuple[int, int, int, Visit]]] = {}
    for order, visit in enumerate(graph.leaves):
        for mover, array in dense_parts(visit.kind, visit.obj):
            for memory, low, high in mover.spans(array):
                spans.setdefault(memory, []).append((low, -high, order, visit))
    found = set()
    for members in spans.values():
        end = -1
        for low, minus_high, _, visit in sorted(members, key=lambda span: span[:3]):
            if low < end:
                found.add(visit)
            else:
                end = -minus_high
    return found
