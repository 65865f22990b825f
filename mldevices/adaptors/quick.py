"""The quick move, for plain trees of plain arrays.

It keeps no paths, so it declines whatever needs one (a function of the path, a warning, an error)
and whatever it can't prove plain. The general move then starts afresh. Both take the same routes.
"""

from typing import Any

from mldevices.adaptors.arrays.plan import Dense
from mldevices.adaptors.transfer import host, pending, views
from mldevices.adaptors.transfer.mover import Resident
from mldevices.adaptors.transfer.policy import cast_dtype
from mldevices.adaptors.transfer.routes import find_route
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.kinds import LOADER, OPEN_FILE
from mldevices.adaptors.walk.plain import holds_only
from mldevices.devices.hardware.places import Place
from mldevices.devices.values import Device
from mldevices.errors import raise_if_interrupt

DECLINED: Any = object()
_ADVISED = frozenset((LOADER, OPEN_FILE))
# For a place: the library whose arrays were last found there, and so are looked for first.
_guesses: dict[Place, tuple[str, Resident]] = {}


def is_there(root: Any, dev: Device) -> bool:
    """Return True if one look shows that a small batch needs nothing."""
    policy = dev.adaptor
    if policy.dtype or policy.scalars or policy.skip or policy.memory_format or dev._narrows:
        return False
    if policy.copy or not policy.share or not (guess := _guesses.get(dev._place)):
        return False
    library, (cls, test) = guess
    return policy.library in (None, library) and holds_only(root, cls, test)


def move(root: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    policy = dev.adaptor
    if policy.scalars or policy.skip or policy.strict or dev._target.is_particular:
        return DECLINED
    if callable(policy.dtype) or callable(dev._place.detail):
        return DECLINED
    results: dict[type, list[Any]] = {}
    try:
        tree = plain.gather(root)
        if tree is None or (snapshot and not plain.can_copy_all(tree)):
            return DECLINED
        if len(tree.kinds) > len(tree.arrays) and not _ADVISED.isdisjoint(tree.kinds.values()):
            return DECLINED
        for cls, xs in tree.arrays.items():
            kind = tree.kinds[cls]
            if not isinstance(kind, Dense):
                return DECLINED
            if (moved := _transfer(kind, xs, dev, snapshot, tree)) is None:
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


def _transfer(
    kind: Dense, xs: list[Any], dev: Device, copy: bool, tree: plain.Tree
) -> list[Any] | None:
    """Return the result for each of `xs`; `xs` itself if none changes; None to decline."""
    mover, target, policy = kind.mover, dev._target, dev.adaptor.dtype
    copy = copy and not mover.frozen
    settled = not copy and target.library in (None, mover.name) and mover.resides(xs, target)
    if settled and not policy:
        if resident := mover.resident(target.place):
            _guesses[target.place] = mover.name, resident
        return xs
    if tree.has_shared or plain.needs_care(tree) or not kind.are_plain(xs):
        return None
    work = []
    for group in mover.groups(xs).values():
        dtype = mover.dtype(group[0])
        if dtype == "raw" and policy and host.has_lost_its_type(group[0].dtype):
            return None
        if settled and cast_dtype(dtype, policy) == dtype:
            continue
        route = find_route(mover, group[0], target, policy, copy)
        if route.idle:
            continue
        if route.result is None or route.narrows_floats:
            return None
        if views.of(mover).may_overlap(group):
            if any(kind.refine(x) is not kind for x in group):
                return None
            work.append((route.run, list({id(x): x for x in group}.values())))
        elif group is xs:
            return route.send(xs)
        else:
            work.append((route.send, group))
    moved: dict[int, Any] = {}
    for send, group in work:
        moved.update(zip(map(id, group), send(group)))
    return list(map(moved.get, map(id, xs), xs)) if work else xs
