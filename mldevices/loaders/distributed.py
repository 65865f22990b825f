"""Trainers that give each rank its share of a `DataLoader`, and don't know a piped one."""

import sys
from typing import Any

from mldevices.errors import warn

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def warn_if_unprepared(loader: Any) -> None:
    torch = sys.modules.get("torch")
    if not torch or not isinstance(loader, torch.utils.data.DataLoader):
        return
    if any(cls.__module__.partition(".")[0] == "accelerate" for cls in type(loader).__mro__):
        return
    distributed, data = torch.distributed, torch.utils.data
    has_ranks = distributed.is_available() and distributed.is_initialized()
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_whole = type(sampler) in (
        data.SequentialSampler,
        data.RandomSampler,
        data.WeightedRandomSampler,
    )
    repeats = has_ranks and distributed.get_world_size() > 1 and is_whole

    state = sys.modules.get("accelerate.state")
    if state and state.is_initialized():
        if repeats or state.GradientState().num_steps > 1:
            warn(
                "accelerate can't prepare a piped loader, so each rank gets all its samples, and "
                "the last accumulated step of an epoch is missed. Pipe it afterwards: "
                "loader = accelerator.prepare(loader) | dev."
            )
    elif repeats and any(map(sys.modules.get, _LIGHTNING)):
        warn(
            "Lightning can't add its DistributedSampler to a piped loader, so each rank gets all "
            "its samples. Give the DataLoader a DistributedSampler, or don't pipe it."
        )
