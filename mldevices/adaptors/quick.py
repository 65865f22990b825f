"""The quick walk, for plain trees of plain arrays.

It keeps no paths, so it declines whatever needs one (a function of the path, a warning,
an error), and the general walk starts afresh. Transfers take the same routes in both.
"""

from __future__ import annotations

from operator import is_not
from typing import Any

from mldevices.adaptors.collect import ATOMS
from mldevices.adaptors.containers import Record, Structure
from mldevices.adaptors.kinds import Inert, Request
from mldevices.adaptors.mover import Mover
from mldevices.adaptors.registry import KNOWN, kind_of
from mldevices.adaptors.routes import find_route
from mldevices.devices.values import Device

DECLINED: Any = object()
_LEVELS = range(64)
_BUILT_IN = frozenset((dict, list, tuple))

# The arrays by type; the containers by id, parents first; the lists and tuples that hold
# only text and numbers, by id; and whether each container has only one parent.
Found = tuple[dict[type, list[Any]], dict[int, Any], dict[int, Any], bool]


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
    moved: dict[int, Any] = {}
    try:
        found = gather(root) if request else None
        if found is None:
            return DECLINED
        arrays, containers, flat, is_tree = found
        if snapshot:
            if not is_tree or not _BUILT_IN.issuperset(map(type, containers.values())):
                return DECLINED
            request = request._replace(copy=True)
            moved.update({key: x[:] for key, x in flat.items()})
        for cls, xs in arrays.items():
            mover: Any = KNOWN.get(cls) or kind_of(cls)
            if request.dtype is None and dev.adaptor.library in (None, mover.name):
                if not snapshot and mover.resides(xs, dev):
                    continue
            if not is_tree or not _transfer(mover, xs, request, moved):
                return DECLINED
        if not (moved or snapshot):
            return root
        _rebuild(containers, moved, snapshot)
        return moved.get(id(root), root)
    except Exception:
        return DECLINED
    finally:
        moved.clear()  # After Ctrl-C, the traceback must not keep the device's memory.


def _request_for(dev: Device) -> Request | bool:
    policy = dev.adaptor
    if policy.skip or policy.scalars or callable(policy.dtype) or callable(dev._place.detail):
        return False
    return Request(dev, policy.dtype)


def _transfer(mover: Mover, xs: list[Any], request: Request, moved: dict[int, Any]) -> bool:
    work = []
    for signature, group in mover.groups(xs).items():
        route = find_route(mover, group[0], signature, request)
        if route.idle:
            continue
        if route.as_bytes or route.warns or mover.refine(group[0]) is not mover:
            return False
        if not mover.may_overlap(group):
            work.append((route.send, group))
        elif all(mover.refine(x) is mover for x in group):
            work.append((route.run, list({id(x): x for x in group}.values())))
        else:
            return False
    for send, group in work:
        moved.update(zip(map(id, group), send(group)))
    return True


def _rebuild(containers: dict[int, Any], moved: dict[int, Any], everything: bool) -> None:
    """Add to `moved` each container that is above a moved leaf, children first."""
    get, blank = moved.get, object.__new__
    for key, old in reversed(containers.items()):
        cls = type(old)
        kind: Any = None if cls in _BUILT_IN else KNOWN.get(cls) or kind_of(cls)
        if cls is dict or type(kind) is Record:
            items = old if cls is dict else old.__dict__
            new, changed = items.copy(), everything
            for name, child in items.items():
                if (result := get(id(child))) is not None:
                    new[name], changed = result, True
            if changed and cls is dict:
                moved[key] = new
            elif changed:
                moved[key] = record = blank(cls)
                record.__dict__.update(new)
            continue
        before = old if kind is None else kind.split(old).children
        after = list(map(get, map(id, before), before))
        if everything or any(map(is_not, after, before)):
            moved[key] = cls(after) if kind is None else kind.remake(old, after)
