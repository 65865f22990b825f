"""Giving a module the tensors of its twin, which `from_pretrained` has just made."""

from contextlib import ExitStack
from typing import Any

import torch

from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.blanks import can_take
from mldevices.adaptors.libraries.torch.tensors import named_tensors
from mldevices.adaptors.libraries.torch.writes import elements_of, is_dense

_OWNERS = ("torch", "transformers", "diffusers")


class Twin:
    """A module's twin, and what `filling.fill` needs to make the module like it."""

    def __init__(self, model: Any, twin: Any, with_dtypes: bool) -> None:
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

    def prepare(self, undoing: ExitStack) -> dict[int, Any]:
        offers = self._tie()
        if self._with_dtypes:
            self._cast(offers, undoing)
        self._take_attributes()
        return offers

    def load(self) -> None:
        with torch.no_grad():
            for name, value in self.values.items():
                self._ours[name].copy_(value)

    def _tie(self) -> dict[int, Any]:
        """Tie just what the twin ties. Return the values, by the ids of the model's tensors."""
        tied: dict[int, Any] = {}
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

    def _cast(self, offers: dict[int, Any], undoing: ExitStack) -> None:
        for name, x in self._ours.items():
            dtype, value = self._theirs[name].dtype, offers.get(id(x))
            if x.dtype != dtype:
                if value is None:
                    data = x.detach().to(dtype)
                elif can_take(x, value) and x.device == value.device:
                    data = value.detach()
                else:
                    data = torch.empty_like(x, dtype=dtype)
                undoing.callback(parameters.assign, x, x.data, x.grad)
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


def _like(x: Any, data: Any) -> Any:
    is_parameter = isinstance(x, torch.nn.Parameter)
    return torch.nn.Parameter(data, x.requires_grad) if is_parameter else data
