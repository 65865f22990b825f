"""What a model's move tells its optimizer's, and the reverse, so that their order doesn't matter.

Notes are kept by a parameter's id, for as long as its model or optimizer lives. A weak reference
to the tensor itself would make torch's `swap_tensors` fail.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import UNCONSTRAINED, Constraint, InPlace, OptimizerKind, Path
from mldevices.devices.places import Place

T = TypeVar("T")
# The user's `skip=`, `dtype=` or sharding functions.
Functions = Sequence[Callable[..., Any]]


class Form(NamedTuple):
    place: Place
    dtype: str


def form_of(visit: Visit) -> Form:
    assert isinstance(visit.kind, Array)
    mover, array = visit.kind.dense_part(visit.obj)
    return Form(mover.place(array), mover.dtype(array))


class _Notes(Generic[T]):
    """A table by id, in which a note lasts as long as its holder."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Any], T]] = {}
        self._lock, self._limit = threading.RLock(), 0

    def get(self, x: Any) -> T | None:
        holder, note = self._notes.get(id(x), (None, None))
        return note if holder and holder() is not None else None

    def put(self, x: Any, holder: Any, note: T) -> None:
        with self._lock:
            if len(self._notes) > self._limit:
                self._notes = {k: pair for k, pair in self._notes.items() if pair[0]() is not None}
                self._limit = 2 * len(self._notes) + 64
            self._notes.pop(id(x), None)
            self._notes[id(x)] = weakref.ref(holder), note

    def latest_first(self) -> Iterator[tuple[Any, T]]:
        """Yield each live holder, with its note."""
        for reference, note in reversed(list(self._notes.values())):
            if (holder := reference()) is not None:
                yield holder, note

    def drop(self, x: Any) -> None:
        with self._lock:
            self._notes.pop(id(x), None)

    def may_have(self, xs: Iterable[Any]) -> bool:
        return bool(self._notes) and not self._notes.keys().isdisjoint(map(id, xs))


class _Moved(NamedTuple):
    # A reference to each function that was asked about the model, with the model's path then.
    asked: list[tuple[Callable[[], Any], Path]]
    # The parameters that its last move could not cast or place, by their paths in it.
    constraints: dict[Path, Constraint]
    # Its own names when it was last moved by patterns. Those of its parameters start so.
    names: list[str]
    # The ids of its arrays then. They only say where to look, as new arrays may have them now.
    ids: frozenset[int]


class _Cast(NamedTuple):
    dtypes: frozenset[Any]
    # Once the parameter has been trained, its optimizer's state is as that wants it.
    writes: int | None


# For a model, its last move.
_moves = _Notes[_Moved]()
# For a parameter: the dtypes that it had before its model was cast without its optimizer.
_casts = _Notes[_Cast]()
# For a parameter: its form before it changed without its model, as when its optimizer was moved.
moved_early = _Notes[Form]()
# For each `offloaded` block that is open: what to call with a move and the leaves that it placed.
parkings: list[Callable[[Graph, list[Visit]], None]] = []


class History:
    """What one move learns from earlier ones, and leaves for later ones."""

    def __init__(self, graph: Graph, functions: Functions, may_cast: bool) -> None:
        self._functions = functions
        # By id: the form of each optimizer's parameter before the move.
        self._before: dict[int, Form] = {}
        # By id: the dtypes that an optimizer's state may have had from each parameter.
        self._dtypes: dict[int, frozenset[Any]] = {}
        for branch, kind in _optimizers(graph):
            for visit in _borrowed(graph, branch, kind):
                self._before[id(visit.obj)] = form_of(visit)
                former = _former_dtypes(visit.obj, kind.count_writes(visit.obj))
                self._dtypes[id(visit.obj)] = former | {visit.obj.dtype}
        # By id: the library's own dtype of each model's array before the move.
        arrays = filter(_is_in_model, graph.leaves) if may_cast else ()
        self._uncast = {id(visit.obj): getattr(visit.obj, "dtype", None) for visit in arrays}

    def had_dtype(self, parameter: Any, dtype: Any) -> bool:
        return dtype in self._dtypes.get(id(parameter), (dtype,))

    def recall(self, graph: Graph) -> Iterator[tuple[Visit, Path]]:
        """Constrain the parameters that only an optimizer holds, and yield their known paths."""

        def starts(moved: _Moved) -> list[Path]:
            return [path for function, path in moved.asked if _is_among(function, self._functions)]

        for moved, _, pairs in models_of_orphans(graph, lambda m: m.constraints or starts(m)):
            for orphan, visit in pairs:
                orphan.constraint = moved.constraints.get(visit.path(), UNCONSTRAINED)
                for start in starts(moved)[-1:]:
                    yield orphan, (*start, *visit.path())

    def remember(self, graph: Graph, names_of: Callable[[Visit], list[str]]) -> None:
        """Note the move, once it is made."""
        for model, leaves in outermost_models(graph).items():
            self._remember_model(model, leaves, names_of(model))
        for visit in orphans(graph):
            before = self._before.get(id(visit.obj))
            if before and before != form_of(visit) and visit.parent:
                moved_early.put(visit.obj, visit.parent.obj, moved_early.get(visit.obj) or before)

    def _remember_model(self, model: Branch, leaves: list[Visit], names: list[str]) -> None:
        start, constraints = len(model.path()), {}
        for leaf in (leaf for leaf in leaves if leaf.constraint is not UNCONSTRAINED):
            why_on_host, keep_dtype = leaf.constraint[:2]
            if why_on_host or keep_dtype:
                constraints[leaf.path()[start:]] = Constraint(why_on_host, keep_dtype)
        earlier = _moves.get(model.obj)
        asked = [
            (function, path)
            for function, path in (earlier.asked if earlier else ())
            if function() is not None and not _is_among(function, self._functions)
        ]
        asked += [(_reference(function), model.path()) for function in self._functions]
        if asked or constraints or names or earlier or self._uncast:
            names = names or (earlier.names if earlier else [])
            ids = frozenset(id(leaf.obj) for leaf in leaves)
            _moves.put(model.obj, model.obj, _Moved(asked, constraints, names, ids))
        for leaf in leaves:
            if id(leaf.obj) in self._uncast:
                self._remember_cast(model, leaf)
        if moved_early.may_have(leaf.obj for leaf in leaves):
            for leaf in leaves:
                moved_early.drop(leaf.obj)

    def _remember_cast(self, model: Branch, leaf: Visit) -> None:
        assert isinstance(model.kind, InPlace)
        x, before = leaf.obj, self._uncast[id(leaf.obj)]
        if id(x) in self._dtypes:  # Its optimizer has come along.
            _casts.drop(x)
        elif getattr(x, "dtype", None) != before:
            writes = model.kind.count_writes(x)
            _casts.put(x, model.obj, _Cast(_former_dtypes(x, writes) | {before}, writes))


def _former_dtypes(parameter: Any, writes: int | None) -> frozenset[Any]:
    cast = _casts.get(parameter)
    return cast.dtypes if cast and cast.writes == writes else frozenset()


def _is_in_model(visit: Visit) -> bool:
    holder = visit.parent and visit.parent.kind
    return isinstance(holder, InPlace) and holder.is_model and isinstance(visit.kind, Array)


def _optimizers(graph: Graph) -> list[tuple[Branch, OptimizerKind]]:
    return [(b, b.kind) for b in graph.branches if isinstance(b.kind, OptimizerKind)]


def _borrowed(graph: Graph, branch: Branch, kind: OptimizerKind) -> list[Visit]:
    visits = (graph.visits.get(id(x)) for x in kind.borrowed(branch.obj))
    return [visit for visit in visits if visit and isinstance(visit.kind, Array)]


def orphans(graph: Graph) -> list[Visit]:
    """Return the parameters that only an optimizer holds."""
    return [
        visit
        for branch, kind in _optimizers(graph)
        for visit in _borrowed(graph, branch, kind)
        if visit.parent is branch
    ]


def models_of_orphans(
    graph: Graph, is_wanted: Callable[[_Moved], object], also_new: bool = False
) -> Iterator[tuple[_Moved, Graph, list[tuple[Visit, Visit]]]]:
    """Yield each model that was moved earlier, and holds parameters that only an optimizer has now.

    Each comes with its last move, and with those parameters' visits in `graph` and in its own.
    With `also_new`, parameters that a model has gained since are searched for too.
    """
    alone = {id(visit.obj): visit for visit in orphans(graph)}
    models = [pair for pair in _moves.latest_first() if is_wanted(pair[1])] if alone else []
    models.sort(key=lambda pair: pair[1].ids.isdisjoint(alone))
    for model, moved in models:
        if alone and (also_new or not moved.ids.isdisjoint(alone)):
            own = Graph(model)
            pairs = [(alone.pop(id(v.obj)), v) for v in own.leaves if id(v.obj) in alone]
            if pairs:
                yield moved, own, pairs


def outermost_models(graph: Graph) -> dict[Branch, list[Visit]]:
    """Return each model that is in no other, with its leaves."""
    outermost: dict[Branch | None, Branch] = {}
    for branch in reversed(graph.branches):
        if isinstance(branch.kind, InPlace) or branch.parent in outermost:
            outermost[branch] = outermost.get(branch.parent, branch)
    found: dict[Branch, list[Visit]] = {}
    for leaf in graph.leaves:
        model = outermost.get(leaf.parent)
        if model and isinstance(model.kind, InPlace) and model.kind.is_model:
            found.setdefault(model, []).append(leaf)
    return found


def _reference(function: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _is_among(reference: Callable[[], Any], functions: Functions) -> bool:
    return any(reference() is function for function in functions)
