"""The quick move, for plain trees of plain arrays.

It keeps no paths, so it declines whatever needs one (a warning, an error, most functions of the
path) and whatever it can't prove plain. The general move then starts afresh, by the same routes.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from itertools import chain
from typing import Any

from mldevices.adaptors.arrays.plan import Dense
from mldevices.adaptors.transfer import host, pending, views
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.transfer.routes import Route, find_route
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.kinds import LOADER, OPEN_FILE, Edited
from mldevices.adaptors.walk.registry import kind_of
from mldevices.catalog import LIBRARIES
from mldevices.devices.hardware.places import HOST, NOWHERE, SIM
from mldevices.devices.values import Device
from mldevices.errors import raise_if_interrupt

DECLINED: Any = object()
_IDLE = object()
_ADVISED = frozenset((LOADER, OPEN_FILE))


def move(root: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    policy = dev.adaptor
    if policy.scalars or policy.strict or policy.copy or dev._target.is_particular:
        return DECLINED
    if callable(policy.dtype) or callable(dev._place.detail) or (snapshot and policy.skip):
        return DECLINED
    results: dict[type, list[Any]] = {}
    try:
        if (tree := plain.gather(root)) is None:
            return DECLINED if policy.skip else _move_model(root, dev)
        if snapshot and not plain.can_copy_all(tree):
            return DECLINED
        if len(tree.kinds) > len(tree.arrays) and not _ADVISED.isdisjoint(tree.kinds.values()):
            return DECLINED
        if (skipped := _skipped(root, tree, policy.skip) if policy.skip else ()) is None:
            return DECLINED
        for cls, xs in tree.arrays.items():
            kind = tree.kinds[cls]
            wanted = [x for x in xs if id(x) not in skipped] if skipped else xs
            if not isinstance(kind, Dense):
                return DECLINED
            if (moved := wanted and _transfer(kind, wanted, dev, snapshot, tree)) is None:
                return DECLINED
            if moved is not wanted:
                results[cls] = _merged(xs, wanted, moved) if skipped else moved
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


def _move_model(root: Any, dev: Device) -> Any:
    kind = kind_of(type(root))
    moved = isinstance(kind, Edited) and kind.move_directly(root, dev, partial(move, dev=dev))
    return root if moved else DECLINED


def _skipped(root: Any, tree: plain.Tree, skip: Callable[..., Any]) -> set[int] | None:
    """Return the ids of the arrays that the user's function leaves out; None to decline."""
    for cls, xs in tree.arrays.items():
        if not isinstance(kind := tree.kinds[cls], Dense) or not kind.are_plain(xs):
            return None
        if hasattr(xs[0].dtype, "hasobject") and any(x.dtype.hasobject for x in xs):
            return None
    found = plain.paths(root, tree)
    return None if found is None else {id(x) for path, x in found if skip(path, x)}


def _merged(xs: list[Any], some: Iterable[Any], results: Iterable[Any]) -> list[Any]:
    return list(map(dict(zip(map(id, some), results)).get, map(id, xs), xs))


def _transfer(
    kind: Dense, xs: list[Any], dev: Device, copy: bool, tree: plain.Tree
) -> list[Any] | None:
    """Return the result for each of `xs`; `xs` itself if none changes; None to decline."""
    mover, target = kind.mover, dev._target
    copy = copy and not mover.frozen
    as_they_are = not (copy or dev.adaptor.dtype) and target.library in (None, mover.name)
    if as_they_are and mover.resides(xs, target):
        if dev.adaptor.share and not dev.adaptor.skip:
            dev._hints.resident = mover.resident(target.place) or dev._hints.resident
        return xs
    if tree.has_shared or plain.needs_care(tree) or not kind.are_plain(xs):
        return None
    if as_they_are and (carried := mover.carry(xs, target)):
        return carried
    work = []
    for key, group in mover.groups(xs).items():
        route = dev._hints.routes.get((mover, key, copy)) or _route(mover, key, group[0], dev, copy)
        if route is _IDLE:
            continue
        twins = views.of(mover).twins(group)
        if route is None or (twins is None and any(kind.refine(x) is not kind for x in group)):
            return None
        work.append((route, group, twins))
    sent = [_send(*job) for job in work]
    if not work or work[0][1] is xs:
        return sent[0] if sent else xs
    return _merged(xs, chain.from_iterable(job[1] for job in work), chain.from_iterable(sent))


def _send(route: Route, group: list[Any], twins: dict[int, int] | None) -> list[Any]:
    if twins is None or (twins and route.dst is not route.src):
        distinct = list({id(x): x for x in group}.values())
        return _merged(group, distinct, route.run(distinct))
    rest = group.copy() if twins else group
    for i in reversed(twins):
        del rest[i]
    results = route.send(rest)
    for i, first in twins.items():
        same = group[i] is group[first]
        results.insert(i, results[first] if same else views.of(route.dst).twin_of(results[first]))
    return results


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
    steady = mover.steady and route.dst.name in LIBRARIES and not route.dst.frozen
    steady = steady and dev._place not in (SIM, NOWHERE)
    if standard and steady and route.result == route.wanted:
        dev._hints.routes[mover, key, copy] = found
        on_host = dev._place == HOST and not (route.leaving or copy) and dev.adaptor.share
        if (
            on_host
            and policy
            and not dev.adaptor.skip
            and (step := route.dst.step(type(x), route.cast))
        ):
            dev._hints.steps.setdefault(type(x), {})[x.dtype] = step
    return found
