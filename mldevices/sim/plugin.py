"""The `sim` device as a plug-in. It has arrays of its own, and starts in torch or JAX on demand."""

import importlib
import os
import sys
from typing import Any

import numpy as np

from mldevices.devices import detection
from mldevices.devices.drivers import driver_for
from mldevices.devices.drivers.jax import DRIVER as JAX
from mldevices.extensions import SharedBackend
from mldevices.plugins import ArrayLibrary
from mldevices.sim import recorder
from mldevices.sim.numpy import LIBRARY, Array, upload
from mldevices.sim.settings import is_under_the_command, settings


class Sim(ArrayLibrary, SharedBackend):
    array, backend = Array, "sim"

    def places(self) -> list[str]:
        return ["sim:0"]

    def dtype(self, x: Array) -> str:
        return str(x.dtype.name)

    def place(self, x: Array) -> str:
        return "sim:0"

    def holds(self, dtype: str, place: str) -> bool:
        return not recorder.lacks(dtype)

    def export(self, x: Array) -> np.ndarray:
        return x.get()

    def upload(self, host: np.ndarray, place: str) -> Array:
        return upload(host)

    def cast(self, x: Array, dtype: str) -> Any:
        return x.astype(dtype)

    def memory_info(self, place: str) -> tuple[int | None, int | None]:
        return recorder.memory()

    def library(self) -> str:
        make_room_in_jax()  # JAX may be imported later.
        return next(filter(detection.is_users, ("torch", "jax")), LIBRARY)

    def start(self, library: str) -> str | None:
        if recorder.PLACE in driver_for(library).virtual:
            return None
        if library == "jax":
            return _start_in_jax()
        return _start_in_torch() if library == "torch" else "it has no simulated GPU"

    def note_named(self) -> None:
        recorder.process.is_named |= not recorder.recordings


def make_room_in_jax() -> None:
    """Have JAX start with a second CPU device, unless the user has said how many."""
    if "host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return
    if "jax" not in sys.modules:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    elif JAX.lib.config.jax_num_cpu_devices < 0 and JAX.is_idle():
        JAX.lib.config.update("jax_num_cpu_devices", 2)


def _start_in_jax() -> str | None:
    """JAX's last CPU device plays the simulated GPU."""
    make_room_in_jax()
    cpus = JAX.devices("cpu")
    if len(cpus) < 2:
        return "it has started with one CPU device; set JAX_NUM_CPU_DEVICES=2"
    recorder.add_to(JAX, cpus[-1])
    JAX.empty_cache(recorder.PLACE, None)  # The mover has known that device by another name.
    return None


def _start_in_torch() -> str | None:
    torch = driver_for("torch").lib
    if is_under_the_command():
        profile = settings().profile
        return (
            f"under `mldevices sim` it has simulated {profile.title} instead; "
            f"name {profile.backend!r}"
        )
    holder = torch.device("privateuseone").type
    if holder not in ("sim", "privateuseone"):
        return f"it has one key for a plug-in device, and {holder!r} holds that"
    if not hasattr(torch._C, "_acc"):
        return f"version {torch.__version__} is too old for the simulated GPU; upgrade it"
    importlib.import_module("mldevices.sim.torch.plugin")
    return None
