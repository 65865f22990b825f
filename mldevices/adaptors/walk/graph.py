"""Step one of a move: find every leaf and container, each once, without recursion."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from mldevices.adaptors.walk.containers import Attachments, Structure, Weak
from mldevices.adaptors.walk.kinds import (
    ATOMS,
    LOADER,
    NO_FIELDS,
    NO_STEP,
    NUMBER,
    RUNTIME,
    UNCONSTRAINED,
    Constraint,
    Inert,
    InPlace,
    Kind,
    Leaf,
    Node,
    OptimizerKind,
    Parts,
    Path,
    format_path,
    steps,
)
from mldevices.adaptors.walk.registry import Kinds
from mldevices.errors import DeviceError, at, caused
from mldevices.interrupts import raise_if_interrupt

MAX_DEPTH = 10_000
_BUILT_IN = (dict, list, tuple)
_IN_HELPER = Constraint(why_on_host="an object in a model uses it, and not the model's library")
_BESIDE_TENSORS = Constraint("it is NumPy data beside its object's tensors", may_convert=True)
_ATTACHMENTS = Attachments(dict, dict)


class Visit:
    """One object of the structure. `parent` and `key` are those of its first path."""

    __slots__ = ("constraint", "key", "kind", "library", "obj", "parent")

    def __init__(self, obj: Any, kind: Kind, parent: Branch | None, key: Any) -> None:
        # Holding `obj` also keeps its id from being reused.
        self.obj, self.kind, self.parent, self.key = obj, kind, parent, key
        # The library that a container above it is tied to.
        self.library: str | None = parent.library if parent else None
        self.constraint = UNCONSTRAINED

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

    __slots__ = ("attached", "edges", "in_helper", "in_object", "parts")
    kind: Node
    parts: Parts

    def __init__(self, obj: Any, kind: Node, parent: Branch | None, key: Any) -> None:
        super().__init__(obj, kind, parent, key)
        # The children that were visited, each with its position in `parts`.
        self.edges: list[tuple[int, Visit]] = []
        # Whether its path goes through anything but dicts, lists and tuples.
        self.in_object: bool = parent is not None and (
            parent.in_object or type(obj) not in _BUILT_IN
        )
        # Whether its path goes through a model's helper, such as a tokenizer, that is no module.
        self.in_helper: bool = (
            parent is not None
            and not isinstance(kind, InPlace)
            and (
                parent.in_helper
                or bool(parent.library and isinstance(kind, Structure) and kind.family)
            )
        )
        # Whether its path goes through an attribute of an array.
        self.attached: bool = kind is _ATTACHMENTS or (
            parent is not None and parent.attached and not isinstance(kind, InPlace)
        )

    def holds_strongly(self) -> bool:
        return not isinstance(self.kind, Weak)

    def held(self) -> list[Visit]:
        """Return the children, except one that it refers to weakly."""
        return [child for _, child in self.edges] if self.holds_strongly() else []


def below(start: Iterable[Visit], into_models: bool = True) -> set[Visit]:
    """Return `start` and all that it holds."""
    found: set[Visit] = set()
    pending = list(start)
    while pending:
        visit = pending.pop()
        if visit not in found and (into_models or not isinstance(visit.kind, InPlace)):
            found.add(visit)
            if isinstance(visit, Branch):
                pending += visit.held()
    return found


def is_numpy(visit: Visit) -> bool:
    return isinstance(visit.kind, Leaf) and visit.kind.library_of(visit.obj) == "numpy"


class Graph:
    """The leaves and containers of one structure.

    `keep` picks the inert objects that count as leaves. `on_leaf` is called with each leaf that
    the user's functions are to be asked about, and its path. With `piping`, `loaders` is filled.
    """

    # Parents and children refer to each other, which would keep every array alive until the
    # garbage collector ran. So the edges are cleared when the graph dies, and by C code alone,
    # because Python ignores a Ctrl-C that lands in a `__del__`.
    __del__ = property(attrgetter("_unlink"))
    _unlink: Callable[[], Any] = tuple

    def __init__(
        self,
        root: Any,
        *,
        keep: Callable[[Any, Inert, Branch], bool] | None = None,
        on_leaf: Callable[[Visit, Path], None] | None = None,
        locating: bool = False,
        bulk: frozenset[type] = ATOMS,
        piping: bool = False,
    ) -> None:
        self.leaves: list[Visit] = []
        # Children come before their parents, except around a cycle.
        self.branches: list[Branch] = []
        self._constraints: dict[int, Constraint] = {}
        self.visits: dict[int, Visit] = {}
        self._keep, self._on_leaf, self._locating, self._bulk = keep, on_leaf, locating, bulk
        self.kinds = Kinds()
        # For an array, the visit to its attributes.
        self.attachments: dict[Visit, Branch] = {}
        self._array_with: dict[int, Any] = {}
        # By id: the loaders that the user has piped in a dict, list or tuple.
        self.loaders: dict[int, Visit] = {}
        self._piping = piping
        # The open files that are there, to be warned of.
        self.advised: list[Visit] = []
        # The objects that were left alone, and may hide a tensor.
        self.unopened: list[Visit] = []
        self._optimizers: list[Branch] = []
        self._path: list[Any] = []

        self.top = Branch(None, Node(), None, NO_STEP)
        self.top.parts = Parts([NO_STEP], [root])
        self._edges = [self.top.edges]
        self._unlink = partial(deque, map(list.clear, self._edges), 0)
        self._walk(self.top)
        self.branches.pop()
        for branch in self._optimizers:
            self._path = list(branch.path())
            self._enter(branch)
            self._walk(branch)
        self._link_weak_references()
        self._hand_down_constraints()

    def _link_weak_references(self) -> None:
        for branch in self.branches:
            if isinstance(branch.kind, Weak):
                target = self.visits.get(id(branch.kind.target(branch.obj)))
                if target:
                    branch.parts, branch.edges[:] = Parts([NO_STEP], [target.obj], 1), [(0, target)]

    def _hand_down_constraints(self) -> None:
        """Give each leaf what any container above it knows, by whichever path."""
        for key, constraint in self._constraints.items():
            if key in self.visits:
                self.visits[key].constraint = constraint
        for leaf, branch in self.attachments.items():
            for visit in below([branch], into_models=False) - {leaf}:
                visit.constraint = visit.constraint._replace(keep_dtype=True, owner=leaf.obj)
        self._keep_numpy_beside_tensors()
        if self.kinds.fields:
            for branch in self.branches:
                self._apply_fields(branch.obj, branch)
            for leaf, branch in self.attachments.items():
                self._apply_fields(leaf.obj, branch)

    def _keep_numpy_beside_tensors(self) -> None:
        """An object that has its own `to`, or holds a model, uses its NumPy data on the host."""
        objects = {b for b in self.branches if isinstance(b.kind, Structure) and b.kind.is_object}
        holders = {branch for branch in self.branches if branch.kind.keeps_numpy}
        samples = {type(v.obj): v for v in self.leaves}.values() if holders or objects else ()
        if not any(map(is_numpy, samples)):
            return
        arrays = {v: v.kind.library_of(v.obj) for v in self.leaves if isinstance(v.kind, Leaf)}
        others = [visit for visit, library in arrays.items() if library != "numpy"]
        models = [b for b in self.branches if isinstance(b.kind, InPlace) and b.kind.is_model]
        mixed = holders & self.above(others, Branch.holds_strongly)
        mixed |= objects & self.above(models, Branch.holds_strongly)
        for visit in below(mixed, into_models=False):
            if arrays.get(visit) == "numpy" and visit.constraint == UNCONSTRAINED:
                visit.constraint = _BESIDE_TENSORS

    def _apply_fields(self, obj: Any, branch: Branch) -> None:
        fields = self.kinds.fields.get(type(obj))
        if fields is None:
            return
        for position, child in branch.edges:
            found = fields.constraint(branch.parts.keys[position])
            if found is None:
                continue
            for visit in below([child]):
                old = visit.constraint
                visit.constraint = old._replace(
                    why_on_host=old.why_on_host or found.why_on_host,
                    keep_dtype=old.keep_dtype or found.keep_dtype,
                    is_state=old.is_state or found.is_state,
                    eps=old.eps or found.eps,
                )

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
        self._edges.append(branch.edges)
        branch.library = node.library or branch.library
        try:
            branch.parts = (node.split_to_locate if self._locating else node.split)(branch.obj)
            for array, constraint in node.constraints(branch.obj):
                self._constraints[id(array)] = constraint
        except Exception as error:
            raise branch.blame(error)

    def _scan(self, parent: Branch) -> Iterator[Branch]:
        """Record the children of `parent`, and yield the containers that are new."""
        keys, children = parent.parts.keys, parent.parts.children
        if len(children) > 8 and self._bulk.issuperset(map(type, children)):
            return
        visits, edges, keep, kinds = self.visits, parent.edges, self._keep, self.kinds
        for position, obj in enumerate(children):
            kind = kinds[type(obj)]
            if type(obj) in kinds.loaders and self._pipes_in(parent):
                loader = Visit(obj, LOADER, parent, keys[position])
                edges.append((position, self.loaders.setdefault(id(obj), loader)))
                continue
            if isinstance(kind, Node):
                outside = parent.attached and self._is_outside(obj, kind, parent)
                kind = RUNTIME if outside else kind.why_left(obj, parent.in_object) or kind
            if isinstance(kind, Inert):
                if kind.advice and not parent.in_object:
                    self.advised.append(Visit(obj, kind, parent, keys[position]))
                if kind.is_searched and not self._is_kept_on_host(parent, keys[position]):
                    self.unopened.append(Visit(obj, kind, parent, keys[position]))
                # Equal numbers may be one object by chance, so they are never shared.
                if keep and keep(obj, kind, parent):
                    edges.append((position, self._leaf(obj, kind, parent, keys[position])))
                continue
            visit = visits.get(id(obj))
            if visit is None and not isinstance(kind, Node):
                visit = visits[id(obj)] = self._leaf(obj, kind, parent, keys[position])
                if (
                    isinstance(kind, Leaf)
                    and not self._locating
                    and (extra := kind.attachments(obj))
                ):
                    self._array_with[id(extra)] = obj
                    self.attachments[visit] = Branch(extra, _ATTACHMENTS, parent, keys[position])
                    yield self.attachments[visit]
            elif visit is None and isinstance(kind, Node):
                visit = visits[id(obj)] = branch = Branch(obj, kind, parent, keys[position])
                if isinstance(kind, OptimizerKind):
                    self._optimizers.append(branch)
                else:
                    yield branch
            assert visit
            edges.append((position, visit))

    def _pipes_in(self, parent: Branch) -> bool:
        return self._piping and not parent.in_object and parent is not self.top

    def _is_kept_on_host(self, parent: Branch, key: Any) -> bool:
        found = self.kinds.fields.get(type(parent.obj), NO_FIELDS).constraint(key)
        return bool(found and found.why_on_host)

    def _is_outside(self, obj: Any, kind: Node, parent: Branch) -> bool:
        """An array's attribute may lead back to a model, which is not the array's to move."""
        if not isinstance(kind, InPlace):
            return False
        if parent.kind is not _ATTACHMENTS or id(obj) in self.visits:
            return True
        return kind.holds(obj, self._array_with[id(parent.obj)])

    def _leaf(self, obj: Any, kind: Kind, parent: Branch, key: Any) -> Visit:
        visit = Visit(obj, kind, parent, key)
        self.leaves.append(visit)
        if parent.in_helper and isinstance(kind, Leaf) and kind.library_of(obj) != parent.library:
            visit.constraint = _IN_HELPER
        if self._on_leaf and not parent.attached and (kind is NUMBER or type(kind) is not Inert):
            constraint = self._constraints.get(id(obj), UNCONSTRAINED)
            if constraint.owner is None and not constraint.why_on_host:
                self._on_leaf(visit, (*self._path, *steps(key)))
        return visit

    @cached_property
    def parents(self) -> dict[Visit, list[tuple[Branch, int]]]:
        """For each visit: the containers that hold it, each with its position there."""
        parents: dict[Visit, list[tuple[Branch, int]]] = {}
        for branch in (self.top, *self.branches):
            for position, child in branch.edges:
                parents.setdefault(child, []).append((branch, position))
        return parents

    def add(self, branch: Branch, position: int) -> Visit:
        """Make a leaf of a child that the walk passed over, so that it can be replaced."""
        obj = branch.parts.children[position]
        visit = Visit(obj, self.kinds[type(obj)], branch, branch.parts.keys[position])
        branch.edges.append((position, visit))
        self.parents[visit] = [(branch, position)]
        return visit

    def above(self, start: Iterable[Visit], through: Callable[[Branch], bool]) -> set[Branch]:
        """Return the containers that lead to `start` by way of those which `through` accepts."""
        found: set[Branch] = set()
        pending = list(start)
        while pending:
            for parent, _ in self.parents.get(pending.pop(), ()):
                if parent not in found and parent is not self.top and through(parent):
                    found.add(parent)
                    pending.append(parent)
        return found

    def owned(self) -> set[Visit]:
        """Return all that can be reached from a container which is edited."""
        return below(branch for branch in self.branches if isinstance(branch.kind, InPlace))
