"""In JAX, a second CPU device plays the simulated GPU."""

import os
import sys

from mldevices.devices.drivers.jax import DRIVER
from mldevices.sim import recorder


def make_room() -> None:
    """Have JAX start with a second CPU device, unless the user has said how many."""
    if "host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        return
    if "jax" not in sys.modules:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    elif DRIVER.is_idle() and DRIVER.lib.config.jax_num_cpu_devices < 0:
        DRIVER.lib.config.update("jax_num_cpu_devices", 2)


def start() -> str | None:
    make_room()
    cpus = DRIVER.devices("cpu")
    if len(cpus) < 2:
        return "it has started with one CPU device; set JAX_NUM_CPU_DEVICES=2"
    recorder.add_to(DRIVER, cpus[-1])
    DRIVER.empty_cache(recorder.PLACE, None)  # The mover has known that device by another name.
    return None
