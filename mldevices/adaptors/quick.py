"""The quick walk, for plain trees of plain arrays.

It keeps no paths, so it declines whatever needs one (a function of the path, a warning,
an error), and the general walk starts afresh. Transfers take the same routes in both.
"""

from __future__ import annotations

from operator import is_not
from typing import Any

from mldevices.adaptors.collect import ATOMS
from mldevices.adaptors.kinds import Inert, Request
from mldevices.adaptors.mover import Mover
from mldevices.adaptors.registry import KNOWN, kind_of
from mldevices.adaptors.routes import find_route
from mldevices.devices.values import Device

DECLINED: Any = object()
_LEVELS = range(64)

Arrays = dict[type, list[Any]]
# Each container with its kind and children, parents first; None if one occurs twice.
Containers = list[tuple[Any, Any, Any]] | None


def gather(root: Any) -> tuple[Arrays, Containers] | None:
    """Return the arrays by type, and the containers. Return None if `root` is not plain."""
    arrays: Arrays = {}
    containers = []
    seen: dict[int, bool] = {}
    is_tree = True
    level: list[Any] = [(root,)]
    for _ in _LEVELS:
        below = []
        for children in level:
            for x in children:
                cls = type(x)
                if cls in arrays:
                    arrays[cls].append(x)
                    continue
                kind = KNOWN.get(cls) or kind_of(cls)
                if kind.values is None:
                    if isinstance(kind, Mover):
                        arrays[cls] = [x]
                    elif type(kind) is not Inert:
                        return None
                elif (key := id(x)) in seen:
                    is_tree = is_tree and not seen[key]
                elif cls is list and x and type(x[0]) in ATOMS and ATOMS.issuperset(map(type, x)):
                    seen[key] = False
                else:
                    values = kind.values(x)
                    seen[key] = cls is not tuple or not ATOMS.issuperset(map(type, x))
                    below.append(values)
                    containers.append((x, kind, values))
        if not below:
            return arrays, containers if is_tree else None
        level = below
    return None


def move(root: Any, dev: Device) -> Any:
    """Return `root` on `dev`, or `DECLINED`."""
    request: Any = dev._memo.get("quick")
    if request is None:
        request = dev._memo["quick"] = _request_for(dev)
    found = gather(root) if request else None
    if found is None:
        return DECLINED
    arrays, containers = found
    moved: dict[int, Any] = {}
    try:
        for cls, xs in arrays.items():
            mover: Any = KNOWN.get(cls) or kind_of(cls)
            if request.dtype is None and dev.adaptor.library in (None, mover.name):
                if mover.resides(xs, dev):
                    continue
            if containers is None or not _transfer(mover, xs, request, moved):
                return DECLINED
        if not moved:
            return root
        get = moved.get
        for obj, node, values in reversed(containers or ()):
            children = [get(id(child), child) for child in values]
            if any(map(is_not, children, values)):
                moved[id(obj)] = node.remake(obj, children)
        return moved[id(root)]
    except Exception:
        return DECLINED
    finally:
        moved.clear()


def _request_for(dev: Device) -> Request | bool:
    policy = dev.adaptor
    if policy.skip or policy.scalars or callable(policy.dtype) or callable(dev._place.detail):
        return False
    return Request(dev, policy.dtype)


def _transfer(mover: Mover, xs: list[Any], request: Request, moved: dict[int, Any]) -> bool:
    groups: dict[Any, dict[int, Any]] = {}
    for signature, x in zip(mover.signatures(xs), xs):
        if signature in groups:
            groups[signature][id(x)] = x
        else:
            groups[signature] = {id(x): x}
    work = []
    for signature, group in groups.items():
        members = list(group.values())
        route = find_route(mover, members[0], signature, request)
        if route.idle:
            continue
        if route.as_bytes or route.warns or mover.refine(members[0]) is not mover:
            return False
        work.append((route, group, members))
    for route, group, members in work:
        moved.update(zip(group, route.run(members)))
    return True
