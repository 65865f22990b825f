"""The GPUs that CuPy reaches."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mldevices.devices.drivers import ROCM_BUILD, Driver, MemoryInfo, Probe, claimed, counted
from mldevices.devices.places import Place
from mldevices.extensions import package_of

if TYPE_CHECKING:
    import cupy


class CuPyDriver(Driver):
    @property
    def backend(self) -> str:
        return "rocm" if self.lib.cuda.runtime.is_hip else "cuda"

    def probe(self, backend: str) -> Probe:
        if backend != self.backend:
            return Probe(reason="not a ROCm build" if backend == "rocm" else ROCM_BUILD)
        self.check_fork()
        count = self.lib.cuda.runtime.getDeviceCount()
        self.start()
        return counted(count, "no GPU found")

    def parse(self, native: Any) -> tuple[Place, None] | None:
        if package_of(type(native)) == "cupy" and isinstance(native, self.lib.cuda.Device):
            return Place(self.backend, native.id), None
        return None

    def native(self, place: Place, handle: object = None) -> cupy.cuda.Device:
        device = self.lib.cuda.Device(None if place.backend == "unknown" else place.index)
        # The end of a `with device:` block would go back to GPU 0, and open a context there.
        if place in claimed and not self.lib.cuda.driver.ctxGetCurrent():
            device.use()
        return device

    def model(self, place: Place, handle: object) -> str:
        return str(self.lib.cuda.runtime.getDeviceProperties(place.index)["name"].decode())

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        return MemoryInfo(*self.native(place).mem_info)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or getattr(error, "status", None) == 2

    def synchronize(self, place: Place, handle: object) -> None:
        self.native(place).synchronize()

    def empty_cache(self, place: Place, handle: object) -> None:
        with self.native(place):
            super().empty_cache(place, handle)
            self.lib.get_default_memory_pool().free_all_blocks()
        self.lib.get_default_pinned_memory_pool().free_all_blocks()

    def make_current(self, place: Place, handle: object) -> None:
        self.native(place).use()

    def current(self, backend: str) -> int | None:
        if self._started_in != os.getpid() or backend != self.backend:
            return None
        try:
            return int(self.lib.cuda.runtime.getDevice())
        except self.lib.cuda.runtime.CUDARuntimeError:
            return None


DRIVER = CuPyDriver("cupy")
