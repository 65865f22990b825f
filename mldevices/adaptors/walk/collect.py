"""Step one of a move: find every leaf and container, each once, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from mldevices.adaptors.walk.kinds import NO_RULE, Edited, Follower, Inert, Kind, Node, Parts, Rule
from mldevices.adaptors.walk.paths import NO_STEP, Path, format_path, steps
from mldevices.adaptors.walk.registry import Kinds
from mldevices.errors import DeviceError, at, caused, raise_if_interrupt

MAX_DEPTH = 10_000
# Types that can't be registered, so that a list of them can be passed over in bulk.
TEXT: frozenset[type] = frozenset((str, bytes, type(None)))
ATOMS: frozenset[type] = TEXT | {int, float, bool}


class Visit:
    """One object of the structure. `parent` and `key` are those of its first path."""

    __slots__ = ("choice", "key", "kind", "library", "obj", "parent")

    def __init__(self, obj: Any, kind: Kind, parent: Branch | None, key: Any) -> None:
        # Holding `obj` also keeps its id from being reused.
        self.obj, self.kind, self.parent, self.key = obj, kind, parent, key
        # The library that a container above it is tied to.
        self.library: str | None = parent.library if parent else None
        self.choice: Any = None

    def path(self) -> Path:
        keys: list[Any] = []
        visit: Visit | None = self
        while visit:
            keys += reversed(steps(visit.key))
            visit = visit.parent
        return tuple(reversed(keys))

    def name(self) -> str:
        return format_path(self.path())

    def blame(self, error: BaseException) -> BaseException:
        """Return `error` with this path in it. The user's own errors keep their type."""
        if isinstance(error, DeviceError):
            return at(self.name(), error)
        error.add_note(f"while mldevices was at {self.name()}")
        return error

    def fault(self, problem: str, cause: BaseException) -> BaseException:
        """Return a `DeviceError` for a library's error. `problem` is worded to follow the path."""
        raise_if_interrupt(cause)
        return caused(f"{self.name()} {problem}", cause)


class Branch(Visit):
    """The visit to a container."""

    __slots__ = ("edges", "parts")
    kind: Node
    parts: Parts
    # The children that were visited, each with its position in `parts`.
    edges: list[tuple[int, Visit]]


class Graph:
    """The leaves and containers of one structure.

    `keep` picks the inert objects that count as leaves. `choose` is called with each
    leaf's path, and its answer is stored on the visit.
    """

    def __init__(
        self,
        root: Any,
        *,
        keep: Callable[[Any, Inert, Branch], bool] | None = None,
        choose: Callable[[Path, Any], Any] | None = None,
        locating: bool = False,
        bulk: frozenset[type] = ATOMS,
    ) -> None:
        self.leaves: list[Visit] = []
        # Children come before their parents, except around a cycle.
        self.branches: list[Branch] = []
        self.rules: dict[int, Rule] = {}
        self.visits: dict[int, Visit] = {}
        self._keep, self._choose, self._locating, self._bulk = keep, choose, locating, bulk
        self._kinds = Kinds()
        self._followers: list[Branch] = []
        self._path: list[Any] = []

        self.top = Branch(None, Node(), None, NO_STEP)
        self.top.parts, self.top.edges = Parts([NO_STEP], [root]), []
        self._walk(self.top)
        self.branches.pop()
        for branch in self._followers:
            self._path = list(branch.path())
            self._enter(branch)
            self._walk(branch)

    def __del__(self) -> None:
        # Parents and children refer to each other, which would keep every array of the
        # structure, on its device, until the garbage collector next ran.
        for visit in (self.top, *self.visits.values()):
            if type(visit) is Branch:
                visit.edges = []

    def _walk(self, start: Branch) -> None:
        stack = [(start, self._scan(start))]
        while stack:
            branch, children = stack[-1]
            child = next(children, None)
            if child is None:
                self.branches.append(stack.pop()[0])
                del self._path[len(self._path) - len(steps(branch.key)) :]
            elif len(stack) > MAX_DEPTH:
                raise DeviceError(
                    f"{child.name()} is nested more than {MAX_DEPTH:,} levels deep, which is the "
                    "limit. Keep a long chain in a list, or stop the walk at its class with "
                    "register_leaf."
                )
            else:
                self._path += steps(child.key)
                self._enter(child)
                stack.append((child, self._scan(child)))

    def _enter(self, branch: Branch) -> None:
        node = branch.kind
        branch.library = node.library or branch.library
        try:
            branch.parts = (node.split_to_locate if self._locating else node.split)(branch.obj)
            self.rules.update((id(array), rule) for array, rule in node.rules(branch.obj))
        except Exception as error:
            raise branch.blame(error)

    def _scan(self, parent: Branch) -> Iterator[Branch]:
        """Record the children of `parent`, and yield the containers that are new."""
        keys, children = parent.parts.keys, parent.parts.children
        if len(children) > 8 and self._bulk.issuperset(map(type, children)):
            return
        visits, edges, keep, kinds = self.visits, parent.edges, self._keep, self._kinds
        for position, obj in enumerate(children):
            kind = kinds[type(obj)]
            if isinstance(kind, Inert):
                # Equal numbers may be one object by chance, so they are never shared.
                if keep and keep(obj, kind, parent):
                    edges.append((position, self._leaf(obj, kind, parent, keys[position])))
                continue
            visit = visits.get(id(obj))
            if visit is None and not isinstance(kind, Node):
                visit = visits[id(obj)] = self._leaf(obj, kind, parent, keys[position])
            elif visit is None:
                visit = visits[id(obj)] = branch = Branch(obj, kind, parent, keys[position])
                branch.edges = []
                if isinstance(kind, Follower):
                    self._followers.append(branch)
                else:
                    yield branch
            edges.append((position, visit))

    def _leaf(self, obj: Any, kind: Kind, parent: Branch, key: Any) -> Visit:
        visit = Visit(obj, kind, parent, key)
        self.leaves.append(visit)
        if self._choose:
            rule = self.rules.get(id(obj), NO_RULE)
            if rule.leader is None and not rule.stay:
                self.ask(visit, (*self._path, *steps(key)))
        return visit

    def ask(self, visit: Visit, path: Path) -> None:
        try:
            visit.choice = self._choose and self._choose(path, visit.obj)
        except Exception as error:
            raise visit.blame(error)

    def owned(self) -> set[Visit]:
        """Return all that can be reached from a container which is edited."""
        pending = [branch for branch in self.branches if isinstance(branch.kind, Edited)]
        found: set[Visit] = set(pending)
        while pending:
            for _, child in pending.pop().edges:
                if child not in found:
                    found.add(child)
                    if isinstance(child, Branch):
                        pending.append(child)
        return found
