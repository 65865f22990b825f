"""``mldevices bench``: transfer rates to and from a device."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from mldevices.devices.detection import default_library
from mldevices.devices.named import cpu_device
from mldevices.devices.selection import as_device
from mldevices.errors import DeviceError, format_bytes, format_table

_LIMITS = {"mib": 4096, "repeats": 1000}


def _timed(work: Callable[[Any], Any], x: Any, wait: Callable[[], None]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(x)
    wait()
    return result, time.perf_counter() - start


def gather(args: Namespace) -> dict[str, Any]:
    import numpy as np
    from tqdm import tqdm

    for name, limit in _LIMITS.items():
        if not 1 <= getattr(args, name) <= limit:
            raise DeviceError(f"--{name} must be from 1 to {limit}.")
    options = {"library": args.library} if args.library else {}
    dev = as_device(args.device, **options).with_options(dtype=None)
    home = cpu_device(library="numpy")
    sizes, rows = sorted({4 << 10, 1 << 20, args.mib << 20}), []
    with tqdm(
        total=len(sizes) * (args.repeats + 1), unit="trip", leave=False, desc=dev._spec
    ) as bar:
        for size in sizes:
            data = np.random.default_rng(0).random(size // 4, "float32")
            trips = []
            for _ in range(args.repeats + 1):
                there, up = _timed(dev, data, dev.synchronize)
                back, down = _timed(home, there, lambda: None)
                if not np.array_equal(back, data):
                    raise DeviceError(f"The data that came back from {dev} differs from what went.")
                trips.append((up, down))
                bar.update()
            up, down = map(statistics.median, zip(*trips[1:], strict=True))  # The first warms up.
            rows.append({"bytes": size, "to_device": size / up, "to_host": size / down})
    shared = bool(np.shares_memory(back, data))
    library = default_library(dev._target)
    return {"device": dev._spec, "library": library, "shared": shared, "rates": rows}


def render(found: dict[str, Any]) -> str:
    rows = [("size", f"to {found['device']}", "to the host")]
    for row in found["rates"]:
        up, down = (f"{format_bytes(row[key])}/s" for key in ("to_device", "to_host"))
        rows.append((format_bytes(row["bytes"]), up, down))
    note = "\nNothing was copied, as this device is the host." if found["shared"] else ""
    return f"{format_table(rows)}\n\nMedians for NumPy data, through {found['library']}.{note}"
