"""Casts that would turn a finite value infinite."""

from typing import Any

from mldevices.adaptors.transfer.routes import Route
from mldevices.errors import LeafError

# The least value that rounds to infinity, or to NaN in a type that has no infinity.
_LIMITS = {
    "float8_e4m3fnuz": 248.0,
    "float8_e4m3fn": 464.0,
    "float8_e5m2": 61440.0,
    "float8_e5m2fnuz": 61440.0,
    "float16": 65520.0,
    "bfloat16": (2 - 2**-8) * 2.0**127,
    "float32": (2 - 2**-24) * 2.0**127,
    "complex64": (2 - 2**-24) * 2.0**127,
    "float64": float("inf"),
    "complex128": float("inf"),
}


def check(route: Route, x: Any) -> None:
    limit = _LIMITS.get(route.cast or "")
    if limit is None or _LIMITS.get(route.dtype, float("nan")) <= limit:
        return
    if (largest := route.src.largest(x)) >= limit:
        raise LeafError(
            f"has the value {largest:g}, which would not be finite as {route.cast}. "
            "Give it a wider type with a dtype function, or leave it out with skip=."
        )
