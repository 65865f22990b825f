"""Where memory is."""

from typing import Any, NamedTuple


class Place(NamedTuple):
    """Where memory is, whichever library reaches it."""

    backend: str
    index: int = 0  # type: ignore[assignment]
    # A plug-in's name, a sharding as text, or a function that gives shardings.
    detail: Any = None

    def __str__(self) -> str:
        if self.backend in ("cpu", "unknown"):
            return self.backend
        if self.backend == "plugin":
            return f"{self.detail}:{self.index}"
        if callable(self.detail):
            return f"{self.backend}:<{getattr(self.detail, '__name__', 'function')}>"
        return f"{self.backend}:{self.index if self.detail is None else self.detail}"


HOST = Place("cpu")
NOWHERE = Place("unknown")
SIM = Place("plugin", 0, "sim")
# torch's names for backends. Its ROCm build also calls its GPUs "cuda".
TORCH_TYPES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "metal": "mps", "oneapi": "xpu"}


class Target(NamedTuple):
    """Where a move puts arrays, and in which library."""

    place: Place
    # The user's own queue or sharding.
    handle: Any = None
    # The library that all arrays join.
    library: str | None = None
    # Without that, the one that NumPy's arrays join when they leave the host.
    default_library: str | None = None
    # What the user calls the place.
    spec: str = ""
    memory_format: str | None = None
    # Set by `like`, for data that is used with a meta tensor, a DTensor or an uncommitted array.
    placement: Any = None
    # Whether floats may narrow to what the place holds, with no warning.
    narrows: bool = False

    @property
    def asks_for_layout(self) -> bool:
        """Whether an array that is here, in the right library and dtype, may still not do."""
        return self.memory_format is not None or self.placement is not None

    def __str__(self) -> str:
        return self.spec or str(self.place)
