"""The dotted names that patterns match, which are alike for a model, its state dict and file."""

from collections.abc import Container, Hashable, Iterator
from typing import Any

from mldevices.adaptors import history
from mldevices.adaptors.arrays import dense_parts
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import Exposed, Hidden, OptimizerKind, Path, steps
from mldevices.catalog import PACKAGES
from mldevices.errors import DeviceError
from mldevices.extensions import package_of

_MIRRORING = {package.name for package in PACKAGES if package.states_mirror_models}
# Containers that are shared at many levels have more paths than could be listed.
_MOST = 10_000


class Names:
    """The names of what is in one structure."""

    def __init__(self, graph: Graph, of_root: list[str] | None = None) -> None:
        self._graph = graph
        self._names: dict[Visit, list[str]] = {graph.top: [""]}
        # The tuples and lists that only bundle what is piped, as in `(model, optimizer) | dev`.
        self._bundles = {graph.top}
        for branch in reversed(graph.branches):
            is_root = branch.parent is graph.top
            self._names[branch] = of_root if is_root and of_root else self.by_path(branch)
            if branch.parent in self._bundles and type(branch.obj) in (tuple, list):
                self._bundles.add(branch)

    def __getitem__(self, visit: Visit) -> list[str]:
        """Return one for each path to `visit`. An optimizer's unnamed parameter has none."""
        if visit not in self._names:
            self._names[visit] = self.by_path(visit)
        return self._names[visit]

    def __setitem__(self, visit: Visit, names: list[str]) -> None:
        self._names[visit] = names

    def by_path(self, visit: Visit) -> list[str]:
        """Return the names that its paths give it, without any that were set."""
        holders = [(b, b.parts.keys[i]) for b, i in self._graph.holders(visit)]
        if not holders and visit.parent:
            holders = [(visit.parent, visit.key)]
        found: list[str] = []
        for branch, key in holders:
            if (
                isinstance(branch.kind, OptimizerKind)
                and (own := branch.kind.own_name(key)) is not None
            ):
                # The model's name for a parameter comes before the optimizer's.
                found += [own] if own and visit.parent is branch else []
            elif branch.holds_strongly() and branch in self._names:
                found += self._under(branch, key, visit)
        found = list(dict.fromkeys(found))
        if len(found) > max(_MOST, len(holders)):
            raise DeviceError(
                f"{visit.name()} has over {_MOST:,} names, as containers above it are shared, and "
                "that is the limit for patterns. Pass a function (path, leaf) in their place."
            )
        return found

    def _under(self, branch: Branch, key: Hashable, child: Visit) -> list[str]:
        if isinstance(child, Branch) and self._starts_afresh(branch, child):
            return [""]
        words = [_word(step) for step in steps(key) if type(step) is not Hidden]
        return [".".join([name, *words] if name else words) for name in self._names[branch]]

    def _starts_afresh(self, branch: Branch, child: Branch) -> bool:
        if branch in self._bundles:  # The dicts and lists of a list are data, with an index.
            return type(branch.obj) is not list or type(child.obj) not in (dict, list)
        return isinstance(branch.obj, tuple) and package_of(type(branch.obj)) in _MIRRORING


def _word(step: Any) -> str:
    return step.lstrip("_") if type(step) is Exposed else str(step)


class UnnamedPath(Path):
    """The path to a parameter that an optimizer knows only by number.

    It notes whether a rule reads its last steps, where the model's names would be.
    """

    was_read = False

    @property
    def _known(self) -> Path:
        return super().__getitem__(slice(-4))  # All but "param_groups", 0, "params", 0.

    def __getitem__(self, index: Any) -> Any:
        is_slice = isinstance(index, slice)
        last = (index.stop or 0) - 1 if is_slice else index
        self.was_read |= not 0 <= last < len(self._known)
        return super().__getitem__(index)

    def __contains__(self, step: object) -> bool:
        self.was_read |= step not in self._known
        return super().__contains__(step)

    def __iter__(self) -> Iterator[Any]:
        yield from self._known
        self.was_read = True
        yield from super().__getitem__(slice(-4, None))

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other

    def __ne__(self, other: object) -> bool:
        return tuple(self) != other

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


def unnamed_paths(graph: Graph, recalled: Container[Visit]) -> dict[Visit, UnnamedPath]:
    paths = graph.paths
    alone = [visit for visit in history.orphans(graph) if visit in paths and visit not in recalled]
    return {visit: UnnamedPath(paths[visit]) for visit in alone if type(paths[visit][-1]) is int}


def names_in(graph: Graph) -> Names:
    names = Names(graph)
    for moved, own, pairs in history.models_of_orphans(graph, lambda m: m.names, also_new=True):
        in_model = _with_ties(own, Names(own, moved.names))
        for orphan, visit in pairs:
            names[orphan] = in_model[visit]
    _name_saved_state(graph, _with_ties(graph, names))
    return names


def _with_ties(graph: Graph, names: Names) -> Names:
    """A state dict has two tensors where its model has one that is tied. Each gets both names."""
    models = history.outermost_models(graph)
    model_of = {leaf: model for model, leaves in models.items() for leaf in leaves}
    tied: dict[Hashable, list[Visit]] = {}
    for visit in graph.leaves:
        spans = [span for mover, x in dense_parts(visit.kind, visit.obj) for span in mover.spans(x)]
        if spans:
            tied.setdefault((model_of.get(visit, visit.parent), *spans), []).append(visit)
    for visits in tied.values():
        shared = [name for visit in visits for name in names[visit]]
        for visit in visits:
            names[visit] = shared
    return names


def _name_saved_state(graph: Graph, names: Names) -> None:
    """Give the state in an optimizer's `state_dict` the names of its weight, beside its own."""
    state = [visit for visit in graph.leaves if visit.constraint.parameter_name]
    # By each ending of a name, such as "norm.weight" of "model.norm.weight".
    weights: dict[str, list[Visit]] = {}
    for visit in graph.leaves if state else ():
        own = names.by_path(visit) if not visit.constraint.is_state else []
        for words in (name.split(".") for name in own):
            for start in range(len(words)):
                weights.setdefault(".".join(words[start:]), []).append(visit)
    for visit in state:
        name = str(visit.constraint.parameter_name)
        found = weights.get(name, [])
        # "weight" is the end of many names, and the shortest is the parameter's own.
        depths = {weight: min(n.count(".") for n in names.by_path(weight)) for weight in found}
        least = min(depths.values(), default=0)
        found = [weight for weight, depth in depths.items() if depth == least]
        names[visit] = [*names[visit], *(names[found[0]] if len(found) == 1 else [name])]
