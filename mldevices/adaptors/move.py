"""A move, from what is piped to its result: the fast path, or else the transaction."""

from typing import Any

from mldevices.adaptors import fast
from mldevices.catalog import LIBRARIES
from mldevices.devices import detection
from mldevices.devices.drivers import driver_for
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, summarize, warn
from mldevices.interrupts import raise_if_interrupt


def move(x: object, dev: Device, snapshot: bool = False) -> Any:
    """Return `x` on `dev`. A `snapshot` also copies what didn't change, as its source is reused."""
    fault = ""
    try:
        moved = fast.try_move(x, dev, snapshot)
        if moved is not fast.DECLINED:
            return moved
    except Exception as error:  # The transaction will meet it too, and can name the leaf.
        raise_if_interrupt(error)
        if not isinstance(error, DeviceError) and not _is_out_of_memory(error):
            fault = summarize(error)

    from mldevices.adaptors import transaction  # Plain batches never need it loaded.

    moved = transaction.move(x, dev, snapshot)
    if fault:
        warn(
            f"The move worked, but only at a second try, after {fault}. If this happens each "
            "time, please report it to mldevices."
        )
    return moved


def _is_out_of_memory(error: Exception) -> bool:
    imported = filter(detection.is_imported, LIBRARIES)
    return any(driver_for(library).is_out_of_memory(error) for library in imported)
