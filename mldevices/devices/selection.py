"""The choice of a device, from arguments, defaults, configuration, a launcher and the hardware."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack, overload

from mldevices.catalog import LIBRARIES
from mldevices.devices import config, detection
from mldevices.devices.config import Layer, store
from mldevices.devices.drivers import ask, driver_for
from mldevices.devices.named import (
    cpu_device,
    default_index,
    device_beside,
    host_options,
    indices_of,
    named_device,
    parse_target,
)
from mldevices.devices.options import Library, OtherOptions, make_adaptor, options_of
from mldevices.devices.places import HOST, Place, parse_index
from mldevices.devices.specs import ANY_INDEX, FREE
from mldevices.devices.values import Converting, Device, UnknownDevice, check_index
from mldevices.errors import DeviceError, quote, warn


@dataclass(frozen=True, eq=False)
class Default:
    """What `set_device` or `use_device` was given."""

    source: str
    device: Device
    options: Mapping[str, object]

    def layer(self) -> Layer:
        return Layer(self.source, _settings_of(self.device) | {**self.options, "min_memory": None})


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

ON_THE_CPU = "No accelerator works, so the CPU is used."
_PLAIN = frozenset((type(None), bool, int, str, type))
_warned: dict[str, object] = {}


class _OtherChoiceOptions(OtherOptions, total=False):
    quiet: bool
    min_memory: int | str | None


class _OtherSpecOptions(_OtherChoiceOptions, total=False):
    force: bool


class ChoiceOptions(_OtherChoiceOptions, total=False):
    library: Library | None


class SpecOptions(ChoiceOptions, total=False):
    force: bool


Index = int | Literal["free"] | None


@overload
def gpu_device(
    index: Index = None,
    *,
    backend: object = None,
    library: Library,
    **options: Unpack[_OtherSpecOptions],
) -> Converting: ...
@overload
def gpu_device(
    index: Index = None, *, backend: object = None, **options: Unpack[SpecOptions]
) -> Device: ...
def gpu_device(
    index: Index = None, *, backend: object = None, force: bool = False, **options: Any
) -> Device:
    """Return the best accelerator, or the configured device.

    With no accelerator it returns the CPU, and warns once; ``force=True`` raises instead. A
    ``backend`` named here must work. The index ``"free"`` claims the emptiest device that no
    other process has claimed, among those with ``min_memory`` free, such as ``"8GiB"``.

    >>> gpu_device(backend="cpu", dtype="float32")
    CPUDevice('cpu', dtype='float32')
    """
    # A function or a device object may hold the user's data, which a cache must not keep.
    arguments: tuple[object, ...] = ()
    if index is not None or backend is not None or force or options:
        types = tuple(map(type, (index, backend, force, *options.values())))
        if not _PLAIN.issuperset(types):
            return announce(choose(index, backend, force, options))
        arguments = (
            index,
            backend,
            force,
            tuple(options.items()),
            types,
        )  # `types` tells 1 from True.
    # The number of modules stands for which libraries are imported, and is quicker to get.
    modules = len(sys.modules)
    key = (arguments, block_default.get(), process_default, config.fingerprint(), modules)
    choice = _remembered(*key)
    if len(choice.indices) > 1:
        choice = _remembered(*key, default_index(choice.device.backend, choice.indices))
    return choice.device


@lru_cache(maxsize=64)
def _remembered(arguments: tuple[Any, ...], *situation: object) -> Choice:
    index, backend, force, options, _ = arguments or (None, None, False, (), ())
    choice = choose(index, backend, force, dict(options))
    announce(choice)
    return choice


@overload
def as_device(
    spec: object, *, library: Library, **options: Unpack[_OtherSpecOptions]
) -> Converting: ...
@overload
def as_device(spec: object, **options: Unpack[SpecOptions]) -> Device: ...
def as_device(spec: object, **options: Any) -> Device:
    """Return the device that a spec, a library's device object or a `Device` names.

    A number is that index of `gpu_device`, and ``None`` is ``"auto"``. It can be the ``type`` of
    an ``argparse`` argument.

    >>> as_device(" CPU ", dtype="half")
    CPUDevice('cpu', dtype='float16')
    """
    try:
        return resolve(spec, options, ambient=True)
    except DeviceError as error:
        from mldevices.devices.usage import SpecError

        raise SpecError(*error.args) from error.__cause__


def reset_gpu_device() -> None:
    """Forget cached detection and configuration, so that the next call looks again.

    >>> reset_gpu_device()
    """
    detection.forget()
    _warned.clear()
    config.forget()


def resolve(spec: object, options: Mapping[str, Any], *, ambient: bool) -> Device:
    if isinstance(spec, Device):
        return spec.with_options(**options) if options else spec
    if isinstance(spec, str) and spec == "unknown":
        return UnknownDevice(adaptor=make_adaptor(options))
    if spec is None or isinstance(spec, Integral):
        return announce(choose(spec, None, False, options, ambient=ambient))
    place, handle, library = parse_target(spec)
    if place.backend == "auto":
        index = {ANY_INDEX: None, FREE: "free"}.get(place.index, place.index)
        return announce(choose(index, None, False, options, ambient=ambient))
    # `str(dev)` gives torch's name, which for a ROCm GPU is "cuda".
    if place.backend == "cuda" and not indices_of("cuda", None) and indices_of("rocm", None):
        place = place._replace(backend="rocm")
    if place.index != FREE:
        return named_device(place, options, handle, library)
    rest = {key: value for key, value in options.items() if key != "min_memory"}
    dev = named_device(place._replace(index=ANY_INDEX), rest)
    return _freest(
        dev, indices_of(dev.backend, dev._default_library), options.get("min_memory"), True
    )


def _freest(dev: Device, indices: tuple[int, ...], min_memory: object, claim: bool) -> Device:
    from mldevices.devices import free

    return free.choose(dev, indices, min_memory, claim)


def announce(choice: Choice) -> Device:
    mine = object()  # `setdefault` is atomic, so one of several threads warns.
    if choice.warning and _warned.setdefault(choice.warning, mine) is mine:
        warn(choice.warning)
    return choice.device


def choose(
    index: Any,
    backend: object,
    force: bool,
    options: Mapping[str, object],
    ambient: bool = True,
    claim: bool = True,
) -> Choice:
    """Decide what `gpu_device` gives, without warning."""
    defaults = (block_default.get(), process_default) if ambient else ()
    arguments = _arguments(index, backend, force, options)
    configured = config.layers()
    layers = [arguments, *(default.layer() for default in defaults if default), *configured]
    given = {key: value for layer in reversed(layers) for key, value in layer.values.items()}
    force, quiet = given.pop("force", False), given.pop("quiet", False)
    min_memory = given.pop("min_memory", None)
    options = {key: value for key, value in given.items() if key not in ("backend", "index")}
    library = make_adaptor(options).library

    chooser = next((layer for layer in layers if "backend" in layer.values), None)
    target = given.get("backend", Place("auto"))
    index = _index_for(target, chooser, layers)
    failure, choice = "", None
    if chooser and target.backend != "auto":
        source = chooser.name("backend")
        if target.backend == "cpu" and "force" in arguments.values and chooser is not arguments:
            raise DeviceError(f"force=True asks for an accelerator, but {source} chose the CPU.")
        try:
            choice = _named(target, None if index == "free" else index, options, source)
        except DeviceError as error:
            if chooser not in configured:
                raise
            failure = f"{source} asks for {target.backend}. {error}"
            if force or target.backend == "cpu" or indices_of(target.backend, library):
                raise DeviceError(failure) from None
            if index != "free":  # A configured index was meant for the backend that failed.
                index = arguments.values.get("index")
    choice = choice or _automatic(None if index == "free" else index, force, options, library)
    if index == "free":
        choice = choice._replace(device=_freest(choice.device, choice.indices, min_memory, claim))
    warning = choice.warning
    if failure:
        warning = f"{failure}\nUsing {choice.device._spec}. {detection.ADVICE}"
    return choice._replace(warning="" if quiet else warning, quiet=quiet)


def _settings_of(dev: Device) -> dict[str, object]:
    given = options_of(dev.adaptor) | {"backend": dev, "index": dev.index}
    if dev.backend == "xla" and dev.adaptor.library == dev._default_library:
        given.pop("library", None)  # We set it for XLA, and it must not limit another backend.
    return given


def _arguments(index: Any, backend: object, force: bool, options: Mapping[str, object]) -> Layer:
    values = dict(options)
    if isinstance(backend, type) and issubclass(backend, Device):
        backend = backend.backend
    if isinstance(backend, str) and not isinstance(backend, Device):
        values |= config.parse_setting("backend", backend)
    elif backend is not None:
        values = _settings_of(as_device(backend)) | values
    if index is not None:
        is_free = isinstance(index, str) and index.strip().lower() == "free"
        values["index"] = "free" if is_free else check_index(index)
    if values.get("min_memory") is not None and values.setdefault("index", "free") != "free":
        raise DeviceError('min_memory chooses among devices, so pass "free" as the index.')
    if force:
        values["force"] = True
    return Layer("the argument", values)


def _index_for(target: Place | Device, chooser: Layer | None, layers: list[Layer]) -> Index:
    """Return the first index that was not meant for some other backend."""
    outranked = False
    for layer in layers:
        backend = layer.values.get("backend", target).backend
        foreign = outranked and (backend != target.backend or backend == "cpu")
        if "index" in layer.values and not foreign:
            index: Index = layer.values["index"]
            return index
        outranked = outranked or layer is chooser
    return None


def _named(
    target: Place | Device, index: int | None, options: Mapping[str, Any], source: str
) -> Choice:
    if target.backend == "cpu":
        options = host_options(options)
    if isinstance(target, Place):
        dev = named_device(target._replace(index=ANY_INDEX if index is None else index), options)
    elif index in (None, target.index):
        dev = target.with_options(**options)
    else:
        dev = device_beside(target, index or 0, options)
    indices = indices_of(dev.backend, dev._default_library) if dev._default_library else ()
    return Choice(dev, f"chosen by {source}", indices=indices)


def _automatic(
    index: int | None, force: bool, options: Mapping[str, object], library: str | None
) -> Choice:
    if library and library not in LIBRARIES:
        return _best_of_extension(library, index, force, options)
    found = detection.find(library)
    if isinstance(found, str):
        if index or force:
            cause = f"index {index} is out of range" if index else "force is set"
            raise DeviceError(f"No accelerator works, and {cause}.\n{found}\n{detection.ADVICE}")
        return Choice(
            cpu_device(**host_options(options)),
            "chosen automatically, as no accelerator works",
            f"{ON_THE_CPU}\n{found}\n{detection.ADVICE} Set MLDEVICES_BACKEND=cpu to silence this.",
        )
    backend, default_library, indices = found
    place = Place(backend, default_index(backend, indices) if index is None else index)
    if place.index not in indices:
        raise DeviceError(f"Cannot use {place}: {detection.out_of_range(place, indices)}.")
    detection.adopt(default_library)
    why = f"chosen automatically: the first backend that works, through {default_library}"
    place = driver_for(default_library).place_at(backend, place.index)
    return Choice(named_device(place, options, library=default_library), why, indices=indices)


def _best_of_extension(
    library: str, index: int | None, force: bool, options: Mapping[str, object]
) -> Choice:
    driver = driver_for(library)
    best = next(
        (place for place in ask(driver, "its places", driver.places) if place != HOST), HOST
    )
    if force and best == HOST:
        raise DeviceError(f"{library} has no accelerator, and force is set.")
    place = best if index is None else best._replace(index=index)
    return Choice(named_device(place, options), f"the best place of {library}")


def _default(source: str, spec: object, options: Mapping[str, object]) -> Default:
    # Without `ambient=False`, "auto" would mean the default that it replaces.
    return Default(source, resolve(spec, options, ambient=False), options)


def set_device(spec: object, **options: Unpack[SpecOptions]) -> Device | None:
    """Make ``spec`` what `gpu_device` gives in this process, and return it. ``None`` undoes it.

    >>> from mldevices import gpu_device
    >>> _ = set_device("cpu")
    >>> gpu_device()
    CPUDevice('cpu')
    >>> set_device(None)
    """
    global process_default
    default = None if spec is None else _default("set_device", spec, options)
    process_default = default
    return default.device if default else None


@contextmanager
def use_device(spec: object, **options: Unpack[SpecOptions]) -> Iterator[Device]:
    """Make ``spec`` what `gpu_device` gives inside a block, in this thread or task alone.

    >>> from mldevices import gpu_device
    >>> with use_device("cpu", dtype="float16"):
    ...     gpu_device()
    CPUDevice('cpu', dtype='float16')
    """
    default = _default("use_device", spec, options)
    token = block_default.set(default)
    try:
        yield default.device
    finally:
        block_default.reset(token)


def set_gpu_backend(name: str | Device | None) -> Path:
    """Store the preferred backend in the user's config file, and return the file's path.

    ``name`` is any spec, and ``None`` removes the preference. It applies at once, in this
    process and in later ones, unless the environment or a project's file names a backend.
    """
    if not isinstance(name, Device):
        return store("backend", name)
    # `library` doesn't count, since we often set it ourselves.
    lost = [option for option in options_of(name.adaptor) if option != "library"]
    if lost:
        raise DeviceError(
            f"set_gpu_backend stores only a place, so {quote(name)} would lose {', '.join(lost)}. "
            f"Pass {name._spec!r}, and store options with `mldevices config set`."
        )
    return store("backend", name._spec)


# The variables that hold a process's rank on its machine.
# The innermost launcher comes first: torchrun, mpirun or Flux may run inside a Slurm job.
_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)


def _local_rank() -> int | None:
    for name in _RANKS:
        value = os.environ.get(name, "").strip()
        if value not in ("", "-1"):  # Training scripts set -1 to mean "not distributed".
            try:
                return parse_index(value)
            except DeviceError as error:
                raise DeviceError(f"{name}: {error}") from None
    return None


class _LocalOptions(SpecOptions, total=False):
    backend: object


def local_device(**options: Unpack[_LocalOptions]) -> Device:
    """Return this process's own accelerator, and make it the libraries' current device.

    It knows torchrun, Slurm, MPI, PALS, Flux and ``jax.distributed``. Outside a launcher it
    gives what `gpu_device` gives.

    >>> from mldevices import use_device
    >>> with use_device("cpu"):
    ...     local_device()
    CPUDevice('cpu')
    """
    specs = (driver_for(name).launched() for name in LIBRARIES if detection.is_imported(name))
    launched = next(filter(None, specs), None)
    backend = options.pop("backend", launched)
    rank, force = _local_rank(), options.pop("force", False)
    choice = choose(None, backend, force, options, claim=rank is None)
    dev = announce(choice)
    if rank is not None and not launched and len(choice.indices) > 1:
        # A launcher may show a process all devices or only its own, so the rank wraps.
        index = choice.indices[rank % len(choice.indices)]
        dev = device_beside(dev, index, options_of(dev.adaptor))
        if rank >= len(choice.indices) and not choice.quiet:
            warn(
                f"Local rank {rank} shares {dev} with a lower rank, as only "
                f"{len(choice.indices)} devices are visible. Start fewer processes on each "
                "machine, or pass quiet=True if they are meant to share."
            )
    if dev._default_library:
        drivers = [driver_for(dev._default_library), *detection.drivers_in_use(dev._place)]
        for driver in dict.fromkeys(drivers):
            dev._ask(driver, driver.make_current)
    return dev
