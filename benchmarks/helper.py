"""The peer for a batch on a GPU."""

from collections.abc import Callable
from typing import Any

import torch


def to_each(move: Callable[[Any], Any], x: Any) -> Any:
    """The recursive helper that people write around a tensor's `to`."""
    if isinstance(x, torch.Tensor):
        return move(x)
    if isinstance(x, dict):
        return {key: to_each(move, value) for key, value in x.items()}
    if isinstance(x, (list, tuple)):
        return type(x)([to_each(move, value) for value in x])
    return x
