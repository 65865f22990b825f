"""What the user's functions of the path say about each leaf."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mldevices.adaptors.walk.collect import Graph, Visit
from mldevices.adaptors.walk.kinds import Edited, Follower, Rule
from mldevices.adaptors.walk.paths import Path
from mldevices.devices.dtypes import parse_dtype, spell
from mldevices.devices.hardware.specs import parse_native
from mldevices.devices.named import xla_device
from mldevices.devices.options import options_of
from mldevices.devices.values import Device, XLADevice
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
            if not isinstance(sharding, Hashable) or sharding not in targets:
                if isinstance(sharding, XLADevice):
                    targets[sharding] = sharding.with_options(**options_of(dev.adaptor))
                elif hasattr(sharding, "__index__") or parse_native(sharding):
                    targets[sharding] = xla_device(sharding, **options_of(dev.adaptor))
                else:
                    raise LeafError(f"got {quote(sharding)} from the function, not a Sharding.")
            target = targets[sharding]
        if callable(dtype) and (wanted := dtype(path, leaf)) is not None:
            # A function may give an integer leaf's own dtype back, to mean "no cast".
            own = spell(wanted) == spell(getattr(leaf, "dtype", ""))
            wanted = None if own and "float" not in spell(wanted) else parse_dtype(wanted)
        return Choice(target, wanted)

    return choose


def name_followers(graph: Graph, functions: list[Any]) -> None:
    """Let an optimizer treat its parameters, which it has no names for, as their model did."""
    for branch in graph.branches:
        if isinstance(branch.kind, Follower):
            orphans = [child for _, child in branch.edges if child.parent is branch]
            known = branch.kind.recall(functions) if orphans else {}
            for child in orphans:
                if id(child.obj) in known:
                    path, child.rule = known[id(child.obj)]
                    if path is not None:
                        graph.ask(child, path)


def remember_models(graph: Graph, functions: list[Any]) -> None:
    rules: dict[Visit, dict[Path, Rule]] = {}
    outermost: dict[Visit | None, Visit] = {}
    for branch in reversed(graph.branches):
        if isinstance(branch.kind, Edited) or branch.parent in outermost:
            outermost[branch] = outermost.get(branch.parent, branch)
            rules.setdefault(outermost[branch], {})
    for leaf in graph.leaves if rules else ():
        if (leaf.rule.stay or leaf.rule.exact) and (model := outermost.get(leaf.parent)):
            rules[model][leaf.path()[len(model.path()) :]] = Rule(leaf.rule.stay, leaf.rule.exact)
    for model, kept in rules.items():
        assert isinstance(model.kind, Edited)
        model.kind.remember(model.obj, model.path(), functions, kept)
