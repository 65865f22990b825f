"""What an optimizer's move must know of its model's: the parameters' paths, and their rules.

The model is what is held, weakly: a weak reference to a tensor would make `swap_tensors` fail.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from mldevices.adaptors.walk.collect import Graph
from mldevices.adaptors.walk.kinds import UNCONSTRAINED, Constraint
from mldevices.adaptors.walk.paths import Path


class _Move(NamedTuple):
    # Each function that was asked about the model, with the model's own path then.
    asked: list[tuple[Callable[[], Any], Path]]
    # The parameters that its last move could not cast or place, by their paths in it.
    constraints: dict[Path, Constraint]


_moves = WeakIdKeyDictionary()


def _reference(function: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _is_among(reference: Callable[[], Any], functions: Sequence[Any]) -> bool:
    return any(reference() is function for function in functions)


def remember(
    model: Any, path: Path, functions: Sequence[Any], constraints: dict[Path, Constraint]
) -> None:
    earlier = _moves.pop(model, _Move([], {})).asked
    asked = [pair for pair in earlier if not _is_among(pair[0], (None, *functions))]
    asked += [(_reference(function), path) for function in functions]
    if asked or constraints:
        _moves[model] = _Move(asked, constraints)


def known(functions: Sequence[Any]) -> dict[int, tuple[Path | None, Constraint]]:
    found = {}
    for model, (asked, constraints) in list(_moves.items()):
        starts = [path for reference, path in asked if _is_among(reference, functions)]
        if starts or constraints:
            for visit in Graph(model).leaves:
                path = visit.path()
                found[id(visit.obj)] = (
                    (*starts[-1], *path) if starts else None,
                    constraints.get(path, UNCONSTRAINED),
                )
    return found
