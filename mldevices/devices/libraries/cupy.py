"""The GPUs that CuPy reaches."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mldevices.devices.driver import Driver, MemoryInfo, Place, Probe, counted

if TYPE_CHECKING:
    from mldevices.devices.values import Device


class CuPyDriver(Driver):
    name = "cupy"
    install = "pip install cupy-cuda13x, or the CuPy build for your GPU"

    @property
    def backend(self) -> str:
        return "rocm" if self.lib.cuda.runtime.is_hip else "cuda"

    def probe(self, backend: str) -> Probe:
        if backend != self.backend:
            return Probe(reason="not a ROCm build" if backend == "rocm" else "this is a ROCm build")
        self.check_fork()
        count = self.lib.cuda.runtime.getDeviceCount()
        self.start()
        return counted(count, "no GPU found")

    def parse(self, native: Any) -> tuple[Place, Any] | None:
        if type(native).__module__.startswith("cupy") and isinstance(native, self.lib.cuda.Device):
            return Place(self.backend, native.id), None
        return None

    def native(self, dev: Device) -> Any:
        return self.lib.cuda.Device(None if dev.backend == "unknown" else dev._place.index)

    def model(self, dev: Device) -> str:
        return str(self.lib.cuda.runtime.getDeviceProperties(dev.index)["name"].decode())

    def memory_info(self, dev: Device) -> MemoryInfo:
        return MemoryInfo(*self.native(dev).mem_info)

    def synchronize(self, dev: Device) -> None:
        self.native(dev).synchronize()

    def empty_cache(self, dev: Device) -> None:
        with self.native(dev):
            self.lib.get_default_memory_pool().free_all_blocks()
        self.lib.get_default_pinned_memory_pool().free_all_blocks()

    def make_current(self, dev: Device) -> None:
        self.native(dev).use()

    def current(self, backend: str) -> int | None:
        if self._started_in != os.getpid() or backend != self.backend:
            return None
        try:
            return int(self.lib.cuda.runtime.getDevice())
        except self.lib.cuda.runtime.CUDARuntimeError:
            return None


DRIVER = CuPyDriver()
