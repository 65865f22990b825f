"""The quick walk, which takes only plain trees and keeps no paths."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import chain, combinations
from operator import attrgetter, countOf, is_not
from typing import Any, NamedTuple
from weakref import getweakrefcount

from mldevices.adaptors.walk.containers import DICT_KEYS, Record, Structure
from mldevices.adaptors.walk.kinds import A_DEVICE, ATOMS, Inert, Leaf
from mldevices.adaptors.walk.paths import Path
from mldevices.adaptors.walk.registry import REGISTERED, Kinds

_LEVELS = range(64)
_FEW = 8
_MANY = 16
_ATTRIBUTES = attrgetter("__dict__")
_DICT_KEYS = tuple(DICT_KEYS)
_blank, _assign = object.__new__, object.__setattr__
# Attributes that may record a place or a dtype in any form, text included.
RECORD_NAMES = frozenset(("device", "_device", "dtype", "_dtype"))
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


def holds_only(root: Any, cls: type, test: Callable[[Any], bool]) -> bool:
    """Return whether `root` is a few plain containers of arrays that are `cls` and pass `test`.

    This first look is for small batches, where even the records of `gather` count.
    """
    if cls in REGISTERED:
        return False
    groups: list[Any] = [root if type(root) is dict else (root,)]
    found = False
    for children in groups:
        if type(children) is dict:
            for key in _DICT_KEYS:
                if key in children:
                    return False
            children = children.values()
        for x in children:
            if (kind := type(x)) is cls:
                if not test(x):
                    return False
                found = True
            elif kind in BUILT_IN:
                if len(groups) > _FEW:
                    return False
                if kind is dict or (x and not (type(x[0]) in ATOMS and is_flat(x))):
                    groups.append(x)
            elif kind not in ATOMS:
                return False
    return found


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
        if len(level) > _MANY and _take_all(level, kinds, arrays, containers, below):
            level = []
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
            elif type(kind) is Record:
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
            if (identity := id(x)) in containers:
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


def _take_all(
    level: list[Any],
    kinds: Kinds,
    arrays: dict[type, list[Any]],
    containers: dict[int, Any],
    below: list[Any],
) -> bool:
    """Take a level in bulk, if it is all arrays of one type or all new records of one type."""
    cls = type(level[0])
    kind = None if cls in BUILT_IN or cls in ATOMS else kinds[cls]
    if not (isinstance(kind, Leaf) or type(kind) is Record) or countOf(map(type, level), cls) < len(
        level
    ):
        return False
    if isinstance(kind, Leaf):
        arrays.setdefault(cls, []).extend(level)
        return True
    new = dict(zip(map(id, level), level))
    if (
        len(new) < len(level)
        or not containers.keys().isdisjoint(new.keys())
        or any(map(getweakrefcount, level))
    ):
        return False
    containers.update(new)
    below += chain.from_iterable(map(dict.values, map(_ATTRIBUTES, level)))
    return True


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


def paths(root: Any, tree: Tree) -> list[tuple[Path, Any]] | None:
    """Return each array with its path, in the general walk's order, if only keys lead to them."""
    plain = all(type(x) in BUILT_IN or id(x) in tree.states for x in tree.containers.values())
    found: list[tuple[Path, Any]] = []
    if plain and not tree.has_shared:
        _add_paths([((), root)], tree, found)
        if len({id(x) for _, x in found}) == len(found):
            return found
    return None


def _add_paths(children: Any, tree: Tree, found: list[tuple[Path, Any]]) -> None:
    for pair in children:
        path, x = pair
        if type(x) in tree.arrays:
            found.append(pair)
        elif id(x) in tree.containers:
            items = x.items() if isinstance(x, dict) else enumerate(x)
            _add_paths([((*path, key), child) for key, child in items], tree, found)


def is_flat(items: Any) -> bool:
    """Return whether a list or tuple, which is not empty, holds only text and numbers."""
    if type(items[0]) is str:
        try:
            # Nothing starts past the end, so this only checks that each item is text. It is
            # several times faster than asking each for its type.
            return not "".startswith(tuple(items), 1)
        except TypeError:
            pass
    return ATOMS.issuperset(map(type, items))


def needs_care(tree: Tree) -> bool:
    """Return whether copying the tree's objects may take more than replacing their arrays."""
    if len(tree.kinds) == len(tree.arrays):  # There are only built-in containers.
        return False
    kinds = [kind for kind in tree.kinds.values() if isinstance(kind, Structure)]
    if kinds and A_DEVICE in tree.kinds.values():
        return True
    if any(a.is_related(b) for a, b in combinations(kinds, 2)):
        return True
    for x in tree.containers.values() if kinds else ():
        if (cls := type(x)) is OrderedDict:  # Its keys are not attributes.
            if not RECORD_NAMES.isdisjoint(vars(x)):
                return True
        elif cls not in BUILT_IN:
            kind: Any = tree.kinds[cls]
            names = x.__dict__ if type(kind) is Record else kind.split(x).keys
            if not RECORD_NAMES.isdisjoint(names):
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
        if (cls is dict or is_state) and len(old) > _MANY and (row := _last_row(old, results)):
            if copy_all or any(map(is_not, row, old.values())):
                made[key] = cls(zip(old, row))
                if is_state:
                    vars(made[key]).update(vars(old))
            continue
        if cls is dict or is_state or type(kind) is Record:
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
        elif type(kind) is Record:
            made[key] = record = _blank(cls)
            _assign(record, "__dict__", new)
        else:
            made[key] = kind.remake(old, new)
    return results[type(root)].pop() if type(root) in results else made.get(id(root), root)


def _last_row(old: dict[Any, Any], results: dict[type, list[Any]]) -> list[Any] | None:
    """Take the results for a dict whose values are all arrays of one type."""
    cls = type(next(iter(old.values())))
    if cls not in results or countOf(map(type, dict.values(old)), cls) < len(old):
        return None
    row = results[cls][-len(old) :]
    del results[cls][-len(old) :]
    return row
