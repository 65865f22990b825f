"""The devices that MLX reaches."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from mldevices.devices.driver import HOST, Driver, MemoryInfo, Place, Probe, counted

if TYPE_CHECKING:
    from mldevices.devices.values import Device

METAL = Place("metal")


class MLXDriver(Driver):
    name = "mlx"
    install = "pip install mlx"

    def obstacle(self, backend: str) -> str | None:
        hopeless = backend == "metal" and sys.platform != "darwin" and "mlx.core" not in sys.modules
        return "Metal needs macOS" if hopeless else None

    def probe(self, backend: str) -> Probe:
        return counted(int(self.lib.metal.is_available()), "no Metal GPU found")

    def parse(self, native: Any) -> tuple[Place, Any] | None:
        mx = self.lib
        if isinstance(native, mx.Device | mx.DeviceType):
            return (HOST if getattr(native, "type", native) == mx.cpu else METAL), None
        return None

    def native(self, dev: Device) -> Any:
        mx = self.lib
        if dev.backend == "unknown":
            return mx.default_device()
        return mx.Device(mx.gpu if dev._place == METAL else mx.cpu)

    def model(self, dev: Device) -> str:
        return str(self.lib.device_info(self.native(dev))["device_name"])

    def memory_info(self, dev: Device) -> MemoryInfo:
        mx = self.lib
        total = mx.device_info(self.native(dev)).get("max_recommended_working_set_size")
        if total is None:
            return MemoryInfo(None, None)
        return MemoryInfo(max(total - mx.get_active_memory() - mx.get_cache_memory(), 0), total)

    def synchronize(self, dev: Device) -> None:
        self.lib.synchronize(self.lib.default_stream(self.native(dev)))

    def empty_cache(self, dev: Device) -> None:
        self.lib.clear_cache()

    def make_current(self, dev: Device) -> None:
        self.lib.set_default_device(self.native(dev))


DRIVER = MLXDriver()
