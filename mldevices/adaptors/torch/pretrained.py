"""The tensors that ``from_pretrained(dtype=)`` keeps in float32. The model is asked."""

import copy
import re
import weakref
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.tensors import DTYPES, named_tensors
from mldevices.adaptors.walk.registry import pretrained_by
from mldevices.interrupts import raise_if_interrupt

# By a live model's id, and then by dtype: the names that its constructor leaves in float32.
_built: dict[int, tuple[weakref.ref[Any], dict[str, set[str]]]] = {}


def float32_tensors(model: Module, dtype: str) -> list[Any] | None:
    package = pretrained_by(type(model))
    if package == "transformers":
        built = _built_in_float32(model, dtype)
        globs = [glob.replace("*", ".*") for glob in private.float32_globs(model, DTYPES[dtype])]
        wanted = re.compile("|".join(globs) or "(?!)")
        named = named_tensors(model).items() if built or globs else ()
        return [x for name, x in named if name in built or wanted.search(name)]
    if package == "diffusers":
        layers = set(private.float32_layers(model))
        named = named_tensors(model).items() if layers else ()
        return [x for name, x in named if not layers.isdisjoint(name.split("."))]
    return None


def _built_in_float32(model: Module, dtype: str) -> set[str]:
    if id(model) not in _built:
        _built[id(model)] = weakref.ref(model, partial(_built.pop, id(model))), {}
    known = _built[id(model)][1]
    if dtype not in known:
        known[dtype] = {name for name, x in _rebuilt(model, dtype) if x.dtype == torch.float32}
    return known[dtype]


def _rebuilt(model: Module, dtype: str) -> list[tuple[str, Any]]:
    """Return the tensors of a twin with no values. A constructor fixes the dtypes of some."""
    default = torch.get_default_dtype()
    try:
        torch.set_default_dtype(DTYPES[dtype])
        with torch.random.fork_rng([]), torch.device("meta"):
            return list(named_tensors(type(model)(copy.deepcopy(model.config))).items())
    except Exception as error:
        raise_if_interrupt(error)
        # Its constructor needs more than a config. Buffers that no file has are computed there.
        saved = model.state_dict()
        return [(name, x) for name, x in model.named_buffers() if name not in saved]
    finally:
        torch.set_default_dtype(default)
