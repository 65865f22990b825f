"""Memory for a module's meta tensors, where a move would put them and in their final dtype."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from mldevices.adaptors.arrays.plan import Plan, Request
from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.parameters import DENSE
from mldevices.adaptors.libraries.torch.tensors import DTYPES, MOVER
from mldevices.adaptors.libraries.torch.writes import elements_of, is_dense, is_whole, memory_of
from mldevices.adaptors.move import history
from mldevices.adaptors.move.planning import Planner, blame, tied_to
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.collect import Visit
from mldevices.devices.hardware.places import HOST, NOWHERE, Target
from mldevices.errors import LeafError, summarize


def is_meta(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_meta


def can_take(x: Any, value: Any) -> bool:
    """Return whether `value`'s memory would do for `x`. What is mapped can't be resized."""
    is_alike = is_whole(x) and is_whole(value) and x.stride() == value.stride()
    return bool(is_alike and value.untyped_storage().resizable())


def allocate(
    model: Any, planner: Planner, offers: Mapping[int, Any], undoing: ExitStack
) -> set[Hashable]:
    """Return the new memory. By a tensor's id, `offers` has tensors whose memory it may take."""
    routes = _plan(planner)
    empty = [visit for visit in planner.graph.leaves if is_meta(visit.obj)]
    _tie_parameters(planner, empty, undoing)
    users: dict[Hashable, list[Any]] = {}
    for visit in empty:
        users.setdefault(_typed_memory(visit.obj), []).append(visit.obj)
    made = set()
    for memory, (visit, route) in routes.items():
        flat = _new_memory(visit, route, offers.get(id(visit.obj)))
        made.add(memory_of(flat))
        for x in users[memory]:
            undoing.callback(parameters.assign, x, x.data, None)
            undoing.callback(history.moved_early.drop, x)
            # With this note, the move updates attributes such as `self.device`.
            history.moved_early.put(x, model, history.Form(NOWHERE, MOVER.dtype(x)))
            parameters.assign(x, flat.as_strided(x.shape, x.stride(), x.storage_offset()), None)
    return made


def _typed_memory(x: Any) -> Hashable:
    return memory_of(x), x.dtype


def _plan(planner: Planner) -> dict[Hashable, tuple[Visit, Route]]:
    """Refuse what the move would, and return where each meta tensor's memory is to be."""
    trial, plan = Plan(dry=True), Plan(dry=True)
    routes: dict[Hashable, tuple[Visit, Route]] = {}
    for visit in planner.graph.leaves:
        if not is_meta(visit.obj):
            planner.plan_leaf(trial, visit)
        elif not is_dense(visit.obj):
            problem = (
                f"is an empty {type(visit.obj).__name__}, and load can give memory only to plain "
                "tensors. Load the model before you shard or wrap it, or give it memory with "
                "to_empty and fill it by that package's loader."
            )
            raise blame(visit, LeafError(problem))
        elif _typed_memory(visit.obj) not in routes:
            dev, dtype = planner.target_of(visit)
            is_placed = dev is not None and dev._place != NOWHERE
            request = Request(dev._target if dev and is_placed else Target(HOST), dtype)
            blank, plan.visit = torch.empty(0, dtype=visit.obj.dtype, device="cpu"), visit
            try:
                request = tied_to("torch", DENSE, blank, request)
                plan.add_dense(MOVER, blank, request)
            except LeafError as error:
                raise blame(visit, error)
            routes[_typed_memory(visit.obj)] = visit, plan.route(MOVER, blank, request)
    plan.check()
    return routes


def _tie_parameters(planner: Planner, empty: list[Visit], undoing: ExitStack) -> None:
    """accelerate's `init_empty_weights` makes two parameters of one that is assigned twice."""
    first: dict[Hashable, Any] = {}
    for visit in empty:
        x = visit.obj
        if isinstance(x, torch.nn.Parameter):
            same = first.setdefault((elements_of(x), x.requires_grad), x)
            for branch, position in planner.graph.parents[visit]:
                if same is not x and branch.parts.slots:
                    _, store, key = branch.parts.slots[position]
                    undoing.callback(store.__setitem__, key, x)
                    store[key] = same


def _new_memory(visit: Visit, route: Route, offer: Any) -> Any:
    x, dtype, device = visit.obj, DTYPES[route.result or route.dtype], MOVER.native(route.target)
    if offer is not None and can_take(x, offer):
        if (offer.dtype, offer.device) == (dtype, torch.device(device)):
            return offer.detach()
    count = x.untyped_storage().nbytes() // x.itemsize
    try:
        return torch.empty(count, dtype=dtype, device=device)
    except Exception as error:
        problem = (
            f"needs {count * dtype.itemsize} bytes, which {route.target} could not give "
            f"({summarize(error)}). The model is as it was. Free memory there, or pass a smaller "
            'dtype such as "bfloat16".'
        )
        raise visit.fault(problem, error)
