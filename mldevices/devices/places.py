"""Where memory is."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from mldevices.errors import DeviceError, quote

# Given a leaf's path and the leaf, it returns a sharding.
ShardingRule = Callable[[tuple[Any, ...], Any], Any]


class Place(NamedTuple):
    """Where memory is, whichever library reaches it."""

    backend: str
    index: int = 0  # type: ignore[assignment]
    # A plug-in's name, a sharding as text, or a function that gives shardings.
    detail: str | ShardingRule | None = None

    def __str__(self) -> str:
        if self.backend in ("cpu", "unknown"):
            return self.backend
        if self.backend == "plugin":
            return f"{self.detail}:{self.index}"
        if callable(self.detail):
            return f"{self.backend}:<{getattr(self.detail, '__name__', 'function')}>"
        return f"{self.backend}:{self.index if self.detail is None else self.detail}"

    def __format__(self, spec: str) -> str:
        """In a message, a sharding is only its axes and device count, as ``P(data,_)/8``."""
        if self.backend != "xla" or not isinstance(self.detail, str):
            return format(str(self), spec)
        if not self.detail.startswith("{"):
            return f"xla:{self.detail.partition('(')[0]}"
        import json

        fields = json.loads(self.detail)
        axes = ",".join("*".join(names) or "_" for names in fields["spec"])
        return f"xla:P({axes})/{len(fields['ids'])}"


HOST = Place("cpu")
NOWHERE = Place("unknown")
# torch's names for backends. Its ROCm build also calls its GPUs "cuda".
TORCH_TYPES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "metal": "mps", "oneapi": "xpu"}
# The variables that give a device another index in each process. Of each group the first that is
# set counts, and its numbers are indices into the next group's.
MASKS: dict[str, list[tuple[str, ...]]] = {
    "cuda": [("CUDA_VISIBLE_DEVICES",)],
    "rocm": [("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), ("ROCR_VISIBLE_DEVICES",)],
    "oneapi": [("ZE_AFFINITY_MASK",)],
}


class Placement(NamedTuple):
    """What data needs beyond a place, to be used with a special array."""

    # On torch's meta device; a DTensor on `mesh`; or free to follow other JAX arrays.
    kind: Literal["meta", "mesh", "uncommitted"]
    mesh: Any = None


ON_META, UNCOMMITTED = Placement("meta"), Placement("uncommitted")


class Target(NamedTuple):
    """Where a move puts arrays, and in which library."""

    place: Place
    # The user's own queue or sharding.
    handle: Any = None
    # The library that all arrays join.
    library: str | None = None
    # If `library` is None: the library that NumPy's arrays join when they leave the host.
    default_library: str | None = None
    # What the user calls the place.
    spec: str = ""
    memory_format: str | None = None
    non_blocking: bool = False
    # Only `like` sets these two.
    placement: Placement | None = None
    narrows: bool = False  # Floats narrow to what the place holds, with no warning.

    @property
    def asks_for_layout(self) -> bool:
        """Whether an array with the right place, library and dtype may still need a copy."""
        return self.memory_format is not None or self.placement is not None

    def __str__(self) -> str:
        return self.spec if self.spec and "{" not in self.spec else f"{self.place}"


def parse_index(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise DeviceError(f"The device index {quote(text)} is not a whole number from 0.")
    return int(text)
