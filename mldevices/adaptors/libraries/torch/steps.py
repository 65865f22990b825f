"""Casting one small array to a CPU tensor. See `shortcuts`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

Tensor = torch.Tensor
# These skip the argument parsing of `Tensor.to`, which costs as much as a small cast.
CASTS = {
    "float16": Tensor.half,
    "bfloat16": Tensor.bfloat16,
    "float32": Tensor.float,
    "float64": Tensor.double,
}
# Little is lost if the move has to start again after such arrays.
_SMALL = 1 << 16
Seen = set[int]


def step(cls: type, dtype: str | None) -> Callable[[Any, Seen], Any] | None:
    if cls is Tensor:
        return partial(_cast, CASTS[dtype]) if dtype in CASTS else None if dtype else _keep
    return partial(_from_numpy, CASTS[dtype]) if dtype in CASTS and cls is np.ndarray else None


def _keep(x: Any, seen: Seen) -> Any:
    if not x.is_cpu:
        raise LookupError
    return x


def _cast(cast: Any, x: Any, seen: Seen) -> Any:
    address = x.untyped_storage().data_ptr()
    if address in seen or not (address and x.is_cpu) or x.nbytes > _SMALL:
        raise LookupError
    seen.add(address)
    return cast(x)


def _from_numpy(cast: Any, x: Any, seen: Seen) -> Any:
    plain = x.base is None and x.flags.carray and x.dtype.isnative
    if not plain or id(x) in seen or x.nbytes > _SMALL:
        raise LookupError
    seen.add(id(x))
    return cast(torch.from_numpy(x))
