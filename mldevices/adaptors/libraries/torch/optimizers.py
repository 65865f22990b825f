"""Optimizers, schedulers and gradient scalers, which change in place."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from mldevices.adaptors.libraries.torch import recall
from mldevices.adaptors.walk.kinds import Edited, Follower, Rule, Slot
from mldevices.adaptors.walk.paths import Attr, Path, Steps

# Per-parameter counts and rates, which a 16-bit float would freeze.
_COUNTERS = ("step", "mu_product", "eta", "mu")
_ON_HOST = "the optimizer needs it on the host"


class _Edited(Edited):
    library = "torch"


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
