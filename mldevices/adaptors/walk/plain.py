"""The fast path's walk, which keeps no paths.

It takes dicts, lists and tuples, and the classes whose kind is exactly `PlainObject` or
`Structure`, such as dataclasses, named tuples and `OrderedDict`.
"""

from collections import OrderedDict
from collections.abc import Collection
from itertools import chain, combinations
from operator import is_not
from typing import Any, NamedTuple, cast
from weakref import getweakrefcount

from mldevices.adaptors.walk.containers import PlainObject, Structure, special_key
from mldevices.adaptors.walk.kinds import A_DEVICE, ATOMS, Inert, Leaf
from mldevices.adaptors.walk.registry import Kinds

_MAX_DEPTH = 64
# Attributes that may record a place or a dtype in any form, text included.
DEVICE_ATTRIBUTES = frozenset(("device", "_device", "dtype", "_dtype"))
BUILT_IN = frozenset((dict, list, tuple))


class Tree(NamedTuple):
    # By type.
    arrays: dict[type, list[Any]]
    # By id, parents first: each container, and those of its children that may be or hold arrays.
    containers: dict[int, tuple[Any, Collection[Any]]]
    # Whether one that has such children has more than one parent.
    has_shared: bool
    kinds: Kinds


def gather(root: Any) -> Tree | None:
    """Look through `root` a level at a time. Return None if it is not plain."""
    arrays: dict[type, list[Any]] = {}
    containers: dict[int, tuple[Any, Collection[Any]]] = {}
    kinds, has_shared = Kinds(), False
    level = [root]
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        for x in level:
            cls = type(x)
            if cls in arrays:
                arrays[cls].append(x)
                continue
            if cls in ATOMS:
                continue
            if id(x) in containers:
                has_shared = has_shared or bool(containers[id(x)][1])
                continue
            children: Collection[Any]
            if cls is dict:
                if special_key(x):
                    return None
                children = x.values()
            elif cls is list or cls is tuple:
                is_flat = not x or (type(x[0]) in ATOMS and ATOMS.issuperset(map(type, x)))
                children = () if is_flat else x
            else:
                kind = kinds[cls]
                if type(kind) is PlainObject:
                    children = x.__dict__.values()
                elif type(kind) is Inert:
                    continue
                elif isinstance(kind, Leaf):
                    arrays[cls] = [x]
                    continue
                elif type(kind) is Structure:
                    children = x.values() if _is_state_dict(x) else kind.split(x).children
                else:
                    return None
                if getweakrefcount(x):  # One may be a finalizer.
                    return None
            containers[id(x)] = x, children
            below += children
        if not below:
            return None if kinds.fields else Tree(arrays, containers, has_shared, kinds)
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


def needs_general_move(tree: Tree) -> bool:
    """Return whether copying the tree may take more than replacing its arrays."""
    if tree.has_shared:
        return True
    if len(tree.kinds) == len(tree.arrays):  # There are only built-in containers.
        return False
    structures = [kind for kind in tree.kinds.values() if isinstance(kind, Structure)]
    if not structures:
        return False
    if A_DEVICE in tree.kinds.values():
        return True
    if any(a.is_related(b) for a, b in combinations(structures, 2)):
        return True
    for x, _ in tree.containers.values():
        if type(x) not in BUILT_IN:
            kind = cast(Structure, tree.kinds[type(x)])
            by_dict = type(kind) is PlainObject or type(x) is OrderedDict
            if not DEVICE_ATTRIBUTES.isdisjoint(x.__dict__ if by_dict else kind.split(x).keys):
                return True
    return False


def can_copy_all(tree: Tree) -> bool:
    return not tree.has_shared and all(type(x) in BUILT_IN for x, _ in tree.containers.values())


def rebuild(root: Any, tree: Tree, made: dict[int, Any], copy_all: bool) -> Any:
    """Copy each container that is above an array in `made`, or all of them."""
    for key, (old, children) in reversed(tree.containers.items()):
        new = list(map(made.get, map(id, children), children))
        if not (copy_all or any(map(is_not, new, children))):
            continue
        cls = type(old)
        if cls is dict:
            made[key] = dict(zip(old, new))
        elif cls is list or cls is tuple:
            made[key] = cls(new or old)
        elif type(tree.kinds[cls]) is PlainObject:
            made[key] = object.__new__(cls)
            object.__setattr__(made[key], "__dict__", dict(zip(old.__dict__, new)))
        elif cls is OrderedDict and len(new) == len(old):  # Its attributes were not entered.
            made[key] = OrderedDict(zip(old, new))
            vars(made[key]).update(vars(old))
        else:
            made[key] = cast(Structure, tree.kinds[cls]).remake(old, new)
    return made.get(id(root), root)
