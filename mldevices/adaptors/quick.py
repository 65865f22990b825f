"""The quick walk, for plain trees of plain arrays.

It keeps no paths, so it declines whatever needs one (a function of the path, a warning,
an error), and the general walk starts afresh. Transfers take the same routes in both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mldevices.adaptors import pending
from mldevices.adaptors.collect import ATOMS
from mldevices.adaptors.containers import Record, Structure
from mldevices.adaptors.kinds import Inert, Request
from mldevices.adaptors.libraries import MARK
from mldevices.adaptors.mover import Mover
from mldevices.adaptors.policy import needs_paths
from mldevices.adaptors.registry import KNOWN, REGISTERED, kind_of
from mldevices.adaptors.routes import find_route
from mldevices.devices.values import Device

DECLINED: Any = object()
_LEVELS = range(64)
_FEW = 8
_blank, _assign = object.__new__, object.__setattr__
_BUILT_IN = frozenset((dict, list, tuple))

# The arrays by type; the containers by id, parents first; the lists and tuples that hold
# only text and numbers, by id; and whether each container has only one parent.
Found = tuple[dict[type, list[Any]], dict[int, Any], dict[int, Any], bool]


def holds_only(root: Any, cls: type, test: Callable[[Any], bool]) -> bool:
    """Return whether `root` is a few plain containers of arrays that are `cls` and pass `test`.

    This first look is for small batches, where even the records of `gather` count.
    """
    if cls in REGISTERED:
        return False
    groups: list[Any] = [(root,)]
    found = False
    for children in groups:
        for x in children:
            kind = type(x)
            if kind is cls:
                if not test(x):
                    return False
                found = True
            elif kind in _BUILT_IN:
                if kind is dict:
                    groups.append(x.values())
                else:
                    groups.append(() if not x or (type(x[0]) in ATOMS and _is_flat(x)) else x)
                if len(groups) > _FEW:
                    return False
            elif kind not in ATOMS:
                return False
    return found


def gather(root: Any) -> Found | None:
    """Look through `root` a level at a time. Return None if it is not plain."""
    arrays: dict[type, list[Any]] = {}
    containers: dict[int, Any] = {}
    flat: dict[int, Any] = {}
    level: list[Any] = [(root,)]
    is_tree = True
    for _ in _LEVELS:
        below = []
        for children in level:
            for x in children:
                cls = type(x)
                if cls in arrays:
                    arrays[cls].append(x)
                    continue
                if cls is dict:
                    if MARK in x:
                        return None
                    values = x.values()
                elif cls is list or cls is tuple:
                    if not x or (type(x[0]) in ATOMS and (id(x) in flat or _is_flat(x))):
                        flat[id(x)] = x
                        continue
                    values = x
                else:
                    kind: Any = KNOWN.get(cls) or kind_of(cls)
                    form = type(kind)
                    if form is Record:
                        values = x.__dict__.values()
                    elif form is Inert:
                        continue
                    elif form is Structure:
                        values = () if id(x) in containers else kind.split(x).children
                    elif isinstance(kind, Mover):
                        arrays[cls] = [x]
                        continue
                    else:
                        return None
                if (key := id(x)) in containers:
                    is_tree = False
                else:
                    containers[key] = x
                    below.append(values)
        if not below:
            return arrays, containers, flat, is_tree
        level = below
    return None


def _is_flat(items: Any) -> bool:
    if type(items[0]) is str:
        try:
            # Nothing starts past the end, so this only checks that each item is text. It is
            # several times faster than asking each for its type.
            return not "".startswith(tuple(items), 1)
        except TypeError:
            pass
    return ATOMS.issuperset(map(type, items))


def move(root: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    request: Any = dev._memo.get("quick")
    if request is None:
        request = dev._memo["quick"] = _request_for(dev)
    results: dict[type, list[Any]] = {}
    try:
        found = gather(root) if request else None
        if found is None:
            return DECLINED
        arrays, containers, flat, is_tree = found
        if snapshot:
            if not is_tree or not _BUILT_IN.issuperset(map(type, containers.values())):
                return DECLINED
            request = Request(dev, request.dtype, True)
        for cls, xs in arrays.items():
            mover: Any = KNOWN.get(cls) or kind_of(cls)
            if request.dtype is None and dev.adaptor.library in (None, mover.name):
                if not snapshot and mover.resides(xs, dev):
                    if "resident" not in dev._memo and (hint := mover.resident(dev._place)):
                        dev._memo["resident"] = hint
                    continue
            if not is_tree or (moved := _transfer(mover, xs, request)) is None:
                return DECLINED
            if moved is not xs:
                results[cls] = moved
        if not (results or snapshot):
            return root
        pending.finish()
        copies = {key: x[:] for key, x in flat.items()} if snapshot else {}
        return _rebuild(root, containers, results, copies, snapshot)
    except Exception:
        return DECLINED
    finally:
        if pending.thread.started:
            pending.abandon()
        for arrived in results.values():  # After Ctrl-C, a traceback must not keep them.
            arrived.clear()


def _request_for(dev: Device) -> Request | bool:
    policy = dev.adaptor
    if policy.scalars or needs_paths(dev):
        return False
    return Request(dev, policy.dtype)


def _transfer(mover: Mover, xs: list[Any], request: Request) -> list[Any] | None:
    """Return the result for each of `xs`; `xs` itself if none changes; None to decline."""
    work = []
    for signature, group in mover.groups(xs).items():
        route = find_route(mover, group[0], signature, request)
        if route.idle:
            continue
        if route.as_bytes or route.warns or mover.refine(group[0]) is not mover:
            return None
        if not mover.may_overlap(group):
            if group is xs:
                return route.send(xs)
            work.append((route.send, group))
        elif all(mover.refine(x) is mover for x in group):
            work.append((route.run, list({id(x): x for x in group}.values())))
        else:
            return None
    moved: dict[int, Any] = {}
    for send, group in work:
        moved.update(zip(map(id, group), send(group)))
    return list(map(moved.get, map(id, xs), xs)) if work else xs


def _rebuild(
    root: Any,
    containers: dict[int, Any],
    results: dict[type, list[Any]],
    made: dict[int, Any],
    everything: bool,
) -> Any:
    """Copy each container that is above a changed array.

    This meets the arrays in the reverse of the order in which `gather` did, so the last of
    the `results` is always the next one needed.
    """
    for key, old in reversed(containers.items()):
        cls = type(old)
        kind: Any = None if cls in _BUILT_IN else KNOWN.get(cls) or kind_of(cls)
        if cls is dict or type(kind) is Record:
            new = (old.__dict__ if kind else old).copy()
            slots: Any = reversed(new.items())
        else:
            new = list(kind.split(old).children if kind else old)
            slots = zip(range(len(new) - 1, -1, -1), reversed(new))
        changed = everything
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
        elif type(kind) is Record:
            made[key] = record = _blank(cls)
            _assign(record, "__dict__", new)
        else:
            made[key] = kind.remake(old, new)
    return results[type(root)].pop() if type(root) in results else made.get(id(root), root)
