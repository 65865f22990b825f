"""One device for each process of a distributed job."""

import os
from typing import Any, Unpack

from mldevices.catalog import LIBRARIES
from mldevices.devices import detection, selection
from mldevices.devices.drivers import driver_for
from mldevices.devices.named import device_beside
from mldevices.devices.options import options_of
from mldevices.devices.places import parse_index
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, warn

# The innermost launcher comes first: torchrun, mpirun or Flux may run inside a Slurm job.
_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)


def _local_rank() -> int | None:
    for name in _RANKS:
        value = os.environ.get(name, "").strip()
        if value not in ("", "-1"):  # Training scripts set -1 to mean "not distributed".
            try:
                return parse_index(value)
            except DeviceError as error:
                raise DeviceError(f"{name}: {error}") from None
    return None


class _LocalOptions(selection.SpecOptions, total=False):
    backend: Any


def local_device(**options: Unpack[_LocalOptions]) -> Device:
    """Return this process's own accelerator, and make it the libraries' current device.

    It knows torchrun, Slurm, MPI, PALS, Flux and ``jax.distributed``. Outside a launcher it
    gives what `gpu_device` gives.

    >>> from mldevices import use_device
    >>> with use_device("cpu"):
    ...     local_device()
    CPUDevice('cpu')
    """
    specs = (driver_for(name).launched() for name in LIBRARIES if detection.is_imported(name))
    launched = next(filter(None, specs), None)
    backend = options.pop("backend", launched)
    rank, force = _local_rank(), options.pop("force", False)
    choice = selection.choose(None, backend, force, options, claim=rank is None)
    dev = selection.announce(choice)
    if rank is not None and not launched and len(choice.indices) > 1:
        # A launcher may show a process all devices or only its own, so the rank wraps.
        index = choice.indices[rank % len(choice.indices)]
        dev = device_beside(dev, index, options_of(dev.adaptor))
        if rank >= len(choice.indices) and not choice.quiet:
            warn(
                f"Local rank {rank} shares {dev} with a lower rank, as only "
                f"{len(choice.indices)} devices are visible. Start fewer processes on each "
                "machine, or pass quiet=True if they are meant to share."
            )
    if dev._default_library:
        drivers = [driver_for(dev._default_library), *detection.drivers_in_use(dev._place)]
        for driver in dict.fromkeys(drivers):
            dev._ask(driver, driver.make_current)
    return dev
