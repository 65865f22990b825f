"""What the core asks of a library about devices."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from mldevices.devices.libraries import LIBRARIES
from mldevices.errors import DeviceError

if TYPE_CHECKING:
    from mldevices.devices.values import Device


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


_pid = os.getpid()


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()  # Asking on each move would be a system call.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class MemoryInfo(NamedTuple):
    """A device's memory, in bytes."""

    free: int | None
    total: int | None


class Probe(NamedTuple):
    """The devices that one library has on one backend."""

    indices: tuple[int, ...] = ()
    # Why there are none, or why none is picked automatically.
    reason: str = ""
    # How many of the first `indices` are real accelerators; None for all.
    accelerators: int | None = None

    @property
    def automatic(self) -> tuple[int, ...]:
        return self.indices[: self.accelerators]


def counted(count: int, reason: str) -> Probe:
    return Probe(tuple(range(count)), "" if count else reason)


class Driver:
    """One library's view of the hardware. Making a driver doesn't import its library."""

    name: str
    install: str
    # Asking this library claims device memory, so it is asked only once the user wants it.
    greedy = False

    def __init__(self) -> None:
        self._started_in: int | None = None
        # Functions that empty the caches which this library's mover keeps for a device.
        self.caches: list[Callable[[Device], None]] = []

    @property
    def lib(self) -> Any:
        return importlib.import_module(LIBRARIES[self.name].module)

    def obstacle(self, backend: str) -> str | None:
        """Return why `backend` can't work, if that shows without starting the library."""
        return None

    def probe(self, backend: str) -> Probe:
        """List the devices of `backend`. The caller turns an exception into a reason."""
        raise NotImplementedError

    def parse(self, native: Any) -> tuple[Place, Any] | None:
        """Return the place and handle that one of this library's objects, or a name, means."""
        return None

    def identify(self, named: Place, handle: Any) -> Place:
        """Return the place's usual name, where this library knows it by another."""
        return named

    def native(self, dev: Device) -> Any:
        raise NotImplementedError

    def model(self, dev: Device) -> str:
        """Return the hardware's name."""
        return str(dev)

    def memory_info(self, dev: Device) -> MemoryInfo:
        return MemoryInfo(None, None)

    def synchronize(self, dev: Device) -> None:
        """Wait for queued work."""

    def empty_cache(self, dev: Device) -> None:
        for empty in self.caches:
            empty(dev)

    def make_current(self, dev: Device) -> None:
        """Make `dev` the library's default."""

    def current(self, backend: str) -> int | None:
        """Return the index of the library's default on `backend`, if known. Start nothing."""
        return None

    def allows_threads(self, dev: Device) -> bool:
        """Return whether a thread may move data to `dev` while the caller's uses the library."""
        return True

    def launched(self) -> str | None:
        """Return the spec of this process's device, if the library's own launcher gave it one."""
        return None

    def is_idle(self) -> bool:
        """Return whether the library is known to have started nothing."""
        return False

    def forget(self) -> None:
        """Drop what the driver has cached about the hardware."""

    def start(self) -> None:
        """Note that the library is about to start a runtime which doesn't survive a fork."""
        self.check_fork()
        self._started_in = _pid

    def check_fork(self) -> None:
        if self._started_in is not None and self._started_in != _pid:
            raise DeviceError(
                f"{self.name} was started before this process forked, and can't work in the "
                "child. Start workers with multiprocessing.get_context('spawn'), or let them "
                "return host data and move it in the parent."
            )


@cache
def driver_for(library: str) -> Driver:
    driver: Driver = importlib.import_module(f"mldevices.devices.libraries.{library}").DRIVER
    return driver
