"""Step one of a move: find every leaf and container, each once, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from mldevices.adaptors.kinds import NO_RULE, Inert, Kind, Node, Parts, Rule
from mldevices.adaptors.paths import NO_STEP, LeafError, Path, at, format_path, steps
from mldevices.adaptors.registry import KNOWN, kind_of
from mldevices.errors import DeviceError

MAX_DEPTH = 10_000
# Types that can't be registered, so that a list of them can be passed over in bulk.
TEXT: frozenset[type] = frozenset((str, bytes, type(None)))
ATOMS: frozenset[type] = TEXT | {int, float, bool}
_NO_EDGES: list[tuple[int, Visit]] = []


class Visit:
    """One object of the structure. `parent` and `key` are those of its first path."""

    __slots__ = ("choice", "edges", "home", "key", "kind", "obj", "parent", "parts")

    def __init__(self, obj: Any, kind: Kind, parent: Visit | None, key: Any) -> None:
        # Holding `obj` also keeps its id from being reused.
        self.obj, self.kind, self.parent, self.key = obj, kind, parent, key
        # The library that a container above it is tied to.
        self.home: str | None = parent.home if parent else None
        self.choice: Any = None
        self.parts: Parts
        self.edges: list[tuple[int, Visit]]

    def path(self) -> Path:
        keys: list[Any] = []
        visit: Visit | None = self
        while visit:
            keys += reversed(steps(visit.key))
            visit = visit.parent
        return tuple(reversed(keys))

    def blame(self, error: BaseException) -> BaseException:
        """Return `error` with this path in it. The user's own errors keep their type."""
        if isinstance(error, DeviceError):
            return at(self.path(), error)
        error.add_note(f"while mldevices was at {format_path(self.path())}")
        return error

    def fault(self, problem: str, cause: BaseException) -> BaseException:
        """Return a `DeviceError` for a library's error. `problem` is worded to follow the path."""
        error = LeafError(problem)
        error.__cause__ = cause
        return self.blame(error)


class Graph:
    """The leaves and containers of one structure.

    `keep` picks the inert objects that count as leaves. `choose` is called with each
    leaf's path, and its answer is stored on the visit.
    """

    def __init__(
        self,
        root: Any,
        *,
        keep: Callable[[Any, Inert, Visit | None], bool] | None = None,
        choose: Callable[[Path, Any], Any] | None = None,
        locating: bool = False,
        bulk: frozenset[type] = ATOMS,
    ) -> None:
        self.leaves: list[Visit] = []
        # Children come before their parents, except around a cycle.
        self.nodes: list[Visit] = []
        self.rules: dict[int, Rule] = {}
        self.visits: dict[int, Visit] = {}
        self._keep, self._choose, self._locating, self._bulk = keep, choose, locating, bulk
        self._late: list[Visit] = []
        self._path: list[Any] = []

        self.top = Visit(None, Node(), None, NO_STEP)
        self.top.parts, self.top.edges = Parts([NO_STEP], [root]), []
        self._walk(self.top)
        self.nodes.pop()
        for visit in self._late:
            self._path = list(visit.path())
            self._enter(visit)
            self._walk(visit)

    def __del__(self) -> None:
        # Parents and children refer to each other, which would keep every array of the
        # structure, on its device, until the garbage collector next ran.
        for visit in (self.top, *self.visits.values()):
            visit.edges = _NO_EDGES

    def _walk(self, start: Visit) -> None:
        stack = [(start, self._scan(start))]
        while stack:
            visit, children = stack[-1]
            child = next(children, None)
            if child is None:
                self.nodes.append(stack.pop()[0])
                del self._path[len(self._path) - len(steps(visit.key)) :]
            elif len(stack) > MAX_DEPTH:
                raise DeviceError(
                    f"{format_path(child.path())} is nested more than {MAX_DEPTH:,} levels deep, "
                    "which is the limit. Keep a long chain in a list, or stop the walk at its "
                    "class with register_leaf."
                )
            else:
                self._path += steps(child.key)
                self._enter(child)
                stack.append((child, self._scan(child)))

    def _enter(self, visit: Visit) -> None:
        node: Any = visit.kind
        visit.home = node.library or visit.home
        try:
            visit.parts = (node.split_to_locate if self._locating else node.split)(visit.obj)
            self.rules.update((id(array), rule) for array, rule in node.rules(visit.obj))
        except Exception as error:
            raise visit.blame(error)

    def _scan(self, parent: Visit) -> Iterator[Visit]:
        """Record the children of `parent`, and yield the containers that are new."""
        keys, children = parent.parts[:2]
        if len(children) > 8 and self._bulk.issuperset(map(type, children)):
            return
        visits, edges, keep = self.visits, parent.edges, self._keep
        for position, obj in enumerate(children):
            kind = KNOWN.get(type(obj)) or kind_of(type(obj))
            if isinstance(kind, Inert):
                # Equal numbers may be one object by chance, so they are never shared.
                if keep and keep(obj, kind, parent):
                    edges.append((position, self._leaf(obj, kind, parent, keys[position])))
                continue
            visit = visits.get(id(obj))
            if visit is None and not isinstance(kind, Node):
                visit = visits[id(obj)] = self._leaf(obj, kind, parent, keys[position])
            elif visit is None:
                visit = visits[id(obj)] = Visit(obj, kind, parent, keys[position])
                visit.edges = []
                if kind.late:  # type: ignore[attr-defined]
                    self._late.append(visit)
                else:
                    yield visit
            edges.append((position, visit))

    def _leaf(self, obj: Any, kind: Kind, parent: Visit, key: Any) -> Visit:
        visit = Visit(obj, kind, parent, key)
        self.leaves.append(visit)
        rule = self.rules.get(id(obj), NO_RULE)
        if self._choose and rule.leader is None and not rule.stay:
            try:
                visit.choice = self._choose((*self._path, *steps(key)), obj)
            except Exception as error:
                raise visit.blame(error)
        return visit

    def owned(self) -> set[Visit]:
        """Return all that can be reached from a container which is edited in place."""
        found = {visit for visit in self.nodes if visit.kind.in_place}  # type: ignore[attr-defined]
        pending = list(found)
        while pending:
            for _, child in getattr(pending.pop(), "edges", ()):
                if child not in found:
                    found.add(child)
                    pending.append(child)
        return found
