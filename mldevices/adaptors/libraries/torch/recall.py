"""The paths that the user's functions know a model's parameters by, for its optimizer's move.

The model is what is held, weakly: a weak reference to a tensor would make `swap_tensors` fail.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from mldevices.adaptors.walk.collect import Graph
from mldevices.adaptors.walk.paths import Path

# For each model: each function that was asked about it, with the model's own path.
_asked = WeakIdKeyDictionary()


def _reference(function: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: function


def _is_among(reference: Callable[[], Any], functions: Sequence[Any]) -> bool:
    return any(reference() is function for function in functions)


def remember(model: Any, path: Path, functions: Sequence[Any]) -> None:
    earlier = [pair for pair in _asked.pop(model, ()) if not _is_among(pair[0], (None, *functions))]
    _asked[model] = earlier + [(_reference(function), path) for function in functions]


def paths(functions: Sequence[Any]) -> dict[int, Path]:
    found = {}
    for model, pairs in list(_asked.items()):
        starts = [path for reference, path in pairs if _is_among(reference, functions)]
        for visit in Graph(model).leaves if starts else ():
            found[id(visit.obj)] = (*starts[-1], *visit.path())
    return found
