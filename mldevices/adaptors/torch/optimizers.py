"""Optimizers, schedulers and gradient scalers, which change in place."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from mldevices.adaptors.torch import private
from mldevices.adaptors.walk.kinds import (
    Attr,
    Constraint,
    InPlace,
    OptimizerKind,
    Slot,
    Steps,
    steps,
)

# Per-parameter counts and rates, which a 16-bit float would freeze.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# These work only with state of their parameter's dtype.
_TORCHS = {cls for cls in vars(torch.optim).values() if isinstance(cls, type)} - {
    torch.optim.Optimizer
}
_CODES = {torch.uint8, torch.int8}
_ON_HOST = "the optimizer needs it on the host"


class _InPlace(InPlace):
    library = "torch"

    count_writes = staticmethod(private.count_writes)


class OptimizerNode(_InPlace, OptimizerKind):
    def borrowed(self, obj: torch.optim.Optimizer) -> Iterable[Any]:
        return [p for group in obj.param_groups for p in group["params"]]

    def own_name(self, key: Hashable) -> str | None:
        path = steps(key)
        if len(path) < 4 or (path[0], path[2]) != ("param_groups", "params"):
            return None
        return ".".join(path[3:]) if isinstance(path[3], str) else ""

    def slots(self, obj: torch.optim.Optimizer) -> Iterator[Slot]:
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
            if name not in ("param_groups", "state", "defaults", *private.OPTIMIZER_HOOKS):
                yield Attr(name), attributes, name

    def constraints(self, obj: torch.optim.Optimizer) -> Iterable[tuple[object, Constraint]]:
        is_torchs = any(cls in _TORCHS for cls in type(obj).__mro__)
        for group in getattr(obj, "param_groups", ()):
            state = [(p, None, obj.state.get(p)) for p in group["params"]]
            yield from _group_constraints(
                group, state, isinstance(obj, torch.optim.ASGD), is_torchs
            )


def dict_constraints(obj: dict[Any, Any]) -> Iterator[tuple[object, Constraint]]:
    """Give the counters of an optimizer's `state_dict` the care that they have in the optimizer."""
    groups, state = obj["param_groups"], obj.get("state")
    if isinstance(groups, list) and isinstance(state, dict):
        for group in groups:
            if isinstance(group, dict) and isinstance(group.get("params"), list):
                names = group.get("param_names") or [""] * len(group["params"])
                entries = [(None, str(n), state.get(key)) for key, n in zip(group["params"], names)]
                yield from _group_constraints(group, entries, False, True)


def _group_constraints(
    group: dict[str, Any],
    state: Iterable[tuple[Any, str | None, Any]],
    counts_on_device: bool,
    is_torchs: bool,
) -> Iterator[tuple[object, Constraint]]:
    why_on_host = "" if group.get("capturable") or group.get("fused") else _ON_HOST
    for value in group.values():
        if isinstance(value, torch.Tensor) and value.numel() == 1:  # A rate, say.
            yield value, Constraint(why_on_host, keep_dtype=True)
    for parameter, name, entry in state:
        if not isinstance(entry, dict):
            continue
        tensors = {
            k: x for k, x in entry.items() if isinstance(x, torch.Tensor) and x is not parameter
        }
        counters = [k for k, x in tensors.items() if k in _COUNTERS and x.dim() == 0]
        for key in counters:
            why = "" if counts_on_device else why_on_host
            yield tensors.pop(key), Constraint(why, keep_dtype=True, owner=parameter)
        dtypes = {x.dtype for x in tensors.values()}
        moment = Constraint(
            owner=parameter,
            keep_dtype=bool(dtypes & _CODES),  # The floats beside those are their scales.
            cast_if_alike=parameter is not None and not (is_torchs and len(dtypes) == 1),
            is_state=True,
            eps=_eps_of(group),
            parameter_name=name,
        )
        yield from ((x, moment) for x in tensors.values())


def _eps_of(group: dict[str, Any]) -> float | None:
    if "eps" not in group:
        return None
    return group["eps"] if isinstance(group["eps"], float) else math.inf  # Adafactor has two.


class ScalerNode(_InPlace):
    """A gradient scaler. Its scale follows the model, and is too large for a 16-bit float."""

    def slots(self, obj: torch.optim.Optimizer) -> Iterator[Slot]:
        state = vars(obj)
        return ((Attr(k), state, k) for k, v in state.items() if isinstance(v, torch.Tensor))

    def constraints(self, obj: torch.optim.Optimizer) -> Iterable[tuple[object, Constraint]]:
        return [(store[key], Constraint(keep_dtype=True)) for _, store, key in self.slots(obj)]


class SchedulerNode(_InPlace):
    """A scheduler's own state is rates and counts, which stay as they are."""

    def slots(self, obj: torch.optim.Optimizer) -> Iterator[Slot]:
        if "optimizer" in vars(obj):
            yield Attr("optimizer"), vars(obj), "optimizer"
