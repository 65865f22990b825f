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

    def __str__(self) -> str:
        return self.spec or str(self.place)
