"""What a module saves, and a state dict made ready for its `load_state_dict`."""

import copy
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from mldevices.adaptors.libraries.torch.tensors import named_tensors
from mldevices.adaptors.libraries.torch.writes import elements_of, is_dense, is_whole, memory_of
from mldevices.adaptors.move import move
from mldevices.adaptors.transfer import host
from mldevices.devices.hardware.places import HOST
from mldevices.devices.values import device_at


class Saved:
    """The names in a module's state dict. It keeps none of the module's memory."""

    def __init__(self, model: Any) -> None:
        state, own = model.state_dict(keep_vars=True), named_tensors(model)
        self.shapes = {name: x.shape if is_dense(x) else None for name, x in state.items()}
        groups: dict[Hashable, list[str]] = {}
        wholes: dict[Hashable, list[str]] = {}
        for name, x in state.items():
            is_own = is_dense(x) and x.numel() and own.get(name) is x
            names = groups.setdefault(elements_of(x) if is_own else name, [])
            names.append(name)
            if is_own and is_whole(x):
                wholes.setdefault(memory_of(x), names)
        # For each tensor: its names, and those of a tensor that it is a slice of.
        self._ties = [(ns, wholes.get(memory_of(state[ns[0]]), ns)) for ns in groups.values()]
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

    def complete(self, state: MutableMapping[Any, Any], model: Any) -> None:
        """safetensors stores shared memory under one name. Add the others."""
        own = named_tensors(model)
        for names, base in self._ties:
            given = next((state[name] for name in names if name in state), None)
            if given is None and any(name in state for name in base):
                given = own[names[0]]  # A slice, which is filled with its base.
            if given is not None:
                state.update({name: given for name in names if name not in state})


def _differ(a: Any, b: Any) -> bool:
    if elements_of(a) == elements_of(b) or a.shape != b.shape or a.is_meta or b.is_meta:
        return False
    pieces = zip(host.chunks(a, 1 << 20), host.chunks(b, 1 << 20))
    return not all(_bytes_of(p).equal(_bytes_of(q.to(p.dtype))) for p, q in pieces)


def _bytes_of(x: Any) -> Any:
    return x.detach().contiguous().view(-1).view(torch.uint8)
