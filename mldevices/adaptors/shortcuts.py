"""A few small arrays on the host, converted in the one pass that also copies their containers.

Sorting arrays into bulk transfers costs more than it saves there. The quick move notes on the
device how each type and dtype was converted, and later moves look that up.
"""

from typing import Any

from mldevices.adaptors.walk.containers import DICT_KEYS
from mldevices.adaptors.walk.kinds import ATOMS
from mldevices.adaptors.walk.plain import is_flat
from mldevices.adaptors.walk.registry import REGISTERED
from mldevices.errors import raise_if_interrupt

_FEW = 24
Steps = dict[type, dict[Any, Any]]


def convert(root: Any, steps: Steps) -> Any:
    """Return `root` converted, or None if it is large, shares memory or has what `steps` lacks."""
    if REGISTERED and not REGISTERED.keys().isdisjoint(steps):
        return None
    try:
        if type(root) in steps:
            return steps[type(root)][root.dtype](root, set())
        return _container(root, steps, set())
    except LookupError:
        return None
    except RuntimeError as error:  # A tensor with no storage, say.
        raise_if_interrupt(error)
        return None


def _container(x: Any, steps: Steps, seen: set[int]) -> Any:
    """`seen` has the addresses of the containers and the memory met so far."""
    items: Any
    if (cls := type(x)) is dict:
        for key in DICT_KEYS:
            if key in x:
                raise LookupError
        items = x.items()
    elif cls is not list and cls is not tuple:
        raise LookupError
    elif not x or (type(x[0]) in ATOMS and is_flat(x)):
        return x
    else:
        items = enumerate(x)
    if id(x) in seen or len(seen) + len(x) > _FEW:
        raise LookupError
    seen.add(id(x))
    new: Any = None
    for slot, child in items:
        if (kind := type(child)) in steps:
            result = steps[kind][child.dtype](child, seen)
        else:
            result = child if kind in ATOMS else _container(child, steps, seen)
        if result is not child:
            if new is None:
                new = x.copy() if cls is dict else list(x)
            new[slot] = result
    return x if new is None else tuple(new) if cls is tuple else new
