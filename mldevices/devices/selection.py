"""The choice of a device, from arguments, defaults, configuration and the hardware."""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from mldevices.catalog import LIBRARIES
from mldevices.devices.config import settings
from mldevices.devices.config.settings import Layer
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.driver import ask, driver_for
from mldevices.devices.hardware.places import HOST, Place
from mldevices.devices.hardware.specs import ANY_INDEX
from mldevices.devices.named import (
    cpu_device,
    default_index,
    host_options,
    indices_of,
    named_device,
    parse_target,
)
from mldevices.devices.options import make_adaptor, options_of
from mldevices.devices.values import Device, UnknownDevice, check_index, device_at
from mldevices.errors import DeviceError, warn


@dataclass(frozen=True, eq=False)
class Default:
    """What `set_device` or `use_device` was given."""

    source: str
    device: Device
    options: Mapping[str, Any]

    def layer(self) -> Layer:
        return Layer(self.source, _settings_of(self.device) | dict(self.options))


class Choice(NamedTuple):
    """A device, the reason for it, and the warning that goes with it."""

    device: Device
    why: str
    warning: str = ""
    # The indices among which `local_device` may choose.
    indices: tuple[int, ...] = ()
    quiet: bool = False


process_default: Default | None = None
block_default: ContextVar[Default | None] = ContextVar("mldevices_default", default=None)

_PLAIN = frozenset((type(None), bool, int, str, type))
_warned: dict[str, object] = {}


def gpu_device(
    index: int | None = None, *, backend: Any = None, force: bool = False, **options: Any
) -> Device:
    """Return the best accelerator, or the configured device.

    With no accelerator it returns the CPU, and warns once with each backend's reason;
    ``force=True`` raises instead. A ``backend`` named here must work.

    >>> gpu_device(backend="cpu", dtype="float32")
    CPUDevice('cpu', dtype='float32')
    """
    # A function or a device object may hold the user's data, which a cache must not keep.
    arguments: tuple[Any, ...] = ()
    if index is not None or backend is not None or force or options:
        types = tuple(map(type, (index, backend, force, *options.values())))
        if not _PLAIN.issuperset(types):
            return announce(choose(index, backend, force, options))
        arguments = (index, backend, force, tuple(options.items()), types)  # As 1 == True.
    # The number of modules stands for which libraries are imported, and is quicker to get.
    situation = (block_default.get(), process_default, settings.fingerprint(), len(sys.modules))
    choice = _remembered(arguments, situation)
    if len(choice.indices) > 1:
        choice = _remembered(
            arguments, situation, default_index(choice.device.backend, choice.indices)
        )
    return choice.device


@lru_cache(maxsize=64)
def _remembered(arguments: tuple[Any, ...], *situation: Any) -> Choice:
    index, backend, force, options, _ = arguments or (None, None, False, (), ())
    choice = choose(index, backend, force, dict(options))
    announce(choice)
    return choice


def as_device(spec: Any, **options: Any) -> Device:
    """Return the device that a spec, a library's device object or a `Device` names.

    >>> as_device(" CPU ", dtype="half")
    CPUDevice('cpu', dtype='float16')
    """
    return resolve(spec, options, ambient=True)


def reset_gpu_device() -> None:
    """Forget cached detection and configuration, so that the next call looks again.

    >>> reset_gpu_device()
    """
    detection.forget()
    _warned.clear()
    settings.forget()


def resolve(spec: Any, options: Mapping[str, Any], *, ambient: bool) -> Device:
    if isinstance(spec, Device):
        return spec.with_options(**options) if options else spec
    if isinstance(spec, str) and spec == "unknown":
        return UnknownDevice(adaptor=make_adaptor(options))
    place, handle, library = parse_target(spec)
    if place.backend != "auto":
        return named_device(place, options, handle, library)
    index = None if place.index == ANY_INDEX else place.index
    return announce(choose(index, None, False, options, ambient=ambient))


def announce(choice: Choice) -> Device:
    mine = object()  # `setdefault` is atomic, so one of several threads warns.
    if choice.warning and _warned.setdefault(choice.warning, mine) is mine:
        warn(choice.warning)
    return choice.device


def choose(
    index: int | None, backend: Any, force: bool, options: Mapping[str, Any], ambient: bool = True
) -> Choice:
    """Decide what `gpu_device` gives, without warning."""
    defaults = (block_default.get(), process_default) if ambient else ()
    arguments = _arguments(index, backend, force, options)
    configured = settings.layers()
    layers = [arguments, *(default.layer() for default in defaults if default), *configured]
    given = {key: value for layer in reversed(layers) for key, value in layer.values.items()}
    force, quiet = given.pop("force", False), given.pop("quiet", False)
    options = {key: value for key, value in given.items() if key not in ("backend", "index")}
    library = make_adaptor(options).library

    chooser = next((layer for layer in layers if "backend" in layer.values), None)
    target = given.get("backend", Place("auto"))
    index = _index_for(target, chooser, layers)
    failure = ""
    if chooser and target.backend != "auto":
        source = chooser.name("backend")
        if target.backend == "cpu" and "force" in arguments.values and chooser is not arguments:
            raise DeviceError(f"force=True asks for an accelerator, but {source} chose the CPU.")
        try:
            return _named(target, index, options, source)._replace(quiet=quiet)
        except DeviceError as error:
            if chooser not in configured:
                raise
            failure = f"{source} asks for {target.backend}. {error}"
            if force or target.backend == "cpu" or indices_of(target.backend, library):
                raise DeviceError(failure) from None
        index = arguments.values.get("index")  # A configured index went with its backend.
    choice = _automatic(index, force, options, library)
    warning = f"{failure}\n{choice.warning or f'Using {choice.device}.'}" if failure else None
    return choice._replace(warning="" if quiet else warning or choice.warning, quiet=quiet)


def _settings_of(dev: Device) -> dict[str, Any]:
    given = options_of(dev.adaptor) | {"backend": dev, "index": dev.index}
    if dev.backend == "xla" and dev.adaptor.library == dev._bridge:
        given.pop("library", None)  # XLA implies it, so it doesn't bind another backend.
    return given


def _arguments(index: int | None, backend: Any, force: bool, options: Mapping[str, Any]) -> Layer:
    values = dict(options)
    if isinstance(backend, type) and issubclass(backend, Device):
        backend = backend.backend
    if isinstance(backend, str):
        values |= settings.parse_setting("backend", backend)
    elif backend is not None:
        values = _settings_of(as_device(backend)) | values
    if index is not None:
        values["index"] = check_index(index)
    if force:
        values["force"] = True
    return Layer("the argument", values)


def _index_for(target: Place | Device, chooser: Layer | None, layers: list[Layer]) -> int | None:
    """Return the first index that was not meant for some other backend."""
    outranked = False
    for layer in layers:
        backend = layer.values.get("backend", target).backend
        foreign = outranked and (backend != target.backend or backend == "cpu")
        if "index" in layer.values and not foreign:
            return int(layer.values["index"])
        outranked = outranked or layer is chooser
    return None


def _named(
    target: Place | Device, index: int | None, options: Mapping[str, Any], source: str
) -> Choice:
    if target.backend == "cpu":
        options = host_options(options)
    if isinstance(target, Place):
        dev = named_device(target._replace(index=ANY_INDEX if index is None else index), options)
    elif index == target.index:
        dev = target.with_options(**options)
    else:
        dev = device_beside(target, index or 0, options)
    indices = indices_of(dev.backend, dev._bridge) if dev._bridge else ()
    return Choice(dev, f"chosen by {source}", indices=indices)


def device_beside(dev: Device, index: int, options: Mapping[str, Any]) -> Device:
    """Return another device of the same backend as `dev`."""
    detail = dev._place.detail if dev.backend == "plugin" else None
    return named_device(Place(dev.backend, index, detail), options, library=dev._bridge)


def _automatic(
    index: int | None, force: bool, options: Mapping[str, Any], library: str | None
) -> Choice:
    if library and library not in LIBRARIES:
        return _best_of_extension(library, index, force, options)
    found = _find_accelerator(library)
    if isinstance(found, str):
        if index:
            raise DeviceError(f"Index {index} is out of range: no accelerator works.\n{found}")
        if force:
            raise DeviceError(f"No accelerator works, and force is set.\n{found}")
        return Choice(
            cpu_device(**host_options(options)),
            f"chosen automatically, as no accelerator works:\n{found}",
            f"No accelerator works, so the CPU is used.\n{found}\n"
            "Set MLDEVICES_BACKEND=cpu or MLDEVICES_QUIET=1 to silence this.",
        )
    backend, bridge, indices = found
    place = Place(backend, default_index(backend, indices) if index is None else index)
    if place.index not in indices:
        raise DeviceError(f"Cannot use {place}: {detection.out_of_range(place, indices)}.")
    detection.adopt(bridge)
    why = f"chosen automatically: the first backend that works, through {bridge}"
    return Choice(device_at(place, options, _bridge=bridge), why, indices=indices)


def _best_of_extension(
    library: str, index: int | None, force: bool, options: Mapping[str, Any]
) -> Choice:
    driver = driver_for(library)
    best = next(
        (place for place in ask(driver, "its places", driver.places) if place != HOST), HOST
    )
    if force and best == HOST:
        raise DeviceError(f"{library} has no accelerator, and force is set.")
    place = best if index is None else best._replace(index=index)
    return Choice(named_device(place, options), f"the best place of {library}")


def _find_accelerator(library: str | None) -> tuple[str, str, tuple[int, ...]] | str:
    """Return the best backend with its library and indices, or else each backend's reason."""
    capable = [name for name in LIBRARIES if name != "numpy"]
    users = [name for name in capable if detection.is_users(name)]
    # Arrays of these libraries would be stranded by an accelerator that they can't reach.
    stranded = [name for name in users if "cpu" in LIBRARIES[name].backends]
    if library:
        rounds, unasked = [[library]], f"not asked, as library={library!r}"
    else:
        rounds = [users] if stranded else [users, capable]
        unasked = f"not asked, as the program uses {' and '.join(stranded)}; name the backend"
    reasons = {}
    for libraries in rounds:
        for backend in detection.GPU_BACKENDS:
            for name in detection.libraries_for(backend):
                if name in libraries or not detection.is_installed(name):
                    found = detection.probe(name, backend, wanted=name == library)
                    if found.automatic:
                        return backend, name, found.automatic
                    reasons[backend, name] = found.reason
    return "\n".join(
        f"  {backend}: "
        + "; ".join(
            f"{name}: {reasons.get((backend, name), unasked)}"
            for name, known in LIBRARIES.items()
            if backend in known.backends
        )
        for backend in detection.GPU_BACKENDS
    )
