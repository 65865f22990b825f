"""Giving a module the tensors of its twin, which `from_pretrained` has just made."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.filling import Prepare
from mldevices.adaptors.libraries.torch.writes import elements_of, is_dense, named_tensors

_OWNERS = ("torch", "transformers", "diffusers")


def has_the_form_of(model: Any, twin: Any) -> bool:
    """Return whether the twin has each of the model's tensors. The user may have changed some."""
    theirs = named_tensors(twin)
    return all(
        is_dense(x) and is_dense(theirs.get(name)) and theirs[name].shape == x.shape
        for name, x in named_tensors(model).items()
    ) and not any(name.endswith("_extra_state") for name in model.state_dict())


def adoption(
    model: Any, twin: Any, asked: Any, with_dtypes: bool
) -> tuple[Callable[[], None], list[Any], Prepare]:
    """Return the loader, the values and the preparation for `filling.fill`."""
    values = _values(model, twin)

    def load() -> None:
        ours = named_tensors(model)
        with torch.no_grad():
            for name, value in values.items():
                ours[name].copy_(value)

    return load, list(values.values()), partial(_reshape, model, twin, values, asked, with_dtypes)


def _values(model: Any, twin: Any) -> dict[str, Any]:
    """`from_pretrained` leaves garbage in an unsaved buffer of a class that it doesn't know."""
    theirs, saved = named_tensors(twin), twin.state_dict()

    def is_valid(name: str) -> bool:
        owner = type(twin.get_submodule(name.rpartition(".")[0]))
        return owner.__module__.partition(".")[0] in _OWNERS

    names = (name for name in named_tensors(model) if name in saved or is_valid(name))
    return {name: theirs[name] for name in names if not theirs[name].is_meta}


def _reshape(
    model: Any,
    twin: Any,
    values: dict[str, Any],
    asked: Any,
    with_dtypes: bool,
    undoing: ExitStack,
) -> dict[int, Any]:
    """Give the model the twin's ties and dtypes, and the tensors that are plain attributes."""
    ours, offers = named_tensors(model), {}
    tied: dict[Any, Any] = {}
    taken = set()
    for name, value in values.items():
        x = tied.get(id(value))
        if x is None:
            x = ours[name]
            if elements_of(x) in taken and x.numel():
                x = _like(x, torch.empty_like(x))
            taken.add(elements_of(x))
            is_left_to_the_move = str(value.dtype) == f"torch.{asked}" and x.is_floating_point()
            if with_dtypes and x.dtype != value.dtype and not is_left_to_the_move:
                undoing.callback(parameters.assign, x, x.data, x.grad)
                parameters.assign(x, torch.empty_like(x, dtype=value.dtype), None)
            tied[id(value)], offers[id(x)] = x, value
        if x is not ours[name]:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, x)
    modules = dict(twin.named_modules())
    for path, module in model.named_modules():
        for name, x in vars(module).items():
            if isinstance(x, torch.Tensor) and x.is_meta:
                vars(module)[name] = getattr(modules.get(path), name, x)
    return offers


def _like(x: Any, data: Any) -> Any:
    is_parameter = isinstance(x, torch.nn.Parameter)
    return torch.nn.Parameter(data, x.requires_grad) if is_parameter else data
