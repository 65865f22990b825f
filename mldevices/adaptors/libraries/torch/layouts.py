"""A tensor's memory format, and its placement: on the meta device, or on a DTensor's mesh."""

from typing import Any

import torch

from mldevices.adaptors.transfer import host
from mldevices.devices.hardware.places import Placement

META = torch.device("meta")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def has_format(x: Any, memory_format: str | None) -> bool:
    if memory_format is None or x.layout != torch.strided or x.is_nested or not x.numel():
        return True
    if memory_format == "contiguous":
        return bool(x.is_contiguous())
    # Kernels tell the format from the strides, even those of axes of length 1.
    step = 1
    for axis in reversed(host.wanted_order(memory_format, x.ndim) or ()):
        if x.stride(axis) != step:
            return False
        step *= x.shape[axis]
    return True


def with_format(x: Any, memory_format: str | None) -> Any:
    if has_format(x, memory_format):
        return x
    contiguous = memory_format == "contiguous"
    return x.clone(memory_format=torch.contiguous_format if contiguous else _CHANNELS_LAST[x.ndim])


def has_placement(x: Any, placement: Placement | None) -> bool:
    if placement is None or placement.kind == "uncommitted":
        return True
    return bool(x.is_meta) if placement.kind == "meta" else hasattr(x, "device_mesh")


def with_placement(x: Any, placement: Placement | None) -> Any:
    if placement is None or has_placement(x, placement):
        return x
    if placement.kind == "meta":
        return x.to(META)
    return torch.distributed.tensor.DTensor.from_local(x, placement.mesh)
