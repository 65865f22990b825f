"""Where each array library can go. Importing a driver does not import its library.

This module has what the core asks of a `Driver`.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeVar

from mldevices.catalog import LIBRARIES
from mldevices.devices.places import Place, Target
from mldevices.errors import DeviceError, summarize
from mldevices.extensions import Extension, by_protocols
from mldevices.interrupts import raise_if_interrupt

_FORKED_WITHOUT_EXEC = 0x40


def _read(name: str) -> bytes:
    with open(f"/proc/self/{name}", "rb") as file:  # pathlib is slow to import.
        return file.read()


def is_forked() -> bool:
    return _is_forked(os.getpid())


@cache
def _is_forked(pid: int) -> bool:
    try:
        fields = _read("stat").rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def has_thread(prefix: bytes) -> bool:
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has just ended.
            if _read(f"task/{task}/comm").startswith(prefix):
                return True
    return False


def refusal(library: str) -> DeviceError:
    return DeviceError(
        f"{library} was started before this process forked, and can't work in the child. Start "
        "workers with multiprocessing.get_context('spawn'), or let them return host data and "
        "move it in the parent."
    )


T = TypeVar("T")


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


class VirtualDevice(NamedTuple):
    """A device that a plug-in adds to a library at run time.

    It is never chosen unasked, and its memory is the host's.
    """

    native: object
    lacks: Callable[[str], bool]
    memory: Callable[[], tuple[int | None, int | None]]


class Driver:
    """One library's view of the hardware. A `handle` is the user's own queue or sharding."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._started_in: int | None = None
        # Functions that empty the caches which this library's mover keeps for a place.
        self.caches: list[Callable[[Place], None]] = []
        self.virtual: dict[Place, VirtualDevice] = {}

    @property
    def lib(self) -> Any:
        return importlib.import_module(LIBRARIES[self.name].module)

    def obstacle(self, backend: str) -> str | None:
        """Return why `backend` can't work, if that shows without starting the library."""
        return None

    def probe(self, backend: str) -> Probe:
        """List the devices of `backend`. The caller turns an exception into a reason."""
        raise NotImplementedError

    def places(self) -> list[Place]:
        """For a library that the catalog lacks: return its places, the best first."""
        return []

    def place_at(self, backend: str, index: int) -> Place:
        """Return the place of a device that a probe has found."""
        return Place(backend, index)

    def why_not(self, place: Place) -> str | None:
        """Return why `place` is out of reach, where a probe of its backend wouldn't show it."""
        return None

    def parse(self, native: object) -> tuple[Place, Any] | None:
        """Return the place and handle that one of this library's objects, or a name, means."""
        return None

    def identify(self, named: Place, handle: object) -> Place:
        """Return the place's usual name, where this library knows it by another."""
        return named

    def native(self, place: Place, handle: object = None) -> Any:
        raise NotImplementedError

    def spell(self, place: Place) -> str:
        """Return a place as this library's users write it."""
        return str(place)

    def model(self, place: Place, handle: object) -> str:
        """Return the hardware's name."""
        return str(place)

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        if place in self.virtual:
            return MemoryInfo(*self.virtual[place].memory())
        return MemoryInfo(None, None)

    def lacks(self, dtype: str, place: Place) -> bool:
        """Return whether a virtual device goes without a dtype that the library has."""
        return place in self.virtual and self.virtual[place].lacks(dtype)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def synchronize(self, place: Place, handle: object) -> None:
        """Wait for queued work."""

    def empty_cache(self, place: Place, handle: object) -> None:
        for empty in self.caches:
            empty(place)

    def make_current(self, place: Place, handle: object) -> None:
        """Make `place` the library's default."""

    def current(self, backend: str) -> int | None:
        """Return the index of the library's default on `backend`, if known. Start nothing."""
        return None

    def is_compiling(self) -> bool:
        """Return whether what is computed now would be a constant of a compiled function."""
        return False

    def allows_threads(self, target: Target) -> bool:
        """Return whether a thread may move data there while the caller's uses the library."""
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
        self._started_in = self._started_in or os.getpid()

    def check_fork(self) -> None:
        if self._started_in is not None and self._started_in != os.getpid():
            raise refusal(self.name)


def ask(driver: Driver, subject: str, question: Callable[[], T]) -> T:
    """Return the answer, or raise the library's error as one of ours."""
    driver.check_fork()
    try:
        return question()
    except DeviceError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        raise DeviceError(f"{driver.name} failed on {subject}: {summarize(error)}") from error


def driver_for(library: str) -> Driver:
    return _cataloged(library) if library in LIBRARIES else _extended(by_protocols(library))


@cache
def _cataloged(library: str) -> Driver:
    driver: Driver = importlib.import_module(f"mldevices.devices.drivers.{library}").DRIVER
    return driver


@cache
def _extended(extension: Extension) -> Driver:
    driver: Driver = importlib.import_module("mldevices.devices.drivers.plugin").driver(extension)
    return driver


# The places that `gpu_device("free")` has given to this process.
claimed: set[Place] = set()


def find(module: str, name: str) -> Any:
    """Return what a dotted name means in an imported module, or None if this version lacks it."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        found = getattr(found, step, None)
    return found


def lacking(library: str, name: str, feature: str) -> DeviceError:
    """Return the error for a feature that needs a private name which the library no longer has."""
    return DeviceError(
        f"This version of {library} has no {name}, which mldevices needs to {feature}. "
        f"Upgrade mldevices, or install an earlier {library}."
    )


def words(text: str) -> set[str]:
    """Return the whole words of a name: ``"xla_cuda12"`` has "cuda", and ``"CpuDevice"`` "cpu"."""
    return {word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)}


GPU_BACKENDS = ("cuda", "rocm", "metal", "oneapi", "opencl")
ROCM_BUILD = "this is a ROCm build"
