"""What the user's functions of the path say about each leaf."""

from typing import Any

from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.kinds import Constraint, InPlace, OptimizerKind
from mldevices.adaptors.walk.paths import Path


def name_parameters(graph: Graph, functions: list[Any]) -> None:
    """Let an optimizer treat its parameters, which it has no names for, as their model did."""
    for branch in graph.branches:
        if isinstance(branch.kind, OptimizerKind):
            orphans = [child for _, child in branch.edges if child.parent is branch]
            known = branch.kind.recall(functions) if orphans else {}
            for child in orphans:
                if id(child.obj) in known:
                    path, child.constraint = known[id(child.obj)]
                    if path is not None:
                        graph.ask(child, path)


def remember_models(graph: Graph, functions: list[Any]) -> None:
    constraints: dict[Visit, dict[Path, Constraint]] = {}
    outermost: dict[Visit | None, Visit] = {}
    for branch in reversed(graph.branches):
        if isinstance(branch.kind, InPlace) or branch.parent in outermost:
            outermost[branch] = outermost.get(branch.parent, branch)
            constraints.setdefault(outermost[branch], {})
    if constraints:
        for leaf in graph.leaves:
            if (leaf.constraint.why_on_host or leaf.constraint.keep_dtype) and (
                model := outermost.get(leaf.parent)
            ):
                constraints[model][leaf.path()[len(model.path()) :]] = Constraint(
                    leaf.constraint.why_on_host, leaf.constraint.keep_dtype
                )
    for model, kept in constraints.items():
        assert isinstance(model.kind, InPlace)
        model.kind.remember(model.obj, model.path(), functions, kept)
