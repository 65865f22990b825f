"""What a model's move tells its optimizer's, and the reverse, so that their order doesn't matter.

There is one table of notes, by a parameter's id. A note lasts as long as the model or optimizer
that held the parameter: a weak reference to the tensor would make torch's `swap_tensors` fail.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import UNCONSTRAINED, Constraint, InPlace, OptimizerKind, Path
from mldevices.devices.places import Place

# The user's `skip=`, `dtype=` or sharding functions.
Functions = Sequence[Callable[..., object]]


# A parameter's dtype before a cast, and its count of writes after.
_Cast = tuple[object, int | None]
_CLEARED: _Cast = None, None


class Form(NamedTuple):
    place: Place
    dtype: str


def form_of(visit: Visit) -> Form:
    mover, array = cast(Array, visit.kind).dense_part(visit.obj)
    return Form(mover.place(array), mover.dtype(array))


@dataclass(eq=False)
class Moved:
    """What a model's moves have said of it."""

    model: weakref.ref[object]
    # A reference to each function that was asked about the model, with the model's path then.
    asked: list[tuple[Callable[[], object], Path]] = field(default_factory=list)
    # The parameters that its last move could not cast or place, by their paths in it.
    constraints: dict[Path, Constraint] = field(default_factory=dict)
    # Its own names when it was last moved by patterns. Those of its parameters start so.
    names: list[str] = field(default_factory=list)


class _Note(NamedTuple):
    holder: weakref.ref[object]
    # The models that held it, the latest first. Another array may have its id by now, so these
    # only say where to look.
    models: tuple[Moved, ...] = ()
    # The dtypes that it had before its model was cast without its optimizer. They count until
    # `writes` changes, since a step leaves the optimizer's state as the optimizer wants it.
    dtypes: tuple[object, ...] = ()
    writes: int | None = None
    # Its form before it changed without its model, as when its optimizer was moved.
    early: Form | None = None

    def is_live(self) -> bool:
        return self.holder() is not None or any(m.model() is not None for m in self.models)

    def former_dtypes(self, writes: int | None) -> tuple[object, ...]:
        return self.dtypes if self.writes == writes else ()


class _Notes(dict[int, _Note]):
    def __init__(self) -> None:
        self.lock, self._limit = threading.RLock(), 0

    def of(self, x: object) -> _Note | None:
        note = self.get(id(x))
        return note if note and note.is_live() else None

    def sweep(self) -> None:
        """Drop the notes whose holders have died, whenever the table has doubled."""
        if len(self) > self._limit:
            for key, note in list(self.items()):
                if not note.is_live():
                    del self[key]
            self._limit = 2 * len(self) + 64


_notes = _Notes()


def note_early(x: object, holder: object, form: Form | None) -> None:
    """Note the form that `x` had before it changed without its model. None takes that back."""
    with _notes.lock:
        _notes.sweep()
        note = _notes.of(x) or _Note(weakref.ref(holder))
        _notes[id(x)] = note._replace(early=form and (note.early or form))


class _Before(NamedTuple):
    """An optimizer's parameter before the move, with each dtype that its state may have from it."""

    form: Form
    dtypes: tuple[object, ...]


class History:
    """What one move learns from earlier ones, and leaves for later ones."""

    def __init__(self, graph: Graph, functions: Functions, may_cast: bool) -> None:
        self._graph, self._functions = graph, functions
        self._borrowed: dict[Visit, _Before] = {}
        for visit, kind in _borrowed(graph):
            note = _notes.of(visit.obj)
            former = note.former_dtypes(kind.count_writes(visit.obj)) if note else ()
            self._borrowed[visit] = _Before(form_of(visit), (*former, visit.obj.dtype))
        # The library's own dtype of each of the models' leaves, before the move.
        leaves = graph.leaves if may_cast and graph.has_models else ()
        self._uncast = {visit: getattr(visit.obj, "dtype", None) for visit in leaves if visit.owned}

    def _first(self, x: object) -> Visit | None:
        """The structure may have been walked again since, as after an override."""
        return self._graph.visits.get(id(x))

    def had_dtype(self, parameter: object, dtype: object) -> bool:
        first = self._first(parameter)
        return first not in self._borrowed or dtype in self._borrowed[first].dtypes

    def recall(self, graph: Graph) -> Iterator[tuple[Visit, Path]]:
        """Constrain the parameters that only an optimizer holds, and yield their known paths."""

        def starts(moved: Moved) -> list[Path]:
            return [path for function, path in moved.asked if _is_among(function, self._functions)]

        for moved, _, pairs in models_of_orphans(graph, lambda m: m.constraints or starts(m)):
            for orphan, visit in pairs:
                orphan.constraint = moved.constraints.get(visit.path(), UNCONSTRAINED)
                for start in starts(moved)[-1:]:
                    yield orphan, (*start, *visit.path())

    def remember(
        self,
        graph: Graph,
        replaced: Container[Visit],
        names_of: Callable[[Visit], list[str]] | None,
    ) -> None:
        """Note the move, once it is made. The `replaced` leaves are in no model any more."""
        has_news = self._functions or names_of or self._uncast or graph.is_constrained
        if has_news or any(map(_is_outdated_by_a_move, _notes_on(graph))):
            with _notes.lock:
                _notes.sweep()
                for model, leaves in outermost_models(graph).items():
                    kept = [leaf for leaf in leaves if leaf not in replaced] if replaced else leaves
                    self._remember_model(model, kept, names_of(model) if names_of else [])
        for visit in orphans(graph):
            first = self._first(visit.obj)
            if first in self._borrowed and self._borrowed[first].form != form_of(visit):
                note_early(visit.obj, cast(Branch, visit.parent).obj, self._borrowed[first].form)

    def _remember_model(self, model: Branch, leaves: list[Visit], names: list[str]) -> None:
        notes = [_notes.get(id(leaf.obj)) for leaf in leaves]
        known = (moved for note in notes if note for moved in note.models)
        moved = next((m for m in known if m.model() is model.obj), Moved(weakref.ref(model.obj)))
        moved.asked = [
            (function, path)
            for function, path in moved.asked
            if function() is not None and not _is_among(function, self._functions)
        ]
        moved.asked += [(_reference(function), model.path()) for function in self._functions]
        moved.constraints, moved.names = _constraints(model, leaves), names or moved.names
        kind = cast(InPlace, model.kind)
        # Most of a model's parameters had the same note and the same cast, and so share a new note.
        made: dict[Hashable, _Note] = {}
        visits, uncast, borrowed = self._graph.visits, self._uncast, self._borrowed
        for leaf, note in zip(leaves, notes):
            x = leaf.obj
            change: _Cast | None = None
            first = visits.get(id(x), leaf)
            before = uncast.get(first)
            if before is not None and first in borrowed:  # Its optimizer has come along.
                change = _CLEARED
            elif before is not None and before != x.dtype:
                change = before, kind.count_writes(x)
            key = id(note), change
            if key not in made:
                made[key] = _updated(note, moved, change)
            _notes[id(x)] = made[key]


def _updated(note: _Note | None, moved: Moved, cast: _Cast | None) -> _Note:
    if note is None or not note.is_live():
        note = _Note(moved.model)
    models = (moved, *(m for m in note.models if m is not moved and m.model() is not None))
    if cast is None:
        return _Note(moved.model, models, note.dtypes, note.writes)
    before, writes = cast
    dtypes = () if before is None else tuple({*note.former_dtypes(writes), before})
    return _Note(moved.model, models, dtypes, writes)


def _constraints(model: Branch, leaves: list[Visit]) -> dict[Path, Constraint]:
    start = len(model.path())
    return {
        leaf.path()[start:]: Constraint(own.why_on_host, own.keep_dtype)
        for leaf in leaves
        if (own := leaf.constraint) is not UNCONSTRAINED and (own.why_on_host or own.keep_dtype)
    }


def _notes_on(graph: Graph) -> Iterator[_Note]:
    return filter(None, map(_notes.get, graph.visits) if _notes else ())


def _is_outdated_by_a_move(note: _Note) -> bool:
    return bool(note.early or (note.models and note.models[0].constraints))


def moved_early(graph: Graph) -> list[tuple[Visit, Form]]:
    """Return the leaves that changed without their models, each with its form before."""
    if not any(note.early for note in _notes_on(graph)):
        return []
    notes = ((visit, _notes.of(visit.obj)) for visit in graph.leaves)
    return [(visit, note.early) for visit, note in notes if note and note.early]


def _borrowed(graph: Graph) -> Iterator[tuple[Visit, OptimizerKind]]:
    """Yield the parameters of each optimizer."""
    for branch in graph.optimizers:
        kind = cast(OptimizerKind, branch.kind)
        for x in kind.borrowed(branch.obj):
            visit = graph.visits.get(id(x))
            if visit and isinstance(visit.kind, Array):
                yield visit, kind


def orphans(graph: Graph) -> list[Visit]:
    """Return the parameters that only an optimizer holds."""
    return [visit for visit, kind in _borrowed(graph) if visit.parent and visit.parent.kind is kind]


def models_of_orphans(
    graph: Graph, is_wanted: Callable[[Moved], object], also_new: bool = False
) -> Iterator[tuple[Moved, Graph, list[tuple[Visit, Visit]]]]:
    """Yield each model that was moved earlier, and holds parameters that only an optimizer has now.

    Each comes with those parameters' visits in `graph` and in its own. With `also_new`, all models
    are searched, for the parameters that they have gained since.
    """
    alone = {id(visit.obj): visit for visit in orphans(graph)}
    if not alone:
        return
    notes = [
        *filter(None, map(_notes.get, alone)),
        *reversed([*_notes.values()] if also_new else []),
    ]
    for moved in dict.fromkeys(moved for note in notes for moved in note.models):
        model = moved.model()
        if alone and model is not None and is_wanted(moved):
            own = Graph(model)
            pairs = [(alone.pop(id(v.obj)), v) for v in own.leaves if id(v.obj) in alone]
            if pairs:
                yield moved, own, pairs


def outermost_models(graph: Graph) -> dict[Branch, list[Visit]]:
    """Return each model that is in no other, with its leaves."""
    root = graph.visits.get(id(graph.top.parts.children[0]))
    if isinstance(root, Branch) and isinstance(root.kind, InPlace):
        return {root: graph.leaves} if root.kind.is_model and graph.leaves else {}
    outermost: dict[Branch | None, Branch] = {}
    for branch in reversed(graph.branches):
        if branch.parent in outermost:
            outermost[branch] = outermost[branch.parent]
        elif isinstance(branch.kind, InPlace):
            outermost[branch] = branch
    found: dict[Branch | None, list[Visit]] = defaultdict(list)
    for leaf in graph.leaves:
        found[outermost.get(leaf.parent)].append(leaf)
    return {b: leaves for b, leaves in found.items() if b and cast(InPlace, b.kind).is_model}


def _reference(function: object) -> Callable[[], object]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _is_among(reference: Callable[[], object], functions: Functions) -> bool:
    return any(reference() is function for function in functions)
