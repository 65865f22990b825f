"""Modules, optimizers and schedulers, which change in place."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from mldevices.adaptors.libraries.torch import own_way, recall
from mldevices.adaptors.libraries.torch.parameters import DENSE
from mldevices.adaptors.own_ways import SelfMoving, Turn
from mldevices.adaptors.walk import plain
from mldevices.adaptors.walk.kinds import ATOMS, Edited, Follower, Parts, Rule, Slot
from mldevices.adaptors.walk.paths import Attr, Path, Steps
from mldevices.adaptors.walk.registry import Kinds, verdict_on
from mldevices.errors import warn

# Hooks are among these. A copy of one would write to a copy of the user's dict.
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_REGISTERS = ("_parameters", "_buffers", "_modules")
# Per-parameter counts and rates, which a 16-bit float would freeze.
_COUNTERS = ("step", "mu_product", "eta", "mu")
_ON_HOST = "the optimizer needs it on the host"


class _Edited(Edited):
    library = "torch"


class ModuleNode(_Edited, SelfMoving):
    def slots(self, obj: Any) -> Iterator[Slot]:
        state = vars(obj)
        for register in _REGISTERS:
            store = state.get(register, {})
            yield from ((Attr(name), store, name) for name, _ in store.items())
        yield from ((Attr(name), state, name) for name in state if name not in _MODULE_ATTRIBUTES)

    def split_to_locate(self, obj: Any) -> Parts:
        named = dict([*obj.named_parameters(), *obj.named_buffers()])
        if not named:
            return self.split(obj)
        on_host = tuple(
            f"{prefix}.{name}.".lstrip(".")
            for prefix, module in obj.named_modules()
            for name in verdict_on(type(module)).fields.keep_on_host
        )
        named = {name: x for name, x in named.items() if not f"{name}.".startswith(on_host)}
        return Parts([Steps(map(Attr, name.split("."))) for name in named], list(named.values()))

    def remember(
        self, obj: Any, path: Path, functions: Sequence[Any], rules: dict[Path, Rule]
    ) -> None:
        recall.remember(obj, path, functions, rules)

    def state(self, obj: Any) -> dict[str, Any]:
        return {k: v for k, v in vars(obj).items() if k != "_compiled_call_impl"}  # As torch does.

    def plain_arrays(self, obj: Any) -> list[Any] | None:
        if type(self) is not ModuleNode:
            return None
        modules, seen, kinds = [obj], {id(obj)}, Kinds()
        tensors, others = [], []
        for module in modules:
            state = vars(module)
            tensors += state["_parameters"].values()
            tensors += state["_buffers"].values()
            for child in state["_modules"].values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
            for name in state.keys() - _MODULE_ATTRIBUTES:
                if type(state[name]) not in ATOMS:
                    others.append(state[name])
        for cls in set(map(type, modules)):
            if kinds[cls] is not self or own_way.overrides_moves(cls):
                return None
        rest = plain.gather(others)
        if rest is None or not rest.arrays.keys() <= {torch.Tensor}:
            return None
        tensors = [x for x in tensors if x is not None] + rest.arrays.get(torch.Tensor, [])
        for cls in set(map(type, tensors)):
            if cls not in (torch.Tensor, torch.nn.Parameter) or kinds[cls] is not DENSE:
                return None
        return None if kinds.fields else tensors

    def has_own_way(self, obj: Any) -> bool:
        return own_way.has_own_way(obj)

    def members(self, obj: Any) -> list[Any]:
        return list(obj.modules())

    def move_itself(self, obj: Any, turn: Turn) -> None:
        own_way.run(obj, turn)

    def tidy(self, obj: Any) -> None:
        if isinstance(obj, torch.nn.RNNBase):
            obj.flatten_parameters()  # cuDNN wants the weights in one block.
        if isinstance(obj, torch.nn.parallel.DistributedDataParallel):
            warn(
                "A DistributedDataParallel was moved or cast, and no longer averages gradients. "
                "To train it, wrap its .module again."
            )


class OptimizerNode(_Edited, Follower):
    def borrowed(self, obj: Any) -> Iterable[Any]:
        return [p for group in obj.param_groups for p in group["params"]]

    def recall(self, functions: Sequence[Any]) -> dict[int, tuple[Path | None, Rule]]:
        return recall.known(functions)

    def slots(self, obj: Any) -> Iterator[Slot]:
        attributes = vars(obj)
        numbers: dict[int, int] = {}
        for g, group in enumerate(attributes.get("param_groups", ())):
            for i, parameter in enumerate(group["params"]):
                numbers[id(parameter)] = len(numbers)
                names = group.get("param_names")
                name = map(Attr, names[i].split(".")) if names else (i,)
                yield Steps((Attr("param_groups"), g, "params", *name)), group["params"], i
            for key, value in group.items():
                if isinstance(value, torch.Tensor):
                    yield Steps((Attr("param_groups"), g, key)), group, key
        state = attributes.get("state", {})
        for owner, entry in state.items():
            step = (Attr("state"), numbers.get(id(owner), owner))
            if isinstance(entry, dict):
                yield from ((Steps((*step, key)), entry, key) for key in entry)
            else:
                yield Steps(step), state, owner
        for name in attributes:
            if name not in ("param_groups", "state", "defaults") and not name.endswith("_hooks"):
                yield Attr(name), attributes, name

    def rules(self, obj: Any) -> Iterable[tuple[Any, Rule]]:
        for group in getattr(obj, "param_groups", ()):
            state = [(p, obj.state.get(p)) for p in group["params"]]
            yield from _group_rules(group, state, isinstance(obj, torch.optim.ASGD))


def dict_rules(obj: dict[Any, Any]) -> Iterator[tuple[Any, Rule]]:
    """Give the counters of an optimizer's `state_dict` the care that they have in the optimizer."""
    groups, state = obj["param_groups"], obj.get("state")
    for group in groups if isinstance(groups, list) and isinstance(state, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), list):
            entries = [(None, state.get(key)) for key in group["params"]]  # type: ignore[union-attr]
            yield from _group_rules(group, entries, False)


def _group_rules(
    group: dict[str, Any], state: list[tuple[Any, Any]], counts_on_device: bool
) -> Iterator[tuple[Any, Rule]]:
    stay = "" if group.get("capturable") or group.get("fused") else _ON_HOST
    for value in group.values():
        if isinstance(value, torch.Tensor) and value.numel() == 1:  # A rate, say.
            yield value, Rule(stay, exact=True)
    for parameter, entry in state:
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if isinstance(value, torch.Tensor) and value is not parameter:
                counter = key in _COUNTERS and value.dim() == 0
                yield (
                    value,
                    Rule(stay if counter and not counts_on_device else "", counter, parameter),
                )


class ScalerNode(_Edited):
    """A gradient scaler. Its scale follows the model, and is too large for a 16-bit float."""

    def slots(self, obj: Any) -> Iterator[Slot]:
        state = vars(obj)
        return ((Attr(k), state, k) for k, v in state.items() if isinstance(v, torch.Tensor))

    def rules(self, obj: Any) -> Iterable[tuple[Any, Rule]]:
        return [(store[key], Rule(exact=True)) for _, store, key in self.slots(obj)]


class SchedulerNode(_Edited):
    """A scheduler's own state is rates and counts, which stay as they are."""

    def slots(self, obj: Any) -> Iterator[Slot]:
        if "optimizer" in vars(obj):
            yield Attr("optimizer"), vars(obj), "optimizer"
