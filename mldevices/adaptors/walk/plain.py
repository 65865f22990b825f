"""The quick walk, which takes only plain trees and keeps no paths."""

from collections import OrderedDict
from itertools import chain, combinations
from typing import Any, NamedTuple
from weakref import getweakrefcount

from mldevices.adaptors.walk.containers import DICT_KEYS, PlainObject, Structure
from mldevices.adaptors.walk.kinds import A_DEVICE, ATOMS, Inert, Leaf
from mldevices.adaptors.walk.registry import Kinds

_LEVELS = range(64)
_DICT_KEYS = tuple(DICT_KEYS)
_blank, _assign = object.__new__, object.__setattr__
# Attributes that may record a place or a dtype in any form, text included.
DEVICE_ATTRIBUTES = frozenset(("device", "_device", "dtype", "_dtype"))
BUILT_IN = frozenset((dict, list, tuple))


class Tree(NamedTuple):
    # Each type's arrays, in the order in which they were met.
    arrays: dict[type, list[Any]]
    # By id, parents first.
    containers: dict[int, Any]
    # By id, the lists and tuples that hold only text and numbers.
    flat: dict[int, Any]
    # The ids of the `OrderedDict`s whose attributes hold nothing to move.
    states: set[int]
    # Whether some container has more than one parent.
    has_shared: bool
    kinds: Kinds


def gather(root: Any) -> Tree | None:
    """Look through `root` a level at a time. Return None if it is not plain."""
    arrays: dict[type, list[Any]] = {}
    containers: dict[int, Any] = {}
    flat: dict[int, Any] = {}
    level: list[Any] = [root]
    states: set[int] = set()
    kinds, has_shared = Kinds(), False
    for _ in _LEVELS:
        below: list[Any] = []
        for x in level:
            cls = type(x)
            if cls in arrays:
                arrays[cls].append(x)
                continue
            if cls is dict:
                for key in _DICT_KEYS:
                    if key in x:
                        return None
                values = x.values()
            elif cls is list or cls is tuple:
                if not x or (type(x[0]) in ATOMS and (id(x) in flat or is_flat(x))):
                    flat[id(x)] = x
                    continue
                values = x
            elif cls in ATOMS or type(kind := kinds[cls]) is Inert:
                continue
            elif isinstance(kind, Leaf):
                arrays[cls] = [x]
                continue
            elif getweakrefcount(x):  # One may be a finalizer.
                return None
            elif type(kind) is PlainObject:
                values = x.__dict__.values()
            elif type(kind) is not Structure:
                return None
            elif id(x) in containers:
                values = ()
            elif _is_state_dict(x):
                states.add(id(x))
                values = x.values()
            else:
                values = kind.split(x).children
            identity = id(x)
            if identity in containers:
                has_shared = True
            else:
                containers[identity] = x
                below += values
        if not below:
            return (
                None if kinds.fields else Tree(arrays, containers, flat, states, has_shared, kinds)
            )
        level = below
    return None


def _is_state_dict(x: Any) -> bool:
    """Return whether `x` is an `OrderedDict` whose attributes are only tables of numbers."""
    if type(x) is not OrderedDict:
        return False
    try:
        rows = chain.from_iterable(map(dict.values, vars(x).values()))
        cells = chain.from_iterable(map(dict.values, rows))
        return ATOMS.issuperset(map(type, cells))
    except TypeError:  # Something in them is no dict.
        return False


def is_flat(items: Any) -> bool:
    """Return whether a list or tuple, which is not empty, holds only text and numbers."""
    return ATOMS.issuperset(map(type, items))


def needs_general_move(tree: Tree) -> bool:
    """Return whether copying the tree's objects may take more than replacing their arrays."""
    if len(tree.kinds) == len(tree.arrays):  # There are only built-in containers.
        return False
    kinds = [kind for kind in tree.kinds.values() if isinstance(kind, Structure)]
    if kinds and A_DEVICE in tree.kinds.values():
        return True
    if any(a.is_related(b) for a, b in combinations(kinds, 2)):
        return True
    if kinds:
        for x in tree.containers.values():
            cls = type(x)
            if cls is OrderedDict:  # Its keys are not attributes.
                if not DEVICE_ATTRIBUTES.isdisjoint(vars(x)):
                    return True
            elif cls not in BUILT_IN:
                kind: Any = tree.kinds[cls]
                names = x.__dict__ if type(kind) is PlainObject else kind.split(x).keys
                if not DEVICE_ATTRIBUTES.isdisjoint(names):
                    return True
    return False


def can_copy_all(tree: Tree) -> bool:
    return not tree.has_shared and BUILT_IN.issuperset(map(type, tree.containers.values()))


def rebuild(root: Any, tree: Tree, results: dict[type, list[Any]], copy_all: bool) -> Any:
    """Copy each container that is above a changed array, or all of them.

    This meets the arrays in the reverse of the order in which `gather` did, so the last of
    the `results` is always the next one needed.
    """
    made = {key: x[:] for key, x in tree.flat.items()} if copy_all else {}
    kinds = tree.kinds
    for key, old in reversed(tree.containers.items()):
        cls = type(old)
        kind: Any = None if cls in BUILT_IN else kinds[cls]
        is_state = key in tree.states
        if cls is dict or is_state or type(kind) is PlainObject:
            new = dict(old.items()) if is_state else (old.__dict__ if kind else old).copy()
            slots: Any = reversed(new.items())
        else:
            new = list(kind.split(old).children if kind else old)
            slots = zip(range(len(new) - 1, -1, -1), reversed(new))
        changed = copy_all
        for slot, child in slots:
            if type(child) in results:
                result = results[type(child)].pop()
            else:
                result = made.get(id(child), child)
            if result is not child:
                new[slot] = result
                changed = True
        if not changed:
            continue
        if kind is None:
            made[key] = tuple(new) if cls is tuple else new
        elif is_state:
            made[key] = state = OrderedDict(new)
            vars(state).update(vars(old))
        elif type(kind) is PlainObject:
            made[key] = record = _blank(cls)
            _assign(record, "__dict__", new)
        else:
            made[key] = kind.remake(old, new)
    return results[type(root)].pop() if type(root) in results else made.get(id(root), root)
