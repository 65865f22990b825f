"""The devices that torch reaches."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from mldevices.devices.drivers import ROCM_BUILD, Driver, MemoryInfo, Probe, counted
from mldevices.devices.places import HOST, NOWHERE, TORCH_TYPES, Place, Target

if TYPE_CHECKING:
    import torch

# These allocators raise a plain RuntimeError: the CPU's, the CPU's on Windows, and Metal's two.
_OUT_OF_MEMORY = (
    "Error code 12 (",
    "DefaultCPUAllocator: not enough memory",
    "MPS backend out of memory",
    "Invalid buffer size: ",
)


class TorchDriver(Driver):
    # A package that gives torch a GPU of its own clears this. torch's version label and the
    # system's driver then say nothing of what works.
    uses_system_gpus = True

    def obstacle(self, backend: str) -> str | None:
        if backend == "cpu" or "torch" in sys.modules or not self.uses_system_gpus:
            return None
        # Importing torch takes seconds; its version label often gives the answer.
        from importlib import metadata

        if backend == "metal":
            return None if sys.platform == "darwin" else "Metal needs macOS"
        labels = [dist.version for dist in metadata.distributions(name="torch")]
        return "this is a CPU-only build" if labels and labels[0].endswith("+cpu") else None

    def place_at(self, backend: str, index: int) -> Place:
        return Place(backend, index, self._plugin() if backend == "plugin" else None)

    def probe(self, backend: str) -> Probe:
        torch = self.lib
        if backend == "metal":
            mps = torch.backends.mps
            reason = "no Metal GPU found" if mps.is_built() else "this build has no Metal support"
            return counted(int(mps.is_available()), reason)
        if backend == "oneapi":
            return counted(torch.xpu.device_count(), "no Intel GPU, or a build without XPU")
        if backend == "plugin":
            module = getattr(torch, self._plugin(), None)
            found = counted(module.device_count() if module else 0, "no plug-in device")
            return found._replace(accelerators=0) if self.virtual else found
        if bool(torch.version.hip) != (backend == "rocm"):
            return Probe(reason=ROCM_BUILD if torch.version.hip else "not a ROCm build")
        built = torch.version.hip or torch.version.cuda
        # Unlike `is_available`, this asks NVML, which leaves CUDA usable after a fork.
        count = torch.cuda.device_count()
        needs_driver = torch.version.cuda and self.uses_system_gpus
        if count and needs_driver and (old := _why_driver_is_too_old(torch.version.cuda)):
            return Probe(reason=old)
        return counted(count, "no GPU or no driver found" if built else "this is a CPU-only build")

    def why_not(self, place: Place) -> str | None:
        others = place.backend == "plugin" and not self.parse(place.detail)
        return f"it has no {place.detail} backend" if others else None

    def _plugin(self) -> str:
        return str(self.lib.device("privateuseone").type)

    def place_of(self, device: torch.device) -> Place:
        kind, index = device.type, device.index or 0
        if kind == "cpu":
            return HOST
        if kind == "meta":
            return NOWHERE
        if kind == "cuda":
            return Place("rocm" if sys.modules["torch"].version.hip else "cuda", index)
        for backend, name in TORCH_TYPES.items():
            if name == kind:
                return Place(backend, index)
        return Place("plugin", index, kind)

    def parse(self, native: Any) -> tuple[Place, None] | None:
        torch = self.lib
        if isinstance(native, str):
            known = native == self._plugin() and hasattr(torch, native)
            return (Place("plugin", 0, native), None) if known else None
        if not isinstance(native, torch.device):
            return None
        place = self.place_of(native)
        if native.index is None:
            place = place._replace(index=self.current(place.backend) or 0)
        return place, None

    def native(self, place: Place, handle: object = None) -> torch.device:
        return _device_at(place)

    def spell(self, place: Place) -> str:
        return str(self.native(place))

    def _call(self, place: Place, function: str, *args: object) -> Any:
        """Call `torch.cuda.<function>` or its like, if that kind of device has it."""
        found = getattr(getattr(self.lib, self.native(place).type, None), function, None)
        return found(*args) if found else None

    def model(self, place: Place, handle: object) -> str:
        if place.backend == "metal" and hasattr(self.lib.backends.mps, "get_name"):  # Not in 2.8.
            return str(self.lib.backends.mps.get_name())
        return str(self._call(place, "get_device_name", place.index) or self.native(place))

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        if place.backend == "metal":
            total = self.lib.mps.recommended_max_memory()
            return MemoryInfo(max(total - self.lib.mps.driver_allocated_memory(), 0), total)
        try:
            return MemoryInfo(*(self._call(place, "mem_get_info", place.index) or (None, None)))
        except RuntimeError as error:
            if "support querying the available free memory" not in str(error):
                raise
        # Intel's integrated GPUs can't tell, nor can some others of Intel's.
        return MemoryInfo(None, self.lib.xpu.get_device_properties(place.index).total_memory)

    def is_out_of_memory(self, error: Exception) -> bool:
        if isinstance(error, MemoryError | self.lib.OutOfMemoryError):
            return True
        is_cudas = getattr(error, "error_code", None) == 2
        return is_cudas or any(text in str(error) for text in _OUT_OF_MEMORY)

    def synchronize(self, place: Place, handle: object) -> None:
        if place.backend == "metal":
            self.lib.mps.synchronize()
        elif place != HOST and self._call(place, "is_initialized") is not False:
            self._call(place, "synchronize", place.index)

    def empty_cache(self, place: Place, handle: object) -> None:
        super().empty_cache(place, handle)
        self._call(place, "empty_cache")

    def make_current(self, place: Place, handle: object) -> None:
        if place != HOST:
            self._call(place, "set_device", place.index)

    def current(self, backend: str) -> int | None:
        if backend not in ("cuda", "rocm", "oneapi"):
            return None
        module = getattr(self.lib, TORCH_TYPES[backend])
        return int(module.current_device()) if module.is_initialized() else None

    def allows_threads(self, target: Target) -> bool:
        # Up to 2.14 at least, two threads that use MPS at once abort the process.
        mps = self.lib.backends.mps
        arrives = target.place.backend == "metal" and target.library in (None, self.name)
        return not (mps.is_available() and (arrives or self.lib.mps.current_allocated_memory()))


@cache
def _device_at(place: Place) -> torch.device:
    backend, index, detail = place
    if backend in ("cpu", "unknown"):
        return DRIVER.lib.device("cpu")
    return DRIVER.lib.device(detail or TORCH_TYPES[backend], index)


def _why_driver_is_too_old(built: str) -> str | None:
    """Compare the driver with torch's build, as NVML also counts GPUs whose driver is too old."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = divmod(version.value // 10, 100)
    if not major or major >= int(built.partition(".")[0]):  # Minor versions are compatible.
        return None
    return (
        f"the driver is for CUDA {major}.{minor}, too old for this build's CUDA {built}; "
        f"update it, or install a build of torch for CUDA {major}"
    )


DRIVER = TorchDriver("torch")
