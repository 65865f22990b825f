"""The data that is moved, as NumPy arrays, and helpers that don't use mldevices."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

_rng = np.random.default_rng(0)
_SHAPES = [(1024,), (32, 32), (16, 64), (4, 16, 16)]


@dataclasses.dataclass
class Record:
    position: Any
    velocity: Any
    features: Any


def floats(*shape: int) -> Any:
    return _rng.random(shape, "float32")


def batch() -> Any:
    return {
        "x": floats(32, 16),
        "y": _rng.integers(0, 10, 32),
        "mask": floats(32, 16) > 0.5,
        "ids": _rng.integers(0, 1000, (32, 8)),
        "extra": {"w": floats(32), "pos": floats(32, 3)},
        "names": [f"sample {i}" for i in range(32)],
    }


def state() -> Any:
    return {
        f"block{i}": {
            f"layer{j}": {f"weight{k}": floats(*_SHAPES[k % 4]) for k in range(10)}
            for j in range(10)
        }
        for i in range(10)
    }


def records() -> Any:
    return [Record(floats(3), floats(3), floats(8)) for _ in range(500)]


def big() -> Any:
    return floats(64 << 20)


def each(function: Callable[[Any], Any], x: Any) -> Any:
    """Apply `function` to each array, as a hand-written helper does."""
    if isinstance(x, dict):
        return {key: each(function, value) for key, value in x.items()}
    if isinstance(x, list):
        return [each(function, value) for value in x]
    if isinstance(x, Record):
        return Record(*(function(value) for value in vars(x).values()))
    return x if isinstance(x, str) else function(x)


def digest(x: Any) -> Any:
    """Return the structure with each array's device, dtype, shape and a hash of its bytes."""

    def one(array: Any) -> Any:
        where = str(array.device)
        host = array.cpu() if hasattr(array, "cpu") else array
        host = np.ascontiguousarray(host.get() if hasattr(host, "get") else host)
        return where, host.dtype.name, host.shape, hashlib.sha1(host).hexdigest()

    return each(one, x.to_dict() if hasattr(x, "to_dict") else x)
