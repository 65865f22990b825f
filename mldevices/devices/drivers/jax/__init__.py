"""The devices that JAX reaches. Asking JAX starts all its backends, so we ask late."""

from __future__ import annotations

import importlib.util
import os
from functools import cache
from typing import TYPE_CHECKING, Any

from mldevices.devices import drivers
from mldevices.devices.drivers import Driver, MemoryInfo, Probe, counted, words
from mldevices.devices.drivers.jax import private, shardings
from mldevices.devices.places import HOST, Place, parse_index
from mldevices.errors import DeviceError, quote, summarize
from mldevices.interrupts import raise_if_interrupt

if TYPE_CHECKING:
    import jax

_GPUS = ("cuda", "rocm", "oneapi")


def _plugins() -> set[str]:
    """Return the words in the names of JAX's plug-ins, found the two ways that JAX finds them."""
    from importlib import metadata

    spec = importlib.util.find_spec("jax_plugins")
    folders = (spec and spec.submodule_search_locations) or ()
    names = [name for folder in folders if os.path.isdir(folder) for name in os.listdir(folder)]
    names += [f"{entry.name} {entry.value}" for entry in metadata.entry_points(group="jax_plugins")]
    return words(" ".join(names))


@cache
def _has_threads(pid: int) -> bool:
    return drivers.has_thread(b"tf_")


class JAXDriver(Driver):
    def is_idle(self) -> bool:
        return not private.has_started()

    def has_lost_its_threads(self) -> bool:
        """Return whether the user started JAX before a fork. Then only small copies work."""
        return drivers.is_forked() and not self.is_idle() and not _has_threads(os.getpid())

    def check_threads(self) -> None:
        if self.has_lost_its_threads():
            raise drivers.refusal(self.name)

    def obstacle(self, backend: str) -> str | None:
        if backend in _GPUS and backend not in _plugins() and self.is_idle():
            return f"no {backend} plug-in is installed"
        if backend == "tpu" and not importlib.util.find_spec("libtpu") and self.is_idle():
            return "libtpu is not installed"
        return None

    def devices(self, backend: str | None = None) -> list[jax.Device]:
        self.start()
        return list(self.lib.local_devices(backend=backend))

    def probe(self, backend: str) -> Probe:
        if backend in ("xla", "tpu"):
            return counted(len(self.devices(None if backend == "xla" else backend)), "no device")
        return Probe(tuple(device.local_hardware_id for device in self.devices(backend)))

    def place_at(self, backend: str, index: int) -> Place:
        if backend == "tpu":
            return self._xla_name(self.devices(backend)[index])
        return Place(backend, index)

    def _xla_name(self, device: jax.Device) -> Place:
        default = self.devices()
        if device in default:
            return Place("xla", default.index(device))
        local = self.devices(device.platform)
        if device not in local:
            raise DeviceError(f"{device} belongs to another process. Use jax.local_devices().")
        return Place("xla", 0, f"{device.platform}:{local.index(device)}")

    def parse(self, native: Any) -> tuple[Place, object] | None:
        jax = self.lib
        native = shardings.of(native)
        if isinstance(native, jax.sharding.Sharding):
            if not shardings.is_one_device(native):
                return Place("xla", 0, shardings.to_text(native)), native
            (device,) = native.device_set
            # A mesh of one device is kept, so that code written for a cluster runs on a laptop.
            return self._xla_name(device), native if shardings.has_mesh(native) else device
        return (self._xla_name(native), native) if isinstance(native, jax.Device) else None

    def identify(self, named: Place, handle: Any) -> Place:
        if isinstance(handle, self.lib.sharding.Sharding):
            if not shardings.is_one_device(handle):
                return Place("xla", 0, shardings.to_text(handle))
            (handle,) = handle.device_set
        if not isinstance(handle, self.lib.Device):
            return named
        for place, virtual in self.virtual.items():
            if handle == virtual.native:
                return place
        if handle.platform == "cpu" and handle == self.devices("cpu")[0]:
            return HOST
        if handle.platform == "gpu":
            version = words(handle.client.platform_version)
            backend = next((name for name in ("rocm", "oneapi") if name in version), "cuda")
            return Place(backend, handle.local_hardware_id)
        return self._xla_name(handle)

    def native(self, place: Place, handle: object = None) -> Any:
        """Return a `jax.Device`, a sharding or the user's rule; None for an unknown place."""
        self.start()
        backend, index, detail = place
        if handle is not None:
            return handle
        if backend == "unknown" or callable(detail):
            return detail
        if place in self.virtual:
            return self.virtual[place].native
        if backend in _GPUS:
            return next(d for d in self.devices(backend) if d.local_hardware_id == index)
        try:
            if detail is None:
                return self.devices("cpu" if backend == "cpu" else None)[index]
            if detail.startswith("{"):
                return shardings.from_text(detail)
            platform, _, number = detail.partition(":")
            return self.devices(platform.strip().lower())[parse_index(number)]
        except Exception as error:
            raise_if_interrupt(error)
            raise DeviceError(
                f"{quote(str(place))} names no JAX device or sharding here ({summarize(error)}). "
                "Choose from jax.local_devices()."
            ) from error

    def _members(self, place: Place, handle: object) -> list[jax.Device]:
        native = self.native(place, handle)
        if isinstance(native, self.lib.Device):
            return [native]
        return list(getattr(native, "addressable_devices", None) or self.devices())

    def model(self, place: Place, handle: object) -> str:
        return str(self._members(place, handle)[0].device_kind)

    def memory_info(self, place: Place, handle: object) -> MemoryInfo:
        stats = [device.memory_stats() or {} for device in self._members(place, handle)]
        if not all("bytes_limit" in one for one in stats):
            return MemoryInfo(None, None)
        total = sum(one["bytes_limit"] for one in stats)
        return MemoryInfo(total - sum(one["bytes_in_use"] for one in stats), total)

    def is_out_of_memory(self, error: Exception) -> bool:
        # Not all of XLA's errors have the code as an attribute, but their text starts with it.
        code = getattr(error, "error_code_string", None) or str(error).partition(":")[0]
        return isinstance(error, MemoryError) or code == "RESOURCE_EXHAUSTED"

    def synchronize(self, place: Place, handle: object) -> None:
        # JAX has no barrier for a device, only for arrays.
        members = set(self._members(place, handle))
        for array in self.lib.live_arrays(next(iter(members)).platform):
            if not array.is_deleted() and members & array.sharding.device_set:
                array.block_until_ready()

    def make_current(self, place: Place, handle: object) -> None:
        native = self.native(place, handle)
        if isinstance(native, self.lib.Device):
            self.lib.config.update("jax_default_device", native)

    def current(self, backend: str) -> int | None:
        device = self.lib.config.jax_default_device
        if backend not in _GPUS or not isinstance(device, self.lib.Device):
            return None
        place = self.identify(HOST, device)
        return place.index if place.backend == backend else None

    def is_compiling(self) -> bool:
        # Under `grad` or `vmap` alone, a new array has its values.
        return private.is_transforming() and isinstance(
            self.lib.numpy.ones(()), self.lib.core.Tracer
        )

    def launched(self) -> str | None:
        is_initialized = drivers.find("jax", "distributed.is_initialized")
        return "xla:0" if is_initialized and is_initialized() else None


DRIVER = JAXDriver("jax")
