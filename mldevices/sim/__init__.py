"""The simulated GPU, in torch, in JAX, and for plain NumPy data.

The rest of mldevices knows it through `catalog.SIMULATOR`, and calls only the three functions here.
Starting it in a library adds a `VirtualDevice` to that library's driver.
"""

import importlib
import os

from mldevices.devices import detection
from mldevices.devices.drivers import driver_for
from mldevices.extensions import SIMULATOR
from mldevices.sim import jax, recorder
from mldevices.sim.recorder import PLACE


def library() -> str:
    """Return the library that NumPy data joins on the simulated GPU."""
    jax.make_room()  # JAX may be imported later.
    return next(filter(detection.is_users, ("torch", "jax")), SIMULATOR.library)


def named() -> None:
    """Note that a spec has named the simulated GPU."""
    recorder.process.is_named |= not recorder.recordings


def start(library: str) -> str | None:
    """Start the simulated GPU in a library, or return why that can't be."""
    if PLACE in driver_for(library).virtual:
        return None
    if library == "jax":
        return jax.start()
    return _start_in_torch() if library == "torch" else "it has no simulated GPU"


def _start_in_torch() -> str | None:
    torch = driver_for("torch").lib
    if SIMULATOR.cuda_variable in os.environ:
        return "under `mldevices sim` it has simulated CUDA instead; name 'cuda'"
    holder = torch.device("privateuseone").type
    if holder not in (SIMULATOR.name, "privateuseone"):
        return f"it has one key for a plug-in device, and {holder!r} holds that"
    if not hasattr(torch._C, "_acc"):
        return f"version {torch.__version__} is too old for the simulated GPU; upgrade it"
    importlib.import_module("mldevices.sim.torch.plugin")
    return None
