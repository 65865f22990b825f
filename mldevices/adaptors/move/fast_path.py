"""The quick move, for plain trees of plain arrays.

It keeps no paths, so it declines whatever needs one (a warning, an error, a function of the
path) and whatever it can't prove plain. The general move then starts afresh, by the same routes.
"""

from collections.abc import Hashable, Iterable
from itertools import chain
from typing import Any

from mldevices.adaptors.arrays.kinds import Dense
from mldevices.adaptors.transfer import host, views
from mldevices.adaptors.transfer.gpu import pending
from mldevices.adaptors.transfer.mover import Mover, mover_for
from mldevices.adaptors.transfer.routes import find_route
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.kinds import LOADER, OPEN_FILE, InPlace
from mldevices.adaptors.walk.registry import kind_of
from mldevices.catalog import LIBRARIES
from mldevices.devices.hardware.places import NOWHERE, SIM
from mldevices.devices.values import Device
from mldevices.interrupts import raise_if_interrupt

DECLINED: Any = object()
_IDLE = object()
_ADVISED = frozenset((LOADER, OPEN_FILE))


def try_move(root: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    policy = dev.adaptor
    if policy.scalars or policy.strict or policy.copy or dev._target.asks_for_layout:
        return DECLINED
    if callable(policy.dtype) or callable(dev._place.detail) or policy.skip:
        return DECLINED
    results: dict[type, list[Any]] = {}
    try:
        tree = plain.gather(root)
        if tree is None:
            return root if _is_model_there(root, dev) else DECLINED
        if snapshot and not plain.can_copy_all(tree):
            return DECLINED
        if len(tree.kinds) > len(tree.arrays) and not _ADVISED.isdisjoint(tree.kinds.values()):
            return DECLINED
        for cls, xs in tree.arrays.items():
            kind = tree.kinds[cls]
            if not isinstance(kind, Dense):
                return DECLINED
            moved = _transfer(kind, xs, dev, snapshot, tree)
            if moved is None:
                return DECLINED
            if moved is not xs:
                results[cls] = moved
        if not (results or snapshot):
            return root
        pending.finish()
        return plain.rebuild(root, tree, results, snapshot)
    except Exception as error:
        raise_if_interrupt(error)
        return DECLINED
    finally:
        if pending.thread.started:
            pending.abandon()
        for arrived in results.values():  # After Ctrl-C, a traceback must not keep them.
            arrived.clear()


def _is_model_there(root: Any, dev: Device) -> bool:
    kind = kind_of(type(root))
    if not isinstance(kind, InPlace) or dev.adaptor.library not in (None, kind.library):
        return False
    arrays = None if dev.adaptor.dtype else kind.plain_arrays(root)
    return arrays is not None and mover_for(str(kind.library)).resides(arrays, dev._target)


def _merged(xs: list[Any], some: Iterable[Any], results: Iterable[Any]) -> list[Any]:
    return list(map(dict(zip(map(id, some), results)).get, map(id, xs), xs))


def _transfer(
    kind: Dense, xs: list[Any], dev: Device, copy: bool, tree: plain.Tree
) -> list[Any] | None:
    """Return the result for each of `xs`; `xs` itself if none changes; None to decline."""
    mover, target = kind.mover, dev._target
    copy = copy and not mover.immutable
    as_they_are = not (copy or dev.adaptor.dtype) and target.library in (None, mover.name)
    if as_they_are and mover.resides(xs, target):
        return xs
    if tree.has_shared or plain.needs_general_move(tree) or not kind.are_plain(xs):
        return None
    if as_they_are and (carried := mover.carry(xs, target)):
        return carried
    work = []
    for key, group in mover.groups(xs).items():
        route = dev._hints.routes.get((mover, key, copy)) or _route(mover, key, group[0], dev, copy)
        if route is _IDLE:
            continue
        shares = views.of(mover).may_overlap(group)
        if route is None or (shares and any(kind.refine(x) is not kind for x in group)):
            return None
        work.append((route, list({id(x): x for x in group}.values())))
    if not work:
        return xs
    sent = [route.run(group) for route, group in work]
    return _merged(xs, chain.from_iterable(job[1] for job in work), chain.from_iterable(sent))


def _route(mover: Mover, key: Hashable, x: Any, dev: Device, copy: bool) -> Any:
    """Return the route for a group, `_IDLE`, or None to decline."""
    policy = dev.adaptor.dtype
    route = find_route(mover, x, dev._target, policy, copy)
    if route.result is None or route.narrows_floats:
        return None
    if route.dtype == "raw" and policy and host.has_lost_its_type(x.dtype):
        return None
    found = _IDLE if route.idle else route
    # What JAX, a plug-in or the simulated GPU holds can change, as can whether NumPy has bfloat16.
    standard = host.STANDARD.issuperset((route.dtype, route.result)) or (
        mover is route.dst and route.dtype != "raw"
    )
    routes_cacheable = (
        mover.routes_cacheable and route.dst.name in LIBRARIES and not route.dst.immutable
    )
    routes_cacheable = routes_cacheable and dev._place not in (SIM, NOWHERE)
    if standard and routes_cacheable and route.result == route.wanted:
        dev._hints.routes[mover, key, copy] = found
    return found
