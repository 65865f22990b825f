"""A device as torch sees it: its name there, and what `torch.load` must know of it."""

import sys
from typing import Any

from mldevices.devices.hardware.places import TORCH_TYPES, Place

# torch's numbers for its types of device, from which it makes their hashes.
_NUMBERS = {"cpu": 0, "cuda": 1, "xpu": 12, "mps": 13, "meta": 14}
_PLUGIN = 20
# A priority among torch's ways to restore a storage. No two may be equal.
_BEFORE_TORCHS_OWN = -4093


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


def teach_torch_load(device_type: type, restore_device: Any) -> None:
    """Let `torch.load` read a stored device, and take one as `map_location`."""
    serialization: Any = getattr(sys.modules["torch"], "serialization", None)

    def restore_storage(storage: Any, location: Any) -> Any:
        # torch's own way for the CPU asks for `location == "cpu"`, and a device equals no text.
        if isinstance(location, device_type) and isinstance(location, str):
            return serialization.default_restore_location(storage, str.__str__(location))
        return None

    if hasattr(serialization, "add_safe_globals"):
        serialization.add_safe_globals([restore_device])
        serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, restore_storage)
