"""Entering a module in the journal, before code that is not ours changes it."""

from collections.abc import Container, Iterable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import Module

from mldevices.adaptors import batches
from mldevices.adaptors.journal import Journal
from mldevices.adaptors.overrides import OverrideRun
from mldevices.adaptors.torch.parameters import assign, assign_with_grad
from mldevices.adaptors.torch.tensors import MOVER, is_dense
from mldevices.adaptors.transfer.routes import Route, find_route
from mldevices.errors import DeviceError


def keep_attributes(modules: Iterable[Module], journal: Journal) -> None:
    """Keep the modules' attributes, and what is registered in them."""
    for module in modules:
        for table in (vars(module), *vars(module).values()):
            if isinstance(table, dict | set):
                journal.keep(table)


def keep_parameter(p: Tensor, journal: Journal) -> None:
    """Keep the memory that a parameter and its gradient have now, but not the values in it."""
    data, grad, grad_data = p.data, p.grad, None if p.grad is None else p.grad.data

    def put_back() -> None:
        if grad is not None and grad_data is not None and _form(grad) != _form(grad_data):
            assign(grad, grad_data, None)
        if _form(p) != _form(data):
            assign(p, data, grad)

    journal.keep(vars(p))
    journal.on_failure(put_back)


def keep_values(x: Tensor, journal: Journal) -> None:
    """Keep a copy of the values, on the host."""
    cls, data, has_plain_data = type(x), x.data, torch.nn.parameter.is_lazy(x) or is_dense(x)
    values = data.to("cpu", copy=True) if has_plain_data else data.clone()

    def put_back() -> None:
        with suppress(RuntimeError):  # What torch can't write to has not changed.
            (data if has_plain_data else x.detach()).copy_(values)
            if has_plain_data:
                x.data, x.__class__ = data, cls

    journal.on_failure(put_back)


def keep_for_overrides(parameters: list[Tensor], tied: Container[int], run: OverrideRun) -> None:
    """Keep the parameters; or, in a big model, let them be freed and made again on a failure."""
    untied = (p for p in parameters if id(p) not in tied)
    routes = {id(p): route for p in untied if (route := _route_in_one_memory(p, run))}
    if sum(routes[id(p)].size(p) for p in parameters if id(p) in routes) <= batches.WHOLE:
        routes = {}
    if not all(route.lossless for route in routes.values()):
        run.journal.hold_interrupts()
    for p in parameters:
        if id(p) in routes:
            _let_go(p, routes[id(p)].lossless, run)
        else:
            keep_parameter(p, run.journal)


def _route_in_one_memory(p: Tensor, run: OverrideRun) -> Route | None:
    request = run.request(p)
    if request and type(p) is torch.nn.Parameter and MOVER.memory_of(p.data):
        with suppress(DeviceError):  # The conversion gives it with the path.
            route = find_route(MOVER, p.data, request.target, request.dtype)
            if route.stays_in_one_memory and not route.idle:
                return route
    return None


def _let_go(p: Tensor, lossless: bool, run: OverrideRun) -> None:
    recover = run.journal.before_freeing(MOVER, [p.data], lossless, [run.name(p)].copy)
    before = MOVER.memory_of(p.data), p.dtype

    def move_back() -> None:
        if (MOVER.memory_of(p.data), p.dtype) != before:
            for data in recover([p.data]) or ():
                assign_with_grad(p, data)

    run.journal.on_failure(move_back)


def _form(x: Tensor) -> tuple[torch.device, torch.dtype]:
    return x.device, x.dtype
