"""What the user's functions of the path say about each leaf."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mldevices.adaptors.walk.collect import Graph
from mldevices.adaptors.walk.kinds import Edited, Follower
from mldevices.adaptors.walk.paths import Path
from mldevices.devices.dtypes import parse_dtype, spell
from mldevices.devices.named import xla_device
from mldevices.devices.options import options_of
from mldevices.devices.values import Device
from mldevices.errors import LeafError, quote


class Choice(NamedTuple):
    """A `dev` of None skips the leaf."""

    dev: Device | None
    dtype: str | None = None


def functions_of(dev: Device) -> list[Any]:
    """Return the user's functions that a move to `dev` asks about each leaf."""
    return list(filter(callable, (dev.adaptor.skip, dev.adaptor.dtype, dev._place.detail)))


def chooser(dev: Device) -> Callable[[Path, Any], Choice]:
    skip, dtype, rule = dev.adaptor.skip, dev.adaptor.dtype, dev._place.detail
    targets: dict[Any, Device] = {}

    def choose(path: Path, leaf: Any) -> Choice:
        if getattr(getattr(leaf, "dtype", None), "hasobject", False) or (skip and skip(path, leaf)):
            return Choice(None)
        target, wanted = dev, dtype
        if callable(rule):
            sharding = rule(path, leaf)
            if sharding is None or callable(sharding):
                raise LeafError(f"got {quote(sharding)} from the function, not a Sharding.")
            if sharding not in targets:
                targets[sharding] = xla_device(sharding, **options_of(dev.adaptor))
            target = targets[sharding]
        if callable(dtype) and (wanted := dtype(path, leaf)) is not None:
            # A function may give an integer leaf's own dtype back, to mean "no cast".
            own = spell(wanted) == spell(getattr(leaf, "dtype", ""))
            wanted = None if own and "float" not in spell(wanted) else parse_dtype(wanted)
        return Choice(target, wanted)

    return choose


def name_followers(graph: Graph, functions: list[Any]) -> None:
    """Let an optimizer, which has no names for its parameters, use those in their model."""
    for branch in graph.branches:
        if isinstance(branch.kind, Follower):
            paths = branch.kind.recall(functions)
            for _, child in branch.edges:
                if child.parent is branch and id(child.obj) in paths:
                    graph.ask(child, paths[id(child.obj)])
        elif isinstance(branch.kind, Edited) and not (
            branch.parent and isinstance(branch.parent.kind, Edited)
        ):
            branch.kind.remember(branch.obj, branch.path(), functions)
