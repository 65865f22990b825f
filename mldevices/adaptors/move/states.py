"""Refusing a cast that would ruin an optimizer's state."""

import math
from typing import Any

from mldevices.adaptors.arrays.kinds import dense_parts
from mldevices.adaptors.transfer.jobs import LIMITS
from mldevices.adaptors.walk.kinds import Kind
from mldevices.devices.dtypes import is_float
from mldevices.errors import LeafError

# For the types with a narrow range: the greatest value that rounds to 0.
_TINY = {
    "float16": 2.0**-25,
    "float8_e4m3fn": 2.0**-10,
    "float8_e4m3fnuz": 2.0**-11,
    "float8_e5m2": 2.0**-17,
    "float8_e5m2fnuz": 2.0**-18,
}


def check_state(kind: Kind, x: Any, dtype: str | None, eps: float | None) -> None:
    """`eps` is what a step adds to `x` before it divides by it, or None if it doesn't divide."""
    if dtype not in _TINY:
        return
    for mover, array in dense_parts(kind, x):
        if not is_float(mover.dtype(array)) or mover.dtype(array) == dtype:
            continue
        least = math.inf if eps is None else mover.smallest(array, with_zeros=eps <= _TINY[dtype])
        if least <= _TINY[dtype]:
            problem = f"its value {least:g} would make the next step divide by 0"
        elif (largest := mover.largest(array)) >= LIMITS[dtype]:
            problem = f"its value {largest:g} would not be finite"
        else:
            continue
        raise LeafError(
            f"is an optimizer's state, and as {dtype} {problem}. Keep the model and its optimizer "
            "in float32 and compute in mixed precision, as with torch.autocast, or cast them to "
            "bfloat16."
        )
