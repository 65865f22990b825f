"""The host, as NumPy sees it."""

import contextlib
import os

from mldevices.devices.drivers import Driver, MemoryInfo
from mldevices.devices.places import Place


def _pages(name: str) -> int | None:
    try:
        return os.sysconf(name) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


class NumPyDriver(Driver):
    def native(self, place: Place, handle: object = None) -> str:
        return "cpu"

    def model(self, place: Place, handle: object) -> str:
        import platform

        return f"{platform.machine()}, {os.cpu_count()} cores"

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        free = _pages("SC_AVPHYS_PAGES")
        # Linux also counts the file cache that it would give up.
        with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
            for line in lines:
                if line.startswith("MemAvailable:"):
                    free = int(line.split()[1]) * 1024
        return MemoryInfo(free, _pages("SC_PHYS_PAGES"))


DRIVER = NumPyDriver("numpy")
