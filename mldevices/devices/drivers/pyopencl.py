"""The OpenCL devices, with one context and one queue for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from mldevices.devices.drivers import Driver, MemoryInfo, Probe
from mldevices.devices.places import Place
from mldevices.errors import DeviceError

if TYPE_CHECKING:
    import pyopencl as cl

_NO_DRIVER = "no OpenCL driver found (install your GPU's, or pip install 'pyopencl[pocl]')"


class PyOpenCLDriver(Driver):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._devices: list[cl.Device] | None = None
        # These outlive `forget`: arrays on one device must stay usable together.
        self.queues: dict[cl.Device, cl.CommandQueue] = {}

    def devices(self) -> list[cl.Device]:
        """Return the devices of all platforms, GPUs first."""
        devices = self._devices
        if devices is None:
            self.start()
            devices = [d for p in self._listed(self.lib.get_platforms) for d in self._of(p)]
            devices.sort(key=lambda device: not self._is_gpu(device))
            self._devices = devices
        return devices

    def _of(self, platform: cl.Platform) -> list[cl.Device]:
        return self._listed(platform.get_devices)

    def _listed(self, ask: Callable[[], Iterable[object]]) -> list[Any]:
        try:
            return list(ask())
        except self.lib.Error:  # OpenCL reports "none" as an error.
            return []

    def _is_gpu(self, device: cl.Device) -> bool:
        return bool(device.type & self.lib.device_type.GPU)

    def probe(self, backend: str) -> Probe:
        devices = self.devices()
        reason = "no device is a GPU; backend='opencl' uses one anyway" if devices else _NO_DRIVER
        return Probe(tuple(range(len(devices))), reason, sum(map(self._is_gpu, devices)))

    def place_of(self, device: cl.Device) -> Place:
        devices = self.devices()
        while device not in devices:
            device = device.parent_device  # Users may have split a device.
        return Place("opencl", devices.index(device))

    def parse(self, native: Any) -> tuple[Place, cl.CommandQueue | None] | None:
        cl = self.lib
        if isinstance(native, cl.Context):
            if len(native.devices) > 1:
                raise DeviceError("This OpenCL context has several devices. Pass a queue instead.")
            native = cl.CommandQueue(native)
        if isinstance(native, cl.CommandQueue):
            return self.place_of(native.device), native
        return (self.place_of(native), None) if isinstance(native, cl.Device) else None

    def native(self, place: Place, handle: cl.CommandQueue | None = None) -> cl.CommandQueue:
        self.check_fork()
        if handle is not None:
            return handle
        device = self.devices()[place.index]
        if device not in self.queues:
            self.queues.setdefault(device, self.lib.CommandQueue(self.lib.Context([device])))
        return self.queues[device]

    def model(self, place: Place, handle: cl.CommandQueue | None) -> str:
        return str(self.devices()[place.index].name.strip())

    def memory_info(self, place: Place, handle: cl.CommandQueue | None) -> MemoryInfo:
        # OpenCL has no portable way to ask how much is free.
        return MemoryInfo(None, self.devices()[place.index].global_mem_size)

    def is_out_of_memory(self, error: Exception) -> bool:
        codes = self.lib.status_code
        return isinstance(error, MemoryError) or getattr(error, "code", None) in (
            codes.MEM_OBJECT_ALLOCATION_FAILURE,
            codes.OUT_OF_RESOURCES,
            codes.OUT_OF_HOST_MEMORY,
            codes.INVALID_BUFFER_SIZE,
        )

    def synchronize(self, place: Place, handle: cl.CommandQueue | None) -> None:
        self.native(place, handle).finish()

    def forget(self) -> None:
        self._devices = None


DRIVER = PyOpenCLDriver("pyopencl")
