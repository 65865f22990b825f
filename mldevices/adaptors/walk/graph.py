"""The walk: it finds every leaf and container of a structure, each once, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import Any

from mldevices.adaptors.walk.containers import BUILT_IN, Attachments, Structure, Weak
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
    Parts,
    Path,
    format_path,
    steps,
)
from mldevices.adaptors.walk.registry import Kinds, may_be_loader, verdict_on
from mldevices.errors import DeviceError, at, caused, summarize
from mldevices.interrupts import clear_frames, raise_if_interrupt

MAX_DEPTH = 10_000
# A list of more strings or numbers than this is passed over as a whole.
LONG = 8
_IN_HELPER = Constraint(why_on_host="an object in a model uses it, and not the model's library")
_BESIDE_TENSORS = Constraint("it is NumPy data beside its object's tensors", may_convert=True)
_ATTACHMENTS = Attachments(dict, dict)
_TOP, _NO_PARTS = Node(), Parts((), ())
_FLAT = frozenset((tuple, list, set, dict))
# The children of a container that were visited, each with its position in the container's parts.
Edges = list[tuple[int, "Visit"]]


class Visit:
    """One object of the structure. Its first path goes through `parent`, at `position`."""

    __slots__ = ("constraint", "kind", "obj", "owned", "parent", "position")

    def __init__(self, obj: Any, kind: Kind, parent: Branch, position: int) -> None:
        self.obj = obj  # Holding it also keeps its id from being reused.
        self.kind = kind
        self.parent: Branch | None = parent
        self.position = position
        self.constraint = UNCONSTRAINED
        # Whether any path to it goes through a container that is edited in place.
        self.owned: bool = parent.owned

    @property
    def key(self) -> Hashable:
        return self.parent.parts.keys[self.position] if self.parent else NO_STEP

    @property
    def library(self) -> str | None:
        """The library that a container above it is tied to."""
        return self.parent.tied_to if self.parent else None

    def path(self) -> Path:
        keys: list[Hashable] = []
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

    def failure(self, error: Exception) -> BaseException:
        """Return the `DeviceError` for any error in moving this leaf."""
        if isinstance(error, DeviceError):
            return self.blame(error)
        raise_if_interrupt(error)
        clear_frames(error)
        return self.fault(
            f"could not be moved: {summarize(error)}. Leave it out with skip=.", error
        )


class Branch(Visit):
    """The visit to a container. With no parent, it is the top, which holds the structure."""

    __slots__ = ("attached", "in_helper", "in_object", "parts", "tied_to")
    kind: Node
    # The only library that it, or the nearest container above it, works with.
    tied_to: str | None
    # Whether its path goes through anything but dicts, lists and tuples.
    in_object: bool
    # Whether its path goes through a model's helper, such as a tokenizer, that is no module.
    in_helper: bool
    # Whether its path goes through an attribute of an array.
    attached: bool

    def __init__(self, obj: object, kind: Node, parent: Branch | None, position: int) -> None:
        self.obj = obj
        self.kind = kind
        self.parent = parent
        self.position = position
        self.constraint = UNCONSTRAINED
        self.parts = _NO_PARTS
        if parent is None:
            self.tied_to = None
            self.owned = self.in_object = self.in_helper = self.attached = False
            return
        self.tied_to = kind.library or parent.tied_to
        if isinstance(kind, InPlace):
            self.owned = self.in_object = True
            self.in_helper = self.attached = False
            return
        self.owned = parent.owned and kind is not _ATTACHMENTS
        self.in_object = parent.in_object or type(obj) not in BUILT_IN
        self.in_helper = parent.in_helper or bool(
            parent.tied_to and isinstance(kind, Structure) and kind.family
        )
        self.attached = parent.attached or kind is _ATTACHMENTS

    @property
    def library(self) -> str | None:
        return self.tied_to

    def holds_strongly(self) -> bool:
        return not isinstance(self.kind, Weak)


def _is_a_setting(x: Any, parent: Branch) -> bool:
    """Return whether `x` is only numbers or text, such as a kernel's size, and is never copied."""
    if type(x) is not tuple and not isinstance(parent.kind, InPlace):
        return False
    return ATOMS.issuperset(map(type, x.values() if type(x) is dict else x))


def is_numpy(visit: Visit) -> bool:
    return isinstance(visit.kind, Leaf) and visit.kind.library_of(visit.obj) == "numpy"


class Graph:
    """The leaves and containers of one structure.

    `keep` picks the inert objects that count as leaves, but is not asked about a long list of the
    types in `bulk`. With `with_paths`, `paths` is filled, and with `piping`, `loaders`.
    """

    def __init__(
        self,
        root: object,
        *,
        keep: Callable[[object, Inert, Branch], bool] | None = None,
        bulk: frozenset[type] = ATOMS,
        with_paths: bool = False,
        locating: bool = False,
        piping: bool = False,
    ) -> None:
        self.kinds = Kinds()
        self.top = Branch(None, _TOP, None, 0)
        self.top.parts = Parts([NO_STEP], [root])
        # By the id of each object.
        self.visits: dict[int, Visit] = {}
        self.leaves: list[Visit] = []
        # Children come before their parents, except around a cycle.
        self.branches: list[Branch] = []
        # The paths of the leaves that the user's functions are to be asked about.
        self.paths: dict[Visit, Path] = {}
        # For an array, the visit to its attributes.
        self.attachments: dict[Visit, Branch] = {}
        self.optimizers: list[Branch] = []
        # By id: the loaders that the user has piped in a dict, list or tuple.
        self.loaders: dict[int, Visit] = {}
        # The open files that are there, to be warned of.
        self.advised: list[Visit] = []
        # The objects that were left alone, and may hide a tensor.
        self.unopened: list[Visit] = []
        # Whether any visit has a constraint.
        self.is_constrained = False
        # Whether anything in it is edited in place.
        self.has_models = False
        self._keep, self._bulk, self._locating, self._piping = keep, bulk, locating, piping
        self._path: list[Hashable] | None = [] if with_paths else None
        # For a visit that has several paths: its other containers, each with its position there.
        self._other_holders: dict[Visit, list[tuple[Branch, int]]] = {}
        self._added: list[Visit] = []
        self._constraints: dict[int, Constraint] = {}
        self._array_with: dict[int, object] = {}
        self._weak: list[tuple[Branch, Weak]] = []
        self._shared_with_models: list[Visit] = []

        self._walk(self.top, enumerate([root]))
        self.branches.pop()
        for branch in self.optimizers:
            self._path = list(branch.path()) if with_paths else None
            self._walk(branch, self._enter(branch))
        for branch, kind in self._weak:
            target = self.visits.get(id(kind.target(branch.obj)))
            if target:
                branch.parts = Parts([NO_STEP], [target.obj], 1)
                self._other_holders.setdefault(target, []).append((branch, 0))
        if self._shared_with_models:
            for visit in self.below(self._shared_with_models):
                visit.owned = True
        self._hand_down_constraints()

    # The walk.

    def _walk(self, start: Branch, children: Iterator[tuple[int, Any]]) -> None:
        stack, path, kinds = [(start, children)], self._path, self.kinds
        passed = () if self._keep else ATOMS
        while stack:
            parent, children = stack[-1]
            for position, obj in children:
                cls = type(obj)
                if cls in passed:
                    continue
                if cls in _FLAT and passed and _is_a_setting(obj, parent):
                    continue
                kind = kinds[cls]
                if isinstance(kind, Leaf):
                    branch = self._meet_leaf(obj, kind, parent, position)
                else:
                    branch = self._meet(obj, kind, parent, position)
                if branch is None:
                    continue
                if len(stack) > MAX_DEPTH:
                    raise DeviceError(
                        f"{branch.name()} is nested more than {MAX_DEPTH:,} levels deep, which is "
                        "the limit. Keep a long chain in a list, or stop the walk at its class "
                        "with register_leaf."
                    )
                if path is not None:
                    path += steps(branch.key)
                stack.append((branch, self._enter(branch)))
                break
            else:
                del stack[-1]
                self.branches.append(parent)
                if path is not None:
                    del path[len(path) - len(steps(parent.key)) :]

    def _enter(self, branch: Branch) -> Iterator[tuple[int, Any]]:
        """Take a container apart, and return its children with their positions."""
        node, obj = branch.kind, branch.obj
        try:
            branch.parts = parts = node.split_to_locate(obj) if self._locating else node.split(obj)
            for array, constraint in node.constraints(obj):
                self._constraints[id(array)] = constraint
        except Exception as error:
            raise branch.blame(error)
        children = parts.children
        if len(children) > LONG and self._bulk.issuperset(map(type, children)):
            return iter(())
        return enumerate(children)

    def _meet(self, obj: object, kind: Kind, parent: Branch, position: int) -> Branch | None:
        """Record one child of `parent`. Return a container that is now to be entered, if any."""
        if not parent.in_object and self._piping and self._is_piped(obj, kind, parent):
            loader = self.loaders.get(id(obj))
            if loader:
                self._other_holders.setdefault(loader, []).append((parent, position))
            else:
                self.loaders[id(obj)] = Visit(obj, LOADER, parent, position)
            return None
        if not isinstance(kind, Node):
            if isinstance(kind, Inert):
                self._leave(obj, kind, parent, position)
                return None
            return self._meet_leaf(obj, kind, parent, position)
        is_outside = parent.attached and self._is_outside(obj, kind, parent)
        if left := RUNTIME if is_outside else kind.why_left(obj, parent.in_object):
            self._leave(obj, left, parent, position)
            return None
        if id(obj) in self.visits:
            self._meet_again(obj, parent, position)
            return None
        branch = self.visits[id(obj)] = Branch(obj, kind, parent, position)
        self.has_models |= branch.owned
        if not kind.is_entered_last:
            return branch
        if isinstance(kind, Weak):
            self._weak.append((branch, kind))
            self.branches.append(branch)
        else:
            self.optimizers.append(branch)
        return None

    def _is_piped(self, obj: object, kind: Kind, parent: Branch) -> bool:
        """Return whether a child of a tuple, list or dict is a loader, or an iterable over one."""
        if parent is self.top:
            return False
        if type(obj) in self.kinds.loaders:
            return True
        if not (isinstance(kind, Structure) and kind.is_guess and may_be_loader(type(obj))):
            return False
        return any(verdict_on(type(x)).is_loader for x in kind.split(obj).children)

    def _meet_leaf(self, obj: object, kind: Kind, parent: Branch, position: int) -> Branch | None:
        """The container that this may return is the attributes of an array."""
        if id(obj) in self.visits:
            self._meet_again(obj, parent, position)
            return None
        visit = self.visits[id(obj)] = Visit(obj, kind, parent, position)
        self.leaves.append(visit)
        if parent.in_helper and isinstance(kind, Leaf) and kind.library_of(obj) != parent.tied_to:
            visit.constraint, self.is_constrained = _IN_HELPER, True
        if self._path is not None:
            self._note_path(visit, parent, self._path)
        extra = kind.attachments(obj)
        if not extra or self._locating:
            return None
        self._array_with[id(extra)] = obj
        self.attachments[visit] = Branch(extra, _ATTACHMENTS, parent, position)
        return self.attachments[visit]

    def _meet_again(self, obj: object, parent: Branch, position: int) -> None:
        visit = self.visits[id(obj)]
        self._other_holders.setdefault(visit, []).append((parent, position))
        if parent.owned and not visit.owned:
            self._shared_with_models.append(visit)

    def _leave(self, obj: object, kind: Inert, parent: Branch, position: int) -> None:
        visit = Visit(obj, kind, parent, position)
        if kind.advice and not parent.in_object:
            self.advised.append(visit)
        if kind.is_searched:
            found = self.kinds.fields.get(type(parent.obj), NO_FIELDS).constraint(visit.key)
            if not (found and found.why_on_host):
                self.unopened.append(visit)
        # Equal numbers may be one object by chance, so they are never shared.
        if self._keep and self._keep(obj, kind, parent):
            self.leaves.append(visit)
            if self._path is not None and kind is NUMBER:
                self._note_path(visit, parent, self._path)

    def _note_path(self, visit: Visit, parent: Branch, above: list[Hashable]) -> None:
        constraint = self._constraints.get(id(visit.obj), UNCONSTRAINED)
        if not parent.attached and constraint.owner is None and not constraint.why_on_host:
            self.paths[visit] = (*above, *steps(visit.key))

    def _is_outside(self, obj: object, kind: Node, parent: Branch) -> bool:
        """An array's attribute may lead back to a model, which is not the array's to move."""
        if not isinstance(kind, InPlace):
            return False
        if parent.kind is not _ATTACHMENTS or id(obj) in self.visits:
            return True
        return kind.holds(obj, self._array_with[id(parent.obj)])

    # What containers know about their arrays.

    def _hand_down_constraints(self) -> None:
        """Give each leaf what any container above it knows, by whichever path."""
        self.is_constrained |= bool(self._constraints or self.attachments or self.kinds.fields)
        for key, constraint in self._constraints.items():
            if key in self.visits:
                self.visits[key].constraint = constraint
        for leaf, branch in self.attachments.items():
            for visit in self.below([branch], into_models=False) - {leaf}:
                visit.constraint = visit.constraint._replace(keep_dtype=True, owner=leaf.obj)
        self._keep_numpy_beside_tensors()
        if self.kinds.fields:
            for branch in self.branches:
                self._apply_fields(branch.obj, branch)
            for leaf, branch in self.attachments.items():
                self._apply_fields(leaf.obj, branch)

    def _keep_numpy_beside_tensors(self) -> None:
        """An object that has its own `to`, or holds a model, uses its NumPy data on the host."""
        kinds = [kind for kind in self.kinds.values() if isinstance(kind, Structure)]
        if not any(kind.is_object or kind.keeps_numpy for kind in kinds):
            return
        if not any(map(is_numpy, {type(v.obj): v for v in self.leaves}.values())):
            return
        self.is_constrained = True
        objects = {b for b in self.branches if isinstance(b.kind, Structure) and b.kind.is_object}
        holders = {branch for branch in self.branches if branch.kind.keeps_numpy}
        arrays = {v: v.kind.library_of(v.obj) for v in self.leaves if isinstance(v.kind, Leaf)}
        others = [visit for visit, library in arrays.items() if library != "numpy"]
        models = [b for b in self.branches if isinstance(b.kind, InPlace) and b.kind.is_model]
        mixed = holders & self.above(others, Branch.holds_strongly)
        mixed |= objects & self.above(models, Branch.holds_strongly)
        for visit in self.below(mixed, into_models=False):
            if arrays.get(visit) == "numpy" and visit.constraint == UNCONSTRAINED:
                visit.constraint = _BESIDE_TENSORS

    def _apply_fields(self, obj: object, branch: Branch) -> None:
        fields = self.kinds.fields.get(type(obj))
        if fields is None:
            return
        for position, child in self.edges[branch]:
            found = fields.constraint(branch.parts.keys[position])
            if found is None:
                continue
            for visit in self.below([child]):
                old = visit.constraint
                visit.constraint = old._replace(
                    why_on_host=old.why_on_host or found.why_on_host,
                    keep_dtype=old.keep_dtype or found.keep_dtype,
                    is_state=old.is_state or found.is_state,
                    eps=old.eps or found.eps,
                )

    # Questions.

    def is_root(self, visit: Visit) -> bool:
        return visit.parent is self.top and visit.kind is not _ATTACHMENTS

    def holders(self, visit: Visit) -> list[tuple[Branch, int]]:
        """Return the containers that hold `visit`, each with its position there."""
        if visit.parent is None or visit.kind is _ATTACHMENTS:
            return []
        return [(visit.parent, visit.position), *self._other_holders.get(visit, ())]

    @cached_property
    def edges(self) -> dict[Branch, Edges]:
        """The children of each container.

        A visit doesn't refer to its children. That would be a cycle, and keep every array alive
        until the garbage collector ran.
        """
        edges: dict[Branch, Edges] = {branch: [] for branch in (self.top, *self.branches)}
        for visit in (*self.leaves, *self.branches, *self.loaders.values(), *self._added):
            for branch, position in self.holders(visit):
                edges[branch].append((position, visit))
        for children in edges.values():
            children.sort(key=itemgetter(0))
        return edges

    def add(self, branch: Branch, position: int) -> Visit:
        """Make a leaf of a child that the walk passed over, so that it can be replaced."""
        obj = branch.parts.children[position]
        self._added.append(Visit(obj, self.kinds[type(obj)], branch, position))
        vars(self).pop("edges", None)
        return self._added[-1]

    def above(self, start: Iterable[Visit], through: Callable[[Branch], bool]) -> set[Branch]:
        """Return the containers that lead to `start` by way of those which `through` accepts."""
        found: set[Branch] = set()
        level, others = list(start), self._other_holders
        while level:
            parents = {v.parent for v in level if v.parent and v.kind is not _ATTACHMENTS}
            parents.update(b for visit in others.keys() & level for b, _ in others[visit])
            new = [b for b in parents - found if b is not self.top and through(b)]
            found.update(new)
            level = list(new)
        return found

    def held(self, branch: Branch) -> list[Visit]:
        """Return the children, except one that it refers to weakly."""
        return [child for _, child in self.edges[branch]] if branch.holds_strongly() else []

    def below(self, start: Iterable[Visit], into_models: bool = True) -> set[Visit]:
        """Return `start` and all that it holds."""
        found: set[Visit] = set()
        pending = list(start)
        while pending:
            visit = pending.pop()
            if visit not in found and (into_models or not isinstance(visit.kind, InPlace)):
                found.add(visit)
                if isinstance(visit, Branch):
                    pending += self.held(visit)
        return found
