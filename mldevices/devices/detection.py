"""Which library reaches which device, asked once and remembered, and the best of them."""

import importlib.util
import os
import sys
import threading
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

from mldevices import extensions
from mldevices.catalog import LIBRARIES
from mldevices.devices.drivers import ROCM_BUILD, Driver, Probe, driver_for
from mldevices.devices.places import HOST, Place, Target
from mldevices.errors import DeviceError, summarize
from mldevices.interrupts import raise_if_interrupt

# The order of the automatic choice. A TPU that is chosen becomes an `xla` device.
AUTOMATIC = ("cuda", "rocm", "metal", "oneapi", "plugin", "tpu", "opencl")

_probes: dict[tuple[str, str], Probe] = {}
# The libraries that we imported to probe them. The automatic choice prefers the user's own imports.
_imported_by_us: set[str] = set()


@cache
def _lock(pid: int) -> AbstractContextManager[bool]:
    """Return this process's lock. A forked child needs a new one, as the parent's may be held."""
    return threading.RLock()


def is_imported(library: str) -> bool:
    return library not in LIBRARIES or sys.modules.get(LIBRARIES[library].module) is not None


def is_users(library: str) -> bool:
    return is_imported(library) and library not in _imported_by_us


def adopt(library: str) -> None:
    """Note that the user's data is in `library`, whoever imported it."""
    _imported_by_us.discard(library)


def is_installed(library: str) -> bool:
    package = LIBRARIES[library].module.partition(".")[0]
    if package in sys.modules:
        return sys.modules[package] is not None
    try:
        return importlib.util.find_spec(package) is not None
    except ImportError:
        return False


def libraries_for(backend: str) -> list[str]:
    """Return the libraries that know `backend`, the user's imported ones first."""
    names = [name for name, library in LIBRARIES.items() if backend in library.backends]
    # Plug-ins are offered only for backends of their own, so installing one changes no choice.
    others = list(extensions.ADDED) if backend == "plugin" else []
    return [*others, *sorted(names, key=lambda name: not is_users(name))]


def reaches_host(library: str) -> bool:
    known = LIBRARIES.get(library)
    return HOST.backend in known.backends if known else not why_not(library, HOST)


def probe(library: str, backend: str, *, wanted: bool = True) -> Probe:
    """Return what `library` has on `backend`.

    Unless it is `wanted` or imported, a library that would claim memory when asked is not asked.
    """
    driver = driver_for(library)
    known = _probes.get((library, backend))
    if known is not None:
        return known
    if library not in LIBRARIES:
        return _ask(driver, backend)
    if not is_installed(library):
        usual = backend not in ("rocm", "oneapi", "tpu")  # A plain `pip install` lacks these.
        advice = LIBRARIES[library].install if usual else f"install its build for {backend}"
        return Probe(reason=f"not installed ({advice})")
    if backend == "plugin":  # One can be registered at any time.
        return _ask(driver, backend)
    with _lock(os.getpid()):
        if (library, backend) not in _probes:
            asleep = LIBRARIES[library].greedy and not wanted and not is_imported(library)
            if asleep and not driver.obstacle(backend):
                return Probe(reason=f"installed but not started; import {library} first")
            _probes[library, backend] = _ask(driver, backend)
        return _probes[library, backend]


def _ask(driver: Driver, backend: str) -> Probe:
    try:
        obstacle = driver.obstacle(backend)
        if obstacle:
            return Probe(reason=obstacle)
        if backend != "cpu" and not is_imported(driver.name):
            _imported_by_us.add(driver.name)
        if backend == "cpu" and driver.name in LIBRARIES:
            return Probe((0,) if driver.lib else ())  # One that fails to import has no CPU either.
        return driver.probe(backend)
    except Exception as error:
        raise_if_interrupt(error)
        return Probe(reason=summarize(error))


def shared_backend(place: Place) -> extensions.SharedBackend | None:
    """Return the plug-in that adds `place`, if other libraries' arrays can be there too."""
    return extensions.shared_backend(str(place.detail)) if place.backend == "plugin" else None


def why_not(library: str, place: Place) -> str | None:
    """Return why `library` can't reach `place`, or None if it can."""
    if place.backend == "unknown":
        return None
    if library not in LIBRARIES:
        return driver_for(library).why_not(place)
    if (shared := shared_backend(place)) and is_installed(library):
        if place.index:
            return out_of_range(place, (0,))
        return shared.start(library)
    if place.backend not in LIBRARIES[library].backends:
        return f"it has no {place.backend} backend"
    found = probe(library, place.backend)
    if not found.indices:
        return found.reason
    if place.index in found.indices or (place.backend == "xla" and place.detail is not None):
        return driver_for(library).why_not(place)
    return out_of_range(place, found.indices)


def out_of_range(place: Place, indices: tuple[int, ...]) -> str:
    known = ", ".join(str(place._replace(index=i)) for i in indices)
    return f"index {place.index} is out of range; choose from: {known}"


def require(library: str, place: Place) -> None:
    reason = why_not(library, place)
    if reason:
        others = ", ".join(map(repr, libraries_for(place.backend)))
        raise DeviceError(
            f"{library} cannot reach {place}: {reason}. Libraries for {place.backend}: {others}."
        )


def first_library(place: Place) -> str:
    """Return the first library that reaches `place`, or raise with each one's reason."""
    reasons = []
    shared = shared_backend(place)
    for library in [shared.library()] if shared else libraries_for(place.backend):
        reason = why_not(library, place)
        if reason is None:
            return library
        reasons.append(f"{library}: {reason}")
    raise DeviceError(f"Cannot use {place}. {'; '.join(reasons)}.")


def default_library(target: Target) -> str:
    """Return the library in which new arrays are made at `target`."""
    if target.library:
        return target.library
    if target.place.backend in ("cpu", "unknown"):
        return "numpy"
    return target.default_library or first_library(target.place)


def drivers_in_use(place: Place) -> list[Driver]:
    """Return the drivers that may have work or memory at `place`, starting none."""
    plugins = [name for name, extension in list(extensions.ADDED.items()) if extension.plugin]
    names = dict.fromkeys([*libraries_for(place.backend), *plugins])
    drivers = (driver_for(name) for name in names if is_imported(name))
    return [d for d in drivers if not d.is_idle() and not why_not(d.name, place)]


def forget() -> None:
    with _lock(os.getpid()):
        for library in {library for library, _ in _probes}:
            driver_for(library).forget()
        _probes.clear()
        # A later `import` of these by the user leaves no trace, so they now count as the user's.
        _imported_by_us.difference_update(libraries_for("cpu"))


ADVICE = "Run `mldevices` for each backend's reason."


class Found(NamedTuple):
    backend: str
    library: str
    indices: tuple[int, ...]


def find(library: str | None) -> Found | str:
    """Return the best backend, or else one line on why there is none."""
    capable = [name for name in LIBRARIES if name != "numpy"]
    users = [name for name in capable if is_users(name)]
    # Arrays of these libraries would be stranded by an accelerator that they can't reach.
    stranded = [name for name in users if "cpu" in LIBRARIES[name].backends]
    rounds = [[library]] if library else [users] if stranded else [users, capable]
    reasons: dict[str, str] = {}
    for libraries in rounds:
        for backend in AUTOMATIC:
            for name in libraries_for(backend):
                if name not in libraries or not (library or is_installed(name)):
                    continue
                if backend == "plugin" and not is_imported(name):
                    continue
                found = probe(name, backend, wanted=name == library)
                if found.automatic:
                    return Found(backend, name, found.automatic)
                if found.reason != ROCM_BUILD:  # The probe of ROCm will give a better reason.
                    reasons.setdefault(name, found.reason)
    told = "; ".join(f"{name}: {_short(reason)}" for name, reason in reasons.items())
    if stranded and not library and any(map(is_installed, set(capable) - set(users))):
        told += f". Others were not asked, as the program uses {' and '.join(stranded)}"
    if told:
        return f"{told}."
    return f"{library} has no GPU backend." if library else "No library for a GPU is installed."


def _short(reason: str) -> str:
    return reason.rstrip(".") if len(reason) <= 140 else f"{reason[:137]}.."
