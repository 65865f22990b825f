"""Giving a module the values from a checkpoint, as `load_state_dict` and then a move would.

A tensor on the meta device first gets its memory where the move would put it. Values are only ever
copied, so nothing in the module can be mapped from the file.
"""

import copy
from collections.abc import Container, Hashable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from mldevices.adaptors.arrays.plan import Plan, Request
from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.parameters import DENSE
from mldevices.adaptors.libraries.torch.tensors import DTYPES, MOVER, is_wrapper
from mldevices.adaptors.move import general, history, move
from mldevices.adaptors.move.planning import Planner, blame, tied_to
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.collect import Visit
from mldevices.devices.hardware.places import HOST, NOWHERE, Target
from mldevices.devices.values import Device, device_at
from mldevices.errors import LeafError, caused, quote, summarize
from mldevices.interrupts import raise_if_interrupt

# The most that is on its way to a GPU at once.
_IN_TRANSIT = 32 << 20
# For each of the model's names that a state dict has: its key there.
Keys = Mapping[str, str]


def _is_dense(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or torch.nn.parameter.is_lazy(x):
        return False
    return x.layout == torch.strided and not (is_wrapper(x) or x.is_quantized or x.is_nested)


def _is_meta(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_meta


def _memory_of(x: Any) -> Hashable:
    return x.untyped_storage(), x.dtype


def _elements_of(x: Any) -> Hashable:
    return _memory_of(x), x.storage_offset(), x.shape, x.stride()


def _is_whole(x: Any) -> bool:
    return x.nbytes == x.untyped_storage().nbytes() and host.is_dense(x.shape, x.stride(), 1)


def _as_tensor(value: Any) -> Any:
    is_numpy = isinstance(value, np.ndarray)
    return move(value, device_at(HOST, {"library": "torch"})) if is_numpy else value


class Filling:
    """One module, before it is filled. Only `fill` changes it."""

    def __init__(self, model: Any, dev: Device) -> None:
        self.model, self._dev = model, dev.with_options(copy=False)
        self.state = model.state_dict(keep_vars=True)
        # By name: all that a file may have a value for, buffers that are not saved included.
        self.tensors = dict(model.named_buffers(remove_duplicate=False)) | self.state
        self._planner = Planner(model, self._dev)
        leaves = self._planner.graph.leaves
        self._empty = [visit for visit in leaves if _is_meta(visit.obj)]

        # The entries that are the model's own memory. Only `load_state_dict` can set the others.
        memories = {_memory_of(visit.obj) for visit in leaves if _is_dense(visit.obj)}
        self._own = {
            name: x
            for name, x in self.tensors.items()
            if _is_dense(x) and _memory_of(x) in memories
        }
        # The names under which a file gives some elements, or all of some memory.
        self._names: dict[Hashable, list[str]] = {}
        for name, x in self._own.items():
            for part in (_elements_of(x), _memory_of(x)) if _is_whole(x) else (_elements_of(x),):
                self._names.setdefault(part, []).append(name)
        choices = {name: self._names_for(self._own[name]) for name in self._own}
        needed = (choices.get(name, [name]) for name in self.state if not _is_optional(name))
        # For each saved tensor: the names that would fill it.
        self.needed = list({frozenset(names): names for names in needed}.values())

    def _names_for(self, x: Any) -> list[str]:
        names = self._names.get(_elements_of(x), []) + self._names.get(_memory_of(x), [])
        return list(dict.fromkeys(names))

    def is_empty(self, name: str) -> bool:
        return _is_meta(self.tensors[name])

    def unfilled(self, given: Container[str]) -> list[str]:
        """Return the paths of the meta tensors that would get no values."""

        def is_filled(x: Any) -> bool:
            names = self._names_for(x) if _is_dense(x) and x.is_leaf else []
            return any(name in given or _is_optional(name) for name in names)

        return [v.name().removeprefix("x").lstrip(".") for v in self._empty if not is_filled(v.obj)]

    def faults(self, keys: Keys, state: Mapping[str, Any]) -> list[str]:
        """Return why the values of a state dict are not the model's, if they aren't."""
        found: list[str] = []
        first_names: dict[Hashable, str] = {}
        for name, key in self._to_set(keys):
            x = self.tensors[name]
            if not isinstance(x, torch.Tensor) or torch.nn.parameter.is_lazy(x):
                continue
            value = _as_tensor(state[key])
            fault = _fault(x, value)
            if not fault and name in self._own:
                other = first_names.setdefault(_elements_of(x), key)
                if other != key and not _are_equal(value, _as_tensor(state[other])):
                    fault = f"differs from {quote(other, 200)}, but the model ties the two"
            if fault:
                found.append(f"{quote(key, 200)} {fault}")
        return found

    def _to_set(self, keys: Keys) -> Iterator[tuple[str, str]]:
        """A buffer that is not saved keeps its values, if it has any."""
        return ((n, key) for n, key in keys.items() if n in self.state or self.is_empty(n))

    def fill(self, keys: Keys, state: Mapping[str, Any], progress: general.Progress) -> Any:
        routes = self._plan()
        if self._dev.adaptor.strict:
            self._check_casts(keys, state, routes)
        to_set = list(self._to_set(keys))
        overwrites = not all(self.is_empty(name) for name, _ in to_set)
        counters = [x for name, x in self._own.items() if _is_optional(name) and x.is_meta]
        with ExitStack() as undoing:
            self._allocate(routes, undoing)
            for counter in counters:
                counter.zero_()
            try:
                self._set(to_set, state, progress)
                # These would keep memory that the move frees as it goes.
                del self._planner, self._names, self._own, self.tensors, self.state
                general.move(self.model, self._dev)
            except BaseException as error:
                if overwrites:
                    error.add_note("Some of the model's tensors may have the file's values now.")
                raise
            undoing.pop_all()
        return self.model

    def _plan(self) -> dict[Hashable, tuple[Visit, Route]]:
        """Refuse what the move would, and return where each meta tensor's memory is to be."""
        trial, plan = Plan(dry=True), Plan(dry=True)
        routes: dict[Hashable, tuple[Visit, Route]] = {}
        for visit in self._planner.graph.leaves:
            if not _is_meta(visit.obj):
                self._planner.plan_leaf(trial, visit)
            elif _memory_of(visit.obj) not in routes:
                dev, dtype = self._planner.target_of(visit)
                is_placed = dev is not None and dev._place != NOWHERE
                request = Request(dev._target if dev and is_placed else Target(HOST), dtype)
                blank, plan.visit = torch.empty(0, dtype=visit.obj.dtype, device="cpu"), visit
                try:
                    request = tied_to("torch", DENSE, blank, request)
                    plan.add_dense(MOVER, blank, request)
                except LeafError as error:
                    raise blame(visit, error)
                routes[_memory_of(visit.obj)] = visit, plan.route(MOVER, blank, request)
        plan.check()
        return routes

    def _check_casts(
        self, keys: Keys, state: Mapping[str, Any], routes: dict[Hashable, tuple[Visit, Route]]
    ) -> None:
        for name, key in self._to_set(keys):
            x = self.tensors[name]
            visit = self._planner.graph.visits.get(id(x))
            if visit and name in self._own and x.is_floating_point():
                asked = self._planner.target_of(visit).dtype
                dtypes = [routes[_memory_of(x)][1].result] if x.is_meta else [MOVER.dtype(x), asked]
                plan = Plan(strict=True, dry=True)
                plan.visit, value = visit, _as_tensor(state[key])
                for dtype in dtypes:
                    plan.add_dense(MOVER, value, Request(Target(NOWHERE), dtype))
                plan.check()

    def _allocate(self, routes: dict[Hashable, tuple[Visit, Route]], undoing: ExitStack) -> None:
        self._tie_parameters(undoing)
        # A hook may have put other views of the same memory in the state dict.
        empty = [*(visit.obj for visit in self._empty), *filter(_is_meta, self._own.values())]
        users: dict[Hashable, list[Any]] = {}
        for x in {id(x): x for x in empty}.values():
            users.setdefault(_memory_of(x), []).append(x)
        for memory, (visit, route) in routes.items():
            self._give(users[memory], _new_memory(visit, route), undoing)

    def _give(self, xs: list[Any], flat: Any, undoing: ExitStack) -> None:
        for x in xs:
            undoing.callback(parameters.assign, x, x.data, None)
            undoing.callback(history.moved_early.drop, x)
            # With this note, the move updates attributes such as `self.device`.
            history.moved_early.put(x, self.model, history.Form(NOWHERE, MOVER.dtype(x)))
            parameters.assign(x, flat.as_strided(x.shape, x.stride(), x.storage_offset()), None)

    def _tie_parameters(self, undoing: ExitStack) -> None:
        """accelerate's `init_empty_weights` makes two parameters of one that is assigned twice."""
        first: dict[Hashable, Any] = {}
        for visit in self._empty:
            x = visit.obj
            if isinstance(x, torch.nn.Parameter):
                same = first.setdefault((_elements_of(x), x.requires_grad), x)
                for branch, position in self._planner.graph.parents[visit]:
                    if same is not x and branch.parts.slots:
                        _, store, key = branch.parts.slots[position]
                        undoing.callback(store.__setitem__, key, x)
                        store[key] = same

    def _set(
        self, keys: list[tuple[str, str]], state: Mapping[str, Any], progress: general.Progress
    ) -> None:
        done: set[Hashable] = set()
        for name, key in keys:
            x = self._own.get(name)
            if x is None:
                self.state[name] = copy.deepcopy(_as_tensor(state[key]))
            elif _elements_of(x) not in done:
                done.add(_elements_of(x))
                value = _as_tensor(state[key])
                _copy(x.detach(), value.detach(), name)
                progress(value.nbytes)
        # This runs the modules' hooks, and sets the rest. It doesn't copy a tensor onto itself.
        try:
            self.model.load_state_dict(self.state, strict=False)
        except Exception as error:
            raise_if_interrupt(error)
            raise caused(f"The model's load_state_dict failed: {summarize(error)}", error)


def _is_optional(name: str) -> bool:
    """torch counts a batch norm's batches from 0 if a file lacks them, as older files do."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def _fault(x: Any, value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"is a {type(value).__name__}, and the model has a tensor"
    if value.is_meta:
        return "was saved from the meta device, with no values"
    if not (x.is_nested or value.is_nested) and value.shape != x.shape:
        return f"has the shape {tuple(value.shape)}, and the model's {tuple(x.shape)}"
    if _is_dense(x) and not _is_dense(value):
        return "is sparse, quantized or of a special class, and the model's is plain"
    rounds = x.is_complex() or (x.is_floating_point() and not value.is_complex())
    if _is_dense(x) and value.dtype != x.dtype and not rounds:
        if value.is_complex() or not torch.equal(value.to(x.dtype).to(value.dtype), value):
            return f"is {MOVER.dtype(value)}, with values that the model's {MOVER.dtype(x)} lacks"
    return ""


def _are_equal(a: Any, b: Any) -> bool:
    if _elements_of(a) == _elements_of(b) or not a.numel():
        return True
    pieces = zip(host.chunks(a, 1 << 20), host.chunks(b, 1 << 20))
    return all(_bytes_of(p).equal(_bytes_of(q.to(p.dtype))) for p, q in pieces)


def _bytes_of(x: Any) -> Any:
    return x.detach().contiguous().view(-1).view(torch.uint8)


def _new_memory(visit: Visit, route: Route) -> Any:
    x, dtype = visit.obj, DTYPES[route.result or route.dtype]
    count = x.untyped_storage().nbytes() // x.itemsize
    try:
        return torch.empty(count, dtype=dtype, device=MOVER.native(route.target))
    except Exception as error:
        problem = (
            f"needs {count * dtype.itemsize} bytes, which {route.target} could not give "
            f"({summarize(error)}). The model is as it was. Free memory there, or pass a smaller "
            'dtype such as "bfloat16".'
        )
        raise visit.fault(problem, error)


def _copy(x: Any, value: Any, name: str) -> None:
    try:
        if x.is_cpu or not x.numel():
            x.copy_(value)
            return
        # A move stages pageable memory, which is quicker than the driver's own way.
        dev, count = device_at(MOVER.place(x), {}), _IN_TRANSIT // x.itemsize
        for target, piece in zip(host.chunks(x, count), host.chunks(value, count)):
            target.copy_(move(piece.to(x.dtype), dev))
    except Exception as error:
        raise_if_interrupt(error)
        raise caused(f"{quote(name, 200)} could not be filled: {summarize(error)}", error)
