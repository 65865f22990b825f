"""The fast path: plain trees of dense arrays, under the commonest options.

It keeps no paths, so it declines whatever needs one, such as a warning, and whatever it can't
prove plain. The general path then starts afresh, and uses the same routes.
"""

import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

from mldevices.adaptors.arrays.kinds import Dense
from mldevices.adaptors.transfer import host, views
from mldevices.adaptors.transfer.gpu import packing, pending
from mldevices.adaptors.transfer.mover import Carrier, Mover, mover_for
from mldevices.adaptors.transfer.routes import Route, find_route
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.kinds import InPlace, Kind
from mldevices.adaptors.walk.registry import kind_of
from mldevices.catalog import LIBRARIES
from mldevices.devices.options import options_of
from mldevices.devices.values import Device

DECLINED: Any = object()
# Any other option sends a move down the general path. `walk.plain` lists the containers.
OPTIONS = frozenset(("dtype", "library", "non_blocking"))

# By mover, key of `Mover.groups`, and whether to copy.
Routes = dict[tuple[Mover, Hashable, bool], Route]
Carriers = dict[Kind, Carrier | None]
# What has been found for a device so far. One that is not accepted has None for its routes.
Known = tuple[weakref.ref[Device], Routes | None, Carriers]
# By the id of each live device.
_devices: dict[int, Known] = {}


def accepts(dev: Device) -> bool:
    """Return whether a move to `dev` treats each array by its dtype and place alone."""
    has_function = callable(dev.adaptor.dtype) or callable(dev._place.detail)
    return OPTIONS.issuperset(options_of(dev.adaptor)) and not has_function


def try_move(root: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    _, routes, carriers = _devices.get(id(dev)) or _remember(dev)
    if routes is None:
        return DECLINED
    tree = plain.gather(root)
    if tree is None:
        return root if _is_model_there(root, dev) else DECLINED
    if snapshot and not plain.can_copy_all(tree):
        return DECLINED

    moved: dict[int, Any] = {}  # By the id of each array that changes.
    try:
        for cls, xs in tree.arrays.items():
            kind = tree.kinds[cls]
            if len(xs) < packing.FEWEST and not snapshot:
                carry = carriers[kind] if kind in carriers else _find_carrier(kind, dev, carriers)
                if carry and not plain.needs_general_move(tree) and carry(xs, moved):
                    continue
            if not (
                isinstance(kind, Dense) and _transfer(kind, xs, tree, dev, routes, snapshot, moved)
            ):
                pending.abandon()
                return DECLINED
        if not (moved or snapshot):
            return root
        pending.finish()
        return plain.rebuild(root, tree, moved, snapshot)
    except BaseException:
        pending.abandon()
        moved.clear()  # A traceback must not keep the device's memory.
        raise


def _remember(dev: Device) -> Known:
    usable = accepts(dev) and not dev._target.asks_for_layout
    reference = weakref.ref(dev, partial(_devices.pop, id(dev)))
    _devices[id(dev)] = reference, {} if usable else None, {}
    return _devices[id(dev)]


def _find_carrier(kind: Kind, dev: Device, carriers: Carriers) -> Carrier | None:
    if not isinstance(kind, Dense):
        return None
    mover = kind.mover
    carriers[kind] = mover.carrier(dev._target) if _changes_only_place(dev, mover) else None
    return carriers[kind]


def _changes_only_place(dev: Device, mover: Mover) -> bool:
    return not dev.adaptor.dtype and dev.adaptor.library in (None, mover.name)


def _is_model_there(root: Any, dev: Device) -> bool:
    kind = kind_of(type(root))
    if not isinstance(kind, InPlace) or dev.adaptor.library not in (None, kind.library):
        return False
    arrays = None if dev.adaptor.dtype else kind.plain_arrays(root)
    if arrays is None or not mover_for(str(kind.library)).resides(arrays, dev._target):
        return False
    import mldevices.adaptors.move.history as history  # Plain batches never need it loaded.

    return not (history.parkings or history.moved_early.may_have(arrays))


def _transfer(
    kind: Dense,
    xs: list[Any],
    tree: plain.Tree,
    dev: Device,
    routes: Routes,
    copy: bool,
    moved: dict[int, Any],
) -> bool:
    """Add the results for arrays of one type to `moved`. Return False to decline."""
    mover, target = kind.mover, dev._target
    copy = copy and not mover.immutable
    if not copy and _changes_only_place(dev, mover) and mover.resides(xs, target):
        return True
    if plain.needs_general_move(tree) or not kind.are_plain(xs):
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
