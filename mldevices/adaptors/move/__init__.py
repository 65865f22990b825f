"""A move, from the structure that is piped to its result: the fast path, or else the general."""

from typing import Any

from mldevices.adaptors.move import fast_path
from mldevices.catalog import LIBRARIES
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.driver import driver_for
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, summarize, warn
from mldevices.interrupts import raise_if_interrupt


def move(x: Any, dev: Device, snapshot: bool = False) -> Any:
    """Return `x` on `dev`. A `snapshot` also copies what didn't change, as its source is reused."""
    fault = ""
    try:
        moved = fast_path.try_move(x, dev, snapshot)
        if moved is not fast_path.DECLINED:
            return moved
    except Exception as error:  # The general path will meet it too, and can name the leaf.
        raise_if_interrupt(error)
        if not isinstance(error, DeviceError) and not _is_out_of_memory(error):
            fault = summarize(error)

    from mldevices.adaptors.move import general  # Plain batches never need it loaded.

    moved = general.move(x, dev, snapshot)
    if fault:
        warn(
            f"The move worked, but only at a second try, after {fault}. If this happens each "
            "time, please report it to mldevices."
        )
    return moved


def _is_out_of_memory(error: Exception) -> bool:
    imported = filter(detection.is_imported, LIBRARIES)
    return any(driver_for(library).is_out_of_memory(error) for library in imported)
