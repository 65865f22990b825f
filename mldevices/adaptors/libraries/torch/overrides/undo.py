"""Putting a module back as it was, if the move fails after its overrides have run."""

from contextlib import suppress
from typing import Any

import torch

from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.overrides.converter import own_tensors
from mldevices.adaptors.libraries.torch.tensors import MOVER
from mldevices.adaptors.move import chunks
from mldevices.adaptors.move.overrides import OverrideRun
from mldevices.adaptors.move.undo import Freed
from mldevices.adaptors.transfer.routes import find_route
from mldevices.errors import DeviceError


def freed_early(held: list[Any], run: OverrideRun) -> dict[int, bool]:
    """For each parameter of a big model, whose old values are freed: whether it loses nothing."""
    routes = {}
    for p in held:
        request = run.request(p)
        if request and type(p) is torch.nn.Parameter and MOVER.memory_of(p.data):
            with suppress(DeviceError):  # The conversion gives it with the path.
                route = find_route(MOVER, p.data, request.target, request.dtype)
                if route.stays_in_one_memory and not route.idle:
                    routes[id(p)] = route.size(p), route.lossless
    if sum(size for size, _ in routes.values()) <= chunks.WHOLE:
        return {}
    if not all(lossless for _, lossless in routes.values()):
        run.irreversible.hold_interrupts()
    return {key: lossless for key, (_, lossless) in routes.items()}


def _move_back(p: Any, freed: Freed, before: tuple[Any, Any]) -> None:
    if (MOVER.memory_of(p.data), p.dtype) == before:
        return
    recovered = freed.recover([p.data])
    if recovered:
        (data,) = recovered
        parameters.assign(p, data, None if p.grad is None else p.grad.to(data))


def keep(modules: list[Any], run: OverrideRun, lossless: dict[int, bool]) -> None:
    """`lossless` has the parameters whose old values are not kept."""
    held = {}
    for module in modules:
        for store in (vars(module), *vars(module).values()):
            if isinstance(store, dict):
                run.on_failure(_refill, store, dict(store))
        held.update({id(p): p for p in own_tensors(module).values()})
    for key, p in held.items():
        if key in lossless:
            names = [run.name(p)].copy
            freed = Freed(MOVER, [p.data], lossless[key], names, run.irreversible)
            run.on_failure(_move_back, p, freed, (MOVER.memory_of(p.data), p.dtype))
        else:
            keep_parameter(p, run)


def keep_parameter(p: Any, run: OverrideRun) -> None:
    grad = p.grad
    run.on_failure(_refill, vars(p), dict(vars(p)))
    run.on_failure(_put_back, p, p.data, grad, None if grad is None else grad.data)


def _refill(store: dict[Any, Any], content: dict[Any, Any]) -> None:
    if list(store) != list(content) or any(store[key] is not content[key] for key in content):
        store.clear()
        store.update(content)


def _put_back(p: Any, data: Any, grad: Any, grad_data: Any) -> None:
    if grad is not None and (grad.device, grad.dtype) != (grad_data.device, grad_data.dtype):
        parameters.assign(grad, grad_data, None)
    if (p.device, p.dtype) != (data.device, data.dtype):
        parameters.assign(p, data, grad)
