"""The fast path: plain trees of dense arrays, under the commonest options.

It takes dicts, lists and tuples, and the classes whose kind is exactly `PlainObject` or
`Structure`, such as dataclasses, named tuples and `OrderedDict`.

It keeps no paths, so it declines whatever needs one, such as a warning, and whatever it can't
prove plain. The transaction then starts afresh, and uses the same routes.
"""

import weakref
from collections import OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import partial
from gc import is_tracked
from itertools import chain, combinations
from typing import Any
from weakref import getweakrefcount

from mldevices.adaptors.arrays import Dense
from mldevices.adaptors.transfer import gpu, host, pending, views
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.transfer.routes import Route, find_route
from mldevices.adaptors.walk import registry
from mldevices.adaptors.walk.containers import (
    BUILT_IN,
    DEVICE_ATTRIBUTES,
    MUTABLE,
    PlainObject,
    Structure,
)
from mldevices.adaptors.walk.kinds import A_DEVICE, ATOMS, Inert, Kind, Leaf
from mldevices.catalog import LIBRARIES, OPTIMIZER_KEY
from mldevices.devices.options import options_of
from mldevices.devices.values import Device

_MAX_DEPTH = 64
_new_object, _set_attribute = object.__new__, object.__setattr__


@dataclass(slots=True)
class Tree:
    # By type.
    arrays: dict[type, list[Any]]
    # By id, parents first.
    containers: dict[int, Any]
    # By id, the lists and tuples that hold only text and numbers.
    flat: dict[int, Any]
    # Whether one of `containers` has more than one parent.
    has_shared: bool
    # The same for the lists in `flat`.
    shares_list: bool
    # Of all the types that aren't built in.
    kinds: dict[type, Kind]


def gather(root: Any) -> Tree | None:
    """Look through `root` a level at a time. Return None if it is not plain."""
    arrays: dict[type, list[Any]] = {}
    containers: dict[int, Any] = {}
    flat: dict[int, Any] = {}
    kinds: dict[type, Kind] = {}  # To make a `registry.Kinds` would slow a small batch.
    own_arrays, has_shared, shares_list = registry.own_arrays, False, False
    # Types come in runs. These are the latest array's, the latest object's, and that array's list.
    array_type: type | None = None
    object_type: type | None = None
    alike: list[Any] = []
    level, depth = [root], 0
    while level:
        below: list[Any] = []
        for x in level:
            cls = type(x)
            if cls is array_type:
                alike.append(x)
                continue
            if cls is object_type and not getweakrefcount(x):
                children = x.__dict__.values()
            elif cls is dict:
                if OPTIMIZER_KEY in x:
                    return None
                children = x.values()
            elif cls is list or cls is tuple:
                if not x or type(x[0]) in ATOMS:
                    key = id(x)
                    if key in flat:
                        shares_list = shares_list or cls is list
                        continue
                    if ATOMS.issuperset(map(type, x)):
                        flat[key] = x
                        continue
                children = x
            elif cls in own_arrays:
                if cls not in arrays:
                    arrays[cls], kinds[cls] = [], own_arrays[cls]
                array_type, alike = cls, arrays[cls]
                alike.append(x)
                continue
            elif cls in ATOMS:
                continue
            else:
                if cls not in kinds:
                    verdict = registry.verdict_on(cls)
                    if any(verdict.fields) or verdict.is_loader:
                        return None
                    kinds[cls] = verdict.kind
                kind = kinds[cls]
                if type(kind) is PlainObject:
                    object_type, children = cls, x.__dict__.values()
                elif isinstance(kind, Leaf):
                    array_type, alike = cls, arrays.setdefault(cls, [])
                    alike.append(x)
                    continue
                elif type(kind) is Inert:
                    if kind.advice or (kind.is_searched and is_tracked(x)):
                        return None
                    continue
                elif type(kind) is not Structure:
                    return None
                else:
                    children = () if id(x) in containers else _children(x, kind)
                if getweakrefcount(x):  # One may be a finalizer.
                    return None
            key = id(x)
            if key in containers:
                has_shared = True
            else:
                containers[key] = x
                below += children
        level, depth = below, depth + 1
        if depth > _MAX_DEPTH:
            return None
    return Tree(arrays, containers, flat, has_shared, shares_list, kinds)


def _children(x: Any, kind: Structure) -> Collection[Any]:
    return x.values() if _is_state_dict(x) else kind.split(x).children


def _is_state_dict(x: Any) -> bool:
    """Return whether `x` is an `OrderedDict` whose attributes are only tables of numbers."""
    if type(x) is not OrderedDict:
        return False
    try:
        rows = chain.from_iterable(map(dict.values, vars(x).values()))
        return ATOMS.issuperset(map(type, chain.from_iterable(map(dict.values, rows))))
    except TypeError:  # Something in them is no dict.
        return False


def needs_transaction(tree: Tree) -> bool:
    """Return whether copying the tree may take more than replacing its arrays."""
    if tree.has_shared:
        return True
    if len(tree.kinds) == len(tree.arrays):  # There are only built-in containers.
        return False
    structures = [kind for kind in tree.kinds.values() if isinstance(kind, Structure)]
    if not structures:
        return False
    if tree.shares_list or A_DEVICE in tree.kinds.values():
        return True
    if len(tree.arrays) > 1 and any(kind.keeps_numpy for kind in structures):
        return True
    if any(a.is_related(b) for a, b in combinations(structures, 2)):
        return True
    for x in tree.containers.values():
        if type(x) not in BUILT_IN:
            kind: Any = tree.kinds[type(x)]
            by_dict = type(kind) is PlainObject or type(x) is OrderedDict
            if not DEVICE_ATTRIBUTES.isdisjoint(x.__dict__ if by_dict else kind.split(x).keys):
                return True
    return False


def can_copy_all(tree: Tree) -> bool:
    return not tree.has_shared and BUILT_IN.issuperset(map(type, tree.containers.values()))


def rebuild(root: object, tree: Tree, made: dict[int, Any], copy_all: bool) -> Any:
    """Copy each container that is above an array in `made`, which is by id; or all of them."""
    if copy_all:
        made.update((key, x[:]) for key, x in tree.flat.items())
    for key, old in reversed(tree.containers.items()):
        cls = type(old)
        kind: Any = None if cls in BUILT_IN else tree.kinds[cls]
        if cls is dict or type(kind) is PlainObject:
            new = (old.__dict__ if kind else old).copy()
            items = new.items()
        else:
            new = list(_children(old, kind) if kind else old)
            items = enumerate(new)
        changed = copy_all
        for slot, child in items:
            result = made.get(id(child), child)
            if result is not child:
                new[slot] = result
                changed = True
        if not changed:
            continue
        if kind is None:
            made[key] = tuple(new) if cls is tuple else new
        elif type(kind) is PlainObject:
            if not MUTABLE.isdisjoint(map(type, new.values())):
                new = {name: _unshared(x, tree) for name, x in new.items()}
            made[key] = _new_object(cls)
            _set_attribute(made[key], "__dict__", new)
        elif cls is OrderedDict and len(new) == len(old):  # Its attributes were not entered.
            made[key] = OrderedDict(zip(old, new))
            vars(made[key]).update(vars(old))
        else:
            parts = kind.split(old)
            for i in kind.own_attributes(parts):
                new[i] = _unshared(new[i], tree)
            made[key] = kind.create(old, parts, new[: parts.fixed])
            kind.fill(made[key], old, parts, new)
    return made.get(id(root), root)


def _unshared(x: Any, tree: Tree) -> Any:
    """Return a copy of a list, set or dict, and of those in it."""
    if type(x) not in MUTABLE:
        return x
    if type(x) is set or id(x) in tree.flat:
        return x.copy()
    if type(x) is dict:
        return {key: _unshared(value, tree) for key, value in x.items()}
    return [_unshared(value, tree) for value in x]


DECLINED: Any = object()
# Any other option is for the transaction.
OPTIONS = frozenset(("dtype", "library", "non_blocking"))

# By mover, key of `Mover.groups`, and whether to copy.
Routes = dict[tuple[Mover, Hashable, bool], Route]
# By the id of each live device: the routes found so far, or None if it is not accepted.
_devices: dict[int, tuple[weakref.ref[Device], Routes | None]] = {}


def accepts(dev: Device) -> bool:
    """Return whether a move to `dev` treats each array by its dtype and place alone."""
    has_function = callable(dev.adaptor.dtype) or callable(dev._place.detail)
    return OPTIONS.issuperset(options_of(dev.adaptor)) and not has_function


def try_move(root: object, dev: Device, snapshot: bool = False) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    _, routes = _devices.get(id(dev)) or _remember(dev)
    if routes is None:
        return DECLINED
    tree = gather(root)
    if tree is None:
        return DECLINED
    if snapshot and not can_copy_all(tree):
        return DECLINED

    moved: dict[int, Any] = {}  # By the id of each array that changes.
    target, policy = dev._target, dev.adaptor.dtype
    try:
        for cls, xs in tree.arrays.items():
            kind, sent = tree.kinds[cls], None
            if not isinstance(kind, Dense):
                return _decline()
            if len(xs) < gpu.FEWEST and not (snapshot or needs_transaction(tree)):
                sent = kind.mover.send_batch(xs, target, policy)
            if sent:
                moved.update(zip(map(id, xs), sent))
            elif not _send_by_routes(kind, xs, tree, dev, routes, snapshot, moved):
                return _decline()
        if not (moved or snapshot):
            return root
        pending.finish()
        return rebuild(root, tree, moved, snapshot)
    except BaseException:
        pending.abandon()
        moved.clear()  # A traceback must not keep the device's memory.
        raise


def _decline() -> object:
    pending.abandon()
    return DECLINED


def _remember(dev: Device) -> tuple[object, Routes | None]:
    usable = accepts(dev) and not dev._target.asks_for_layout
    reference = weakref.ref(dev, partial(_devices.pop, id(dev)))
    _devices[id(dev)] = reference, {} if usable else None
    return _devices[id(dev)]


def _send_by_routes(
    kind: Dense,
    xs: list[Any],
    tree: Tree,
    dev: Device,
    routes: Routes,
    copy: bool,
    moved: dict[int, Any],
) -> bool:
    """Add the results for arrays of one type to `moved`. Return False to decline."""
    mover, target = kind.mover, dev._target
    copy = copy and not mover.immutable
    changes_only_place = not (copy or dev.adaptor.dtype) and target.library in (None, mover.name)
    if changes_only_place and mover.resides(xs, target):
        return True
    if needs_transaction(tree) or not kind.are_plain(xs):
        return False

    work = []
    for key, group in mover.groups(xs).items():
        route = routes.get((mover, key, copy))
        if route is None:
            route = find_route(mover, group[0], target, dev.adaptor.dtype, copy)
            if _needs_a_path(route, group[0], dev):
                return False
            if _may_cache(route):
                routes[mover, key, copy] = route
        if route.idle:
            continue
        overlap = views.of(mover).may_overlap(group)
        if overlap:
            if any(kind.refine(x) is not kind for x in group):
                return False
            group = list({id(x): x for x in group}.values())
        work.append((route, group, overlap))
    for route, group, overlap in work:
        moved.update(zip(map(id, group), route.run(group) if overlap else route.send(group)))
    return True


def _needs_a_path(route: Route, x: Any, dev: Device) -> bool:
    """Return whether the arrays become a `RawArray`, or the user is to be warned of them."""
    if route.result is None or route.narrows_floats:
        return True
    return route.dtype == "raw" and bool(dev.adaptor.dtype) and host.has_lost_its_type(x.dtype)


def _may_cache(route: Route) -> bool:
    """JAX's settings, a plug-in and an import of ml_dtypes can each change what a place holds."""
    src, dst = route.src, route.dst
    if not src.routes_cacheable or dst.name not in LIBRARIES or dst.immutable:
        return False
    if route.target.place.backend in ("plugin", "unknown") or route.result != route.wanted:
        return False
    return host.STANDARD.issuperset((route.dtype, route.result)) or (
        src is dst and route.dtype != "raw"
    )
