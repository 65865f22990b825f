"""The devices that MLX reaches."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from mldevices.devices.drivers import Driver, MemoryInfo, Probe, counted
from mldevices.devices.places import HOST, Place
from mldevices.errors import DeviceError

if TYPE_CHECKING:
    import mlx.core

METAL, CUDA = Place("metal"), Place("cuda")


class MLXDriver(Driver):
    def obstacle(self, backend: str) -> str | None:
        hopeless = backend == "metal" and sys.platform != "darwin" and "mlx.core" not in sys.modules
        return "Metal needs macOS" if hopeless else None

    def probe(self, backend: str) -> Probe:
        return counted(int(self.lib.metal.is_available()), "no Metal GPU found")

    def parse(self, native: object) -> tuple[Place, None] | None:
        mx = self.lib
        if not isinstance(native, mx.Device | mx.DeviceType):
            return None
        if getattr(native, "type", native) == mx.cpu:
            return HOST, None
        if self.gpu() == CUDA:
            raise DeviceError(
                "MLX's GPU is a CUDA one here, and mldevices can't move data there with MLX. "
                'Pass cpu_device(library="mlx"): MLX computes on its default device either way.'
            )
        return METAL, None

    def gpu(self) -> Place | None:
        """Return what ``mx.gpu`` stands for, if anything."""
        if self.lib.metal.is_available():
            return METAL
        return CUDA if self.lib.cuda.is_available() else None

    def native(self, place: Place, handle: object = None) -> mlx.core.Device:
        mx = self.lib
        if place.backend == "unknown":
            return mx.default_device()
        return mx.Device(mx.cpu if place == HOST else mx.gpu)

    def model(self, place: Place, handle: object) -> str:
        return str(self.lib.device_info(self.native(place))["device_name"])

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        mx = self.lib
        total = mx.device_info(self.native(place)).get("max_recommended_working_set_size")
        if total is None:
            return MemoryInfo(None, None)
        return MemoryInfo(max(total - mx.get_active_memory() - mx.get_cache_memory(), 0), total)

    def is_out_of_memory(self, error: Exception) -> bool:
        is_allocators = str(error).startswith(("[malloc]", "[metal::malloc]"))
        return is_allocators or super().is_out_of_memory(error)

    def synchronize(self, place: Place, handle: object) -> None:
        self.lib.synchronize(self.lib.default_stream(self.native(place)))

    def empty_cache(self, place: Place, handle: object) -> None:
        self.lib.clear_cache()

    def make_current(self, place: Place, handle: object) -> None:
        self.lib.set_default_device(self.native(place))


DRIVER = MLXDriver("mlx")
