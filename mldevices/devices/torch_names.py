"""A device as torch sees it: its name there, and what `torch.load` must know of it."""

import sys
from typing import Any

from mldevices.devices.hardware.places import TORCH_TYPES, Place

# torch's numbers for its types of device, from which it makes their hashes.
_NUMBERS = {"cpu": 0, "cuda": 1, "xpu": 12, "mps": 13, "meta": 14}
_PLUGIN = 20


def key_of(place: Place) -> tuple[str, int | None] | None:
    """Return the type and index of a tensor's device there, or None if torch has no such place."""
    if place.backend in ("cpu", "unknown"):
        return ("cpu" if place.backend == "cpu" else "meta"), None
    if place.backend == "plugin":
        return str(place.detail), place.index
    return (TORCH_TYPES[place.backend], place.index) if place.backend in TORCH_TYPES else None


def name_of(place: Place) -> str:
    kind, index = key_of(place) or (str(place), None)
    return kind if index is None else f"{kind}:{index}"


def hash_of(place: Place) -> int:
    """Return the hash of the `torch.device` that a device equals, without importing torch."""
    key = key_of(place)
    if key is None:
        return hash(place)
    kind, index = key
    return _NUMBERS.get(kind, _PLUGIN) << 16 | (255 if index is None else index)


def is_torch_device(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "device", ()))


def reduce(place: Place) -> tuple[Any, ...] | None:
    """Return how the `torch.device` of a place is pickled, if the program has one."""
    torch = sys.modules.get("torch")
    try:
        return torch.device(name_of(place)).__reduce__() if torch else None
    except RuntimeError:  # It is another library's plug-in.
        return None


def teach_torch_load(restore_device: Any) -> None:
    """Let `torch.load` read a stored device that has options."""
    serialization: Any = getattr(sys.modules["torch"], "serialization", None)
    if hasattr(serialization, "add_safe_globals"):
        serialization.add_safe_globals([restore_device])
