"""The dotted names that patterns match, which are alike for a model, its state dict and file."""

from collections.abc import Hashable
from typing import Any

from mldevices.adaptors.walk.collect import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import OptimizerKind
from mldevices.adaptors.walk.paths import Exposed, Hidden, steps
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
        holders = [(b, b.parts.keys[i]) for b, i in self._graph.parents.get(visit, ())]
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
