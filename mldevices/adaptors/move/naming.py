"""The names that patterns are given: those of the walk, those of ties, and those remembered."""

from collections.abc import Hashable

from mldevices.adaptors.arrays.kinds import dense_parts
from mldevices.adaptors.move import history
from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.names import Names
from mldevices.errors import warn


def names_in(graph: Graph) -> Names:
    names, models = Names(graph), history.outermost_models(graph)
    for visit in history.orphans(graph):
        names[visit] = history.names.get(visit.obj) or names[visit]

    # A state dict has two tensors where its model has one that is tied. Each gets both names.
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


def remember(graph: Graph, names: Names) -> None:
    """Note the names in each model, for an optimizer that is moved on its own."""
    for model, leaves in history.outermost_models(graph).items():
        for leaf in leaves:
            history.names.put(leaf.obj, model.obj, names[leaf])


def warn_if_nameless(graph: Graph, names: Names) -> None:
    for visit in history.orphans(graph):
        if not names[visit]:
            return warn(
                f"{visit.name()} has no name, so no pattern matches it. Pipe the optimizer with "
                "its model or after it, or build it from model.named_parameters()."
            )
