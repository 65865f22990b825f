"""What a module's loader is given: a state dict that is made ready, or a twin's tensors."""

import copy
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from mldevices.adaptors.journal import Journal
from mldevices.adaptors.move import move
from mldevices.adaptors.torch import parameters
from mldevices.adaptors.torch.loading import can_take
from mldevices.adaptors.torch.tensors import (
    elements_of,
    is_dense,
    is_whole,
    named_tensors,
    storage_of,
)
from mldevices.adaptors.transfer import host
from mldevices.devices.places import HOST
from mldevices.devices.values import device_at


class Saved:
    """The names in a module's state dict. It keeps none of the module's memory."""

    def __init__(self, model: Module) -> None:
        state, own = model.state_dict(keep_vars=True), named_tensors(model)
        self.shapes = {name: x.shape if is_dense(x) else None for name, x in state.items()}
        groups: dict[Hashable, list[str]] = {}
        wholes: dict[Hashable, list[str]] = {}
        for name, x in state.items():
            is_own = is_dense(x) and x.numel() and own.get(name) is x
            names = groups.setdefault(elements_of(x) if is_own else name, [])
            names.append(name)
            if is_own and is_whole(x):
                wholes.setdefault(storage_of(x), names)
        # For each tensor: its names, and those of a tensor that it is a slice of.
        self._ties = [(ns, wholes.get(storage_of(state[ns[0]]), ns)) for ns in groups.values()]
        self.needed = [names if base is names else names + base for names, base in self._ties]
        self._not_tensors = {name for name, x in state.items() if not isinstance(x, torch.Tensor)}

    def fits(self, keys: Mapping[str, str], state: Mapping[str, Any]) -> bool:
        shapes = ((self.shapes[name], state[key]) for name, key in keys.items())
        return all(ours in (None, getattr(x, "shape", None)) for ours, x in shapes)

    def convert(self, state: MutableMapping[Any, Any]) -> None:
        """Make tensors of NumPy's arrays. A module may keep other entries, so those are copied."""
        to_torch = device_at(HOST, {"library": "torch"})
        for name, x in state.items():
            if isinstance(x, np.ndarray) and name not in self._not_tensors:
                state[name] = move(x, to_torch) if x.dtype.kind not in "SU" else x.copy()
            elif not isinstance(x, torch.Tensor):
                state[name] = copy.deepcopy(x)

    def clash(self, state: Mapping[Any, Any]) -> tuple[str, str] | None:
        """Return two names of one tensor that have different values."""
        for names, _ in self._ties:
            given = [name for name in names if is_dense(state.get(name))]
            for name in given[1:]:
                if _differ(state[given[0]], state[name]):
                    return name, given[0]
        return None

    def complete(self, state: MutableMapping[Any, Any], model: Module) -> None:
        """safetensors stores shared memory under one name. Add the others."""
        own = named_tensors(model)
        for names, base in self._ties:
            given = next((state[name] for name in names if name in state), None)
            if given is None and any(name in state for name in base):
                given = own[names[0]]  # A slice, which is filled with its base.
            if given is not None:
                state.update({name: given for name in names if name not in state})


def _differ(a: Tensor, b: Tensor) -> bool:
    if elements_of(a) == elements_of(b) or a.shape != b.shape or a.is_meta or b.is_meta:
        return False
    pieces = zip(host.chunks(a, 1 << 20), host.chunks(b, 1 << 20))
    return not all(_bytes_of(p).equal(_bytes_of(q.to(p.dtype))) for p, q in pieces)


def _bytes_of(x: Tensor) -> Tensor:
    return x.detach().contiguous().view(-1).view(torch.uint8)


_OWNERS = ("torch", "transformers", "diffusers")


class Twin:
    """A module's twin, and what `loading.fill` needs to make the module like it."""

    def __init__(self, model: Module, twin: Module, with_dtypes: bool) -> None:
        self._model, self._with_dtypes = model, with_dtypes
        self._ours, self._theirs = named_tensors(model), named_tensors(twin)
        self._saved = twin.state_dict(keep_vars=True).keys()
        # The names that both have, and those that only the twin saves.
        self.names, self.spare = self._ours.keys(), self._saved - self._ours.keys()
        # In a class that it doesn't know, `from_pretrained` leaves garbage in what is not saved.
        self._known = {
            name: module
            for name, module in twin.named_modules(remove_duplicate=False)
            if type(module).__module__.partition(".")[0] in _OWNERS
        }
        self.values = {
            name: x
            for name, x in self._theirs.items()
            if name in self._ours and not x.is_meta
            if name in self._saved or name.rpartition(".")[0] in self._known
        }

    def has_the_same_form(self) -> bool:
        """Return whether it has each of the model's tensors. The user may have changed some."""
        pairs = ((x, self._theirs.get(name, ...)) for name, x in self._ours.items())
        alike = all(is_dense(x) and is_dense(y) and x.shape == y.shape for x, y in pairs)
        return alike and self._saved <= self._theirs.keys()

    def prepare(self, journal: Journal) -> dict[int, Any]:
        offers = self._tie()
        if self._with_dtypes:
            self._cast(offers, journal)
        self._take_attributes()
        return offers

    def load(self) -> None:
        with torch.no_grad():
            for name, value in self.values.items():
                self._ours[name].copy_(value)

    def _tie(self) -> dict[int, Any]:
        """Tie just what the twin ties. Return the values, by the ids of the model's tensors."""
        tied: dict[int, Tensor] = {}
        offers, taken = {}, set()
        for name, value in self.values.items():
            x = tied.get(id(value))
            if x is None:
                x = self._ours[name]
                if elements_of(x) in taken and x.numel():
                    x = _like(x, torch.empty_like(x))
                taken.add(elements_of(x))
                tied[id(value)], offers[id(x)] = x, value
            if x is not self._ours[name]:
                path, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(path), attribute, x)
                self._ours[name] = x
        return offers

    def _cast(self, offers: dict[int, Tensor], journal: Journal) -> None:
        for name, x in self._ours.items():
            dtype, value = self._theirs[name].dtype, offers.get(id(x))
            if x.dtype != dtype:
                if value is None:
                    data = x.detach().to(dtype)
                elif can_take(x, value) and x.device == value.device:
                    data = value.detach()
                else:
                    data = torch.empty_like(x, dtype=dtype)
                journal.on_failure(parameters.assign, x, x.data, x.grad)
                parameters.assign(x, data, None)

    def _take_attributes(self) -> None:
        """Take the tensors that are plain attributes, where ours are empty or of another dtype."""
        for path, module in self._model.named_modules():
            for name, x in vars(module).items():
                if isinstance(x, torch.Tensor):
                    value = getattr(self._known.get(path), name, None)
                    if isinstance(value, torch.Tensor) and not value.is_meta:
                        if x.is_meta or (self._with_dtypes and x.dtype != value.dtype):
                            vars(module)[name] = value


def _like(x: Tensor, data: Tensor) -> Tensor:
    is_parameter = isinstance(x, torch.nn.Parameter)
    return torch.nn.Parameter(data, x.requires_grad) if is_parameter else data
