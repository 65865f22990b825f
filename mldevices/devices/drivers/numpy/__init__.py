"""The host, as NumPy sees it."""

import contextlib
import os
import sys

from mldevices.devices.drivers import Driver, MemoryInfo
from mldevices.devices.places import Place


def _pages(name: str) -> int | None:
    try:
        return os.sysconf(name) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


def _memory_on_windows() -> MemoryInfo:
    import ctypes

    # MEMORYSTATUSEX starts with its own size. The total and the free bytes follow the first eight.
    status = (ctypes.c_uint64 * 8)(64)
    if not ctypes.CDLL("kernel32").GlobalMemoryStatusEx(status):
        return MemoryInfo(None, None)
    return MemoryInfo(status[2], status[1])


class NumPyDriver(Driver):
    def native(self, place: Place, handle: object = None) -> str:
        return "cpu"

    def model(self, place: Place, handle: object) -> str:
        import platform

        return f"{platform.machine()}, {os.cpu_count()} cores"

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        if sys.platform == "win32":
            return _memory_on_windows()
        free = _pages("SC_AVPHYS_PAGES")
        # Linux also counts the file cache that it would give up.
        with contextlib.suppress(OSError), open("/proc/meminfo") as lines:
            for line in lines:
                if line.startswith("MemAvailable:"):
                    free = int(line.split()[1]) * 1024
        return MemoryInfo(free, _pages("SC_PHYS_PAGES"))


DRIVER = NumPyDriver("numpy")
