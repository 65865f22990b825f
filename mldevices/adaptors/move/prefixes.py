"""A tree of shardings that is a prefix of the data, as a function of the path."""

from typing import Any

from mldevices.adaptors.walk.collect import MAX_DEPTH, Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import A_DEVICE, A_SHARDING
from mldevices.adaptors.walk.paths import Path, steps
from mldevices.devices.named import xla_device
from mldevices.devices.values import Device
from mldevices.errors import LeafError


class Prefix:
    __name__ = "tree"

    def __init__(self, devices: dict[Path, Device]) -> None:
        self._devices = devices

    def __call__(self, path: Path, leaf: Any) -> Device:
        for length in range(len(path), -1, -1):
            if path[:length] in self._devices:
                return self._devices[path[:length]]
        raise LeafError(
            "has no sharding in the tree that xla_device was given. Add one for it or for a "
            "container above it, or leave it out with skip=."
        )


def read(tree: Any) -> Prefix | None:
    """Return None if `tree` is not a container of shardings."""
    graph = Graph(tree, keep=lambda obj, kind, parent: kind in (A_DEVICE, A_SHARDING))
    devices: dict[Path, Device] = {}
    pending: list[tuple[Path, Visit]] = [((), graph.top)]
    while pending:
        path, visit = pending.pop()
        if isinstance(visit, Branch) and len(path) < MAX_DEPTH:
            pending += [((*path, *steps(visit.parts.keys[i])), child) for i, child in visit.edges]
        elif path and visit.kind in (A_DEVICE, A_SHARDING):
            devices[path] = xla_device(visit.obj)
        else:
            return None
    return Prefix(devices) if devices else None
