"""A tensor's memory format, and its placement: on the meta device, or on a DTensor's mesh."""

from typing import Any

import torch

from mldevices.adaptors.transfer import host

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


def has_placement(x: Any, placement: Any) -> bool:
    if placement is META:
        return bool(x.is_meta)
    return not hasattr(placement, "mesh") or hasattr(x, "device_mesh")


def with_placement(x: Any, placement: Any) -> Any:
    if has_placement(x, placement):
        return x
    return (
        x.to(META)
        if placement is META
        else torch.distributed.tensor.DTensor.from_local(x, placement)
    )
