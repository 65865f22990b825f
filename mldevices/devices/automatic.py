"""The best accelerator, when nothing names one."""

from typing import NamedTuple

from mldevices.catalog import LIBRARIES
from mldevices.devices.hardware import detection

ADVICE = "Run `mldevices` for each backend's reason."


class Found(NamedTuple):
    backend: str
    library: str
    indices: tuple[int, ...]


def find(library: str | None) -> Found | str:
    """Return the best backend, or else one line on why there is none."""
    capable = [name for name in LIBRARIES if name != "numpy"]
    users = [name for name in capable if detection.is_users(name)]
    # Arrays of these libraries would be stranded by an accelerator that they can't reach.
    stranded = [name for name in users if "cpu" in LIBRARIES[name].backends]
    rounds = [[library]] if library else [users] if stranded else [users, capable]
    reasons: dict[str, str] = {}
    for libraries in rounds:
        for backend in detection.AUTOMATIC:
            for name in detection.libraries_for(backend):
                if name not in libraries or not (library or detection.is_installed(name)):
                    continue
                if backend == "plugin" and not detection.is_imported(name):
                    continue
                found = detection.probe(name, backend, wanted=name == library)
                if found.automatic:
                    return Found(backend, name, found.automatic)
                if found.reason != detection.ROCM_BUILD:  # Its reason for ROCm says more.
                    reasons.setdefault(name, found.reason)
    told = "; ".join(f"{name}: {_short(reason)}" for name, reason in reasons.items())
    if stranded and not library and any(map(detection.is_installed, set(capable) - set(users))):
        told += f". Others were not asked, as the program uses {' and '.join(stranded)}"
    if told:
        return f"{told}."
    return f"{library} has no GPU backend." if library else "No library for a GPU is installed."


def _short(reason: str) -> str:
    return reason.rstrip(".") if len(reason) <= 140 else f"{reason[:137]}.."
