"""Put any data on any device.

>>> import numpy as np
>>> from mldevices import cpu_device
>>> ({"x": np.ones(2)} | cpu_device(dtype="float32"))["x"]
array([1., 1.], dtype=float32)
"""

__version__ = "0.2.0"

# `typing` and `dataclasses` alone take longer to import than this package may, so each
# name loads on first use. Type checkers read the imports below instead.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from mldevices.adaptors.walk.registry import register_fields, register_leaf, register_node
    from mldevices.adaptors.wrappers import MaskedArray, RawArray, SparseArray
    from mldevices.checkpoints import load
    from mldevices.description import Description, describe
    from mldevices.devices.inventory import (
        available_devices,
        functional,
        loaded,
        supported_gpu_backends,
    )
    from mldevices.devices.named import cpu_device, xla_device
    from mldevices.devices.options import Adaptor
    from mldevices.devices.selection import (
        as_device,
        gpu_device,
        local_device,
        reset_gpu_device,
        set_device,
        set_gpu_backend,
        use_device,
    )
    from mldevices.devices.values import (
        CPUDevice,
        CUDADevice,
        Device,
        GPUDevice,
        MetalDevice,
        OneAPIDevice,
        OpenCLDevice,
        ROCmDevice,
        UnknownDevice,
        XLADevice,
    )
    from mldevices.errors import DeviceError, DeviceWarning, MixedDevicesError
    from mldevices.loaders.iterator import DeviceIterator
    from mldevices.offload import offloaded
    from mldevices.queries import get_device, get_device_type, like
    from mldevices.rng import DeviceRNG, default_device_rng

_HOMES = {
    "adaptors.walk.registry": "register_fields register_leaf register_node",
    "adaptors.wrappers": "MaskedArray RawArray SparseArray",
    "checkpoints": "load",
    "description": "Description describe",
    "devices.inventory": "available_devices functional loaded supported_gpu_backends",
    "devices.named": "cpu_device xla_device",
    "devices.options": "Adaptor",
    "devices.selection": "as_device gpu_device reset_gpu_device set_device set_gpu_backend "
    "local_device use_device",
    "devices.values": "CPUDevice CUDADevice Device GPUDevice MetalDevice OneAPIDevice "
    "OpenCLDevice ROCmDevice UnknownDevice XLADevice",
    "errors": "DeviceError DeviceWarning MixedDevicesError",
    "loaders.iterator": "DeviceIterator",
    "offload": "offloaded",
    "queries": "get_device get_device_type like",
    "rng": "DeviceRNG default_device_rng",
}

__all__ = [
    "Adaptor",
    "CPUDevice",
    "CUDADevice",
    "Description",
    "Device",
    "DeviceError",
    "DeviceIterator",
    "DeviceRNG",
    "DeviceWarning",
    "GPUDevice",
    "MaskedArray",
    "MetalDevice",
    "MixedDevicesError",
    "OneAPIDevice",
    "OpenCLDevice",
    "ROCmDevice",
    "RawArray",
    "SparseArray",
    "UnknownDevice",
    "XLADevice",
    "as_device",
    "available_devices",
    "cpu_device",
    "default_device_rng",
    "describe",
    "functional",
    "get_device",
    "get_device_type",
    "gpu_device",
    "like",
    "load",
    "loaded",
    "local_device",
    "offloaded",
    "register_fields",
    "register_leaf",
    "register_node",
    "reset_gpu_device",
    "set_device",
    "set_gpu_backend",
    "supported_gpu_backends",
    "use_device",
    "xla_device",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("dispatch", "plugins", "testing"):
            return __import__(f"{__name__}.{name}", fromlist=["__all__"])
        for home, names in _HOMES.items():
            if name in names.split():
                module = __import__(f"{__name__}.{home}", fromlist=[name])
                value = globals()[name] = getattr(module, name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
