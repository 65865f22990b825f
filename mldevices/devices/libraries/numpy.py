"""The host, as NumPy sees it."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING

from mldevices.devices.driver import Driver, MemoryInfo

if TYPE_CHECKING:
    from mldevices.devices.values import Device


def _pages(name: str) -> int | None:
    try:
        return os.sysconf(name) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


class NumPyDriver(Driver):
    name = "numpy"
    install = "pip install numpy"

    def native(self, dev: Device) -> str:
        return "cpu"

    def model(self, dev: Device) -> str:
        import platform

        return f"{platform.machine()}, {os.cpu_count()} cores"

    def memory_info(self, dev: Device) -> MemoryInfo:
        free = _pages("SC_AVPHYS_PAGES")
        # Linux also counts the file cache that it would give up.
        with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
            for line in lines:
                if line.startswith("MemAvailable:"):
                    free = int(line.split()[1]) * 1024
        return MemoryInfo(free, _pages("SC_PHYS_PAGES"))


DRIVER = NumPyDriver()
