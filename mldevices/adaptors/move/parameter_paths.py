"""What the user's functions of the path say about each leaf."""

from typing import Any

from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.kinds import Edited, Follower, Rule
from mldevices.adaptors.walk.paths import Path


def name_followers(graph: Graph, functions: list[Any]) -> None:
    """Let an optimizer treat its parameters, which it has no names for, as their model did."""
    for branch in graph.branches:
        if isinstance(branch.kind, Follower):
            orphans = [child for _, child in branch.edges if child.parent is branch]
            known = branch.kind.recall(functions) if orphans else {}
            for child in orphans:
                if id(child.obj) in known:
                    path, child.rule = known[id(child.obj)]
                    if path is not None:
                        graph.ask(child, path)


def remember_models(graph: Graph, functions: list[Any]) -> None:
    rules: dict[Visit, dict[Path, Rule]] = {}
    outermost: dict[Visit | None, Visit] = {}
    for branch in reversed(graph.branches):
        if isinstance(branch.kind, Edited) or branch.parent in outermost:
            outermost[branch] = outermost.get(branch.parent, branch)
            rules.setdefault(outermost[branch], {})
    for leaf in graph.leaves if rules else ():
        if (leaf.rule.stay or leaf.rule.exact) and (model := outermost.get(leaf.parent)):
            rules[model][leaf.path()[len(model.path()) :]] = Rule(leaf.rule.stay, leaf.rule.exact)
    for model, kept in rules.items():
        assert isinstance(model.kind, Edited)
        model.kind.remember(model.obj, model.path(), functions, kept)
