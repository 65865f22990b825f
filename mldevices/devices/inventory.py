"""What exists, what is imported and what works."""

from contextlib import suppress

from mldevices import extensions
from mldevices.devices import detection
from mldevices.devices.drivers import GPU_BACKENDS, ask, driver_for
from mldevices.devices.named import cpu_device, named_device
from mldevices.devices.places import Place
from mldevices.devices.specs import parse_spec
from mldevices.devices.values import Device
from mldevices.errors import DeviceError


def supported_gpu_backends() -> tuple[str, ...]:
    """Return the accelerator backends, in the order in which they are tried.

    >>> supported_gpu_backends()
    ('cuda', 'rocm', 'metal', 'oneapi', 'opencl')
    """
    return GPU_BACKENDS


def _backends(backend: str | Device | type[Device]) -> tuple[str, ...]:
    name = getattr(backend, "backend", backend)
    if name in ("unknown", "plugin"):
        return (str(name),)
    name = parse_spec(name).backend
    return GPU_BACKENDS if name == "auto" else (name,)


def loaded(backend: str | Device | type[Device]) -> bool:
    """Return whether a library that knows ``backend`` is imported. This imports nothing.

    >>> loaded("cpu")
    True
    """
    return any(
        name == "cpu" or any(map(detection.is_imported, detection.libraries_for(name)))
        for name in _backends(backend)
    )


def functional(backend: str | Device | type[Device]) -> bool:
    """Return whether ``backend`` has a device that works. This may import its libraries.

    >>> functional("cpu")
    True
    """
    return any(
        name == "cpu" or _indices(name, name in ("xla", "tpu")) for name in _backends(backend)
    )


def _indices(backend: str, wanted: bool = False) -> tuple[int, ...]:
    for library in detection.libraries_for(backend):
        indices = detection.probe(library, backend, wanted=wanted).indices
        if indices:
            return indices
    return ()


def available_devices(backend: str | Device | type[Device] | None = None) -> list[Device]:
    """Return each working device once, the best first and the CPU last; or those of ``backend``.

    JAX's devices are listed only if JAX is imported, or if you name ``"xla"`` or ``"tpu"``.

    >>> available_devices()[-1]
    CPUDevice('cpu')
    """
    if backend is None:
        return _all_devices()
    name, *others = _backends(backend)
    if others:  # Any accelerator.
        return _all_devices()[:-1]
    if name == "cpu":
        return [cpu_device()]
    if name not in ("plugin", "unknown"):
        return [named_device(Place(name, i), {}) for i in _indices(name, name in ("xla", "tpu"))]
    is_spec = isinstance(backend, str) and not isinstance(backend, Device) and backend != name
    named = parse_spec(backend).detail if is_spec else None
    return [d for d in _all_devices() if d.backend == name and named in (None, d._place.detail)]


def _all_devices() -> list[Device]:
    host, places = cpu_device(), []
    for backend in (*detection.AUTOMATIC, "xla"):
        if backend != "plugin":
            places += [Place(backend, index) for index in _indices(backend)]
        elif detection.is_imported("torch"):
            indices = detection.probe("torch", backend).indices
            places += [driver_for("torch").place_at(backend, index) for index in indices]
    devices = dict.fromkeys(named_device(place, {}) for place in places)
    for plugin in extensions.plugins():
        with suppress(DeviceError):  # The `mldevices` command gives the reason.
            driver = driver_for(plugin.name)
            own = [
                place
                for place in ask(driver, "its places", driver.places)
                if place.backend == "plugin"
            ]
            devices |= dict.fromkeys(named_device(place, {}) for place in own)
    return [*(dev for dev in devices if dev != host), host]
