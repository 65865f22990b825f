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
    # The library that all arrays join; or else the one that NumPy's join on leaving the host.
    library: str | None = None
    bridge: str | None = None
    # What the user calls the place.
    spec: str = ""
    memory_format: str | None = None
    # What else `like` found of an array that results must have, in its mover's own terms.
    manner: Any = None
    # Whether floats may narrow to what the place holds, with no warning.
    narrows: bool = False

    @property
    def is_particular(self) -> bool:
        """Whether an array that is here, in the right library and dtype, may still not do."""
        return self.memory_format is not None or self.manner is not None

    def __str__(self) -> str:
        return self.spec or str(self.place)
