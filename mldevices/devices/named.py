"""Devices that are asked for by name. Configuration plays no part here."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from types import FunctionType, MethodType
from typing import Any, Unpack, cast, overload

from mldevices.devices import call, detection
from mldevices.devices.drivers import driver_for
from mldevices.devices.dtypes import PRECISIONS
from mldevices.devices.options import Library, Options, OtherOptions, make_adaptor
from mldevices.devices.places import HOST, NOWHERE, ON_META, Place, Placement
from mldevices.devices.specs import ANY_INDEX, parse_native, parse_spec
from mldevices.devices.values import (
    ConvertingCPU,
    CPUDevice,
    Device,
    XLADevice,
    check_index,
    device_at,
)
from mldevices.errors import DeviceError, quote


@cache
def _plain_host() -> CPUDevice:
    return CPUDevice()


@overload
def cpu_device(*, library: Library, **options: Unpack[OtherOptions]) -> ConvertingCPU: ...
@overload
def cpu_device(**options: Unpack[Options]) -> CPUDevice: ...
def cpu_device(**options: Any) -> CPUDevice:
    """Return the host as a device.

    >>> import numpy as np
    >>> out = {"x": np.ones(2), "n": np.int32([4])} | cpu_device(dtype="float32")
    >>> out["x"].dtype.name, out["n"].dtype.name
    ('float32', 'int32')
    """
    return _plain_host().with_options(**options) if options else _plain_host()


def xla_device(target: Any = None, **options: Unpack[Options]) -> XLADevice:
    """Return a JAX device. Arrays that are moved to it become JAX arrays.

    ``target`` is an index, a ``jax.Device``, a ``Sharding``, a ``Mesh`` (replicated), a
    ``PartitionSpec`` under the current mesh, a tree of those that is a prefix of the data, or a
    function ``(path, leaf)`` that gives one. The default is JAX's first local device.
    """
    if target is None or hasattr(target, "__index__"):
        place = Place("xla", ANY_INDEX if target is None else check_index(target))
        return cast(XLADevice, named_device(place, options))
    found = None if isinstance(target, str) else parse_native(target)
    if found and found[0].backend == "xla":
        return _xla_device(found[0], found[1], options)
    # A model is callable, and may be a tree of shardings too.
    is_function = isinstance(target, FunctionType | MethodType | partial)
    may_be_a_tree = not is_function and detection.is_imported("jax")  # Its leaves are JAX's.
    rule = call.read_prefix(target) if may_be_a_tree else None
    if rule is None and callable(target) and not (found or isinstance(target, Device)):
        rule = target
    if rule is None:
        raise DeviceError(
            f"xla_device cannot use {quote(target)}. Pass an index, a jax.Device, a Sharding, a "
            "Mesh, a PartitionSpec, a tree of those, or a function (path, leaf) -> Sharding."
        )
    return _xla_device(Place("xla", 0, rule), rule, options)


def _xla_device(named: Place, handle: object, options: Mapping[str, object]) -> XLADevice:
    library = detection.first_library(named)
    if handle is None:
        handle = driver_for(library).native(named)
    # XLA's name for a place may be a second name: its first CPU device is the host.
    place = driver_for(library).identify(named, handle)
    adaptor = make_adaptor({**options, "library": options.get("library") or library})
    detection.require(adaptor.library or library, place)
    return XLADevice(
        named.index,
        adaptor,
        _place=place,
        _spec=str(named),
        _default_library=library,
        _handle=handle,
    )


def named_device(
    place: Place, options: Mapping[str, Any], handle: object = None, library: str | None = None
) -> Device:
    """Return the device at `place`, or raise with the reason why it doesn't work."""
    wanted = make_adaptor(options).library
    if place.backend == "cpu":
        if place.index > 0:
            raise DeviceError(f"Cannot use the CPU: {detection.out_of_range(place, (0,))}.")
        return cast(Device, cpu_device(**options))
    if place.backend == NOWHERE.backend:
        detection.require("torch", HOST)
        options = {**options, "library": wanted or "torch"}
        return device_at(
            NOWHERE, options, _spec="meta", _default_library="torch", _placement=ON_META
        )
    if shared := detection.shared_backend(place):
        shared.note_named()
        place = place._replace(index=max(place.index, 0))
    if place.index == ANY_INDEX:
        place = place._replace(
            index=default_index(place.backend, indices_of(place.backend, wanted))
        )
    if place.backend == "tpu":
        place = driver_for(detection.first_library(place)).place_at("tpu", place.index)
    if place.backend == "xla":
        return _xla_device(place, handle, options)
    library = wanted or library or detection.first_library(place)
    detection.require(library, place)
    return device_at(place, options, _default_library=library, _handle=handle)


def device_beside(dev: Device, index: int, options: Mapping[str, object]) -> Device:
    """Return another device of the same backend as `dev`."""
    detail = dev._place.detail if dev.backend == "plugin" else None
    return named_device(Place(dev.backend, index, detail), options, library=dev._default_library)


@lru_cache(maxsize=128)
def device_like(
    library: str | None, place: Place, handle: object, placement: Placement | None, dtype: str
) -> Device:
    """Return the device for data that is to be used with an array of this sort."""
    options = {"library": library, "dtype": PRECISIONS.get(dtype)}
    return device_at(
        place,
        options,
        _default_library=library,
        _handle=handle,
        _placement=placement,
        _narrows=True,
        _is_answer=True,
    )


def indices_of(backend: str, library: str | None) -> tuple[int, ...]:
    """Return the indices of `backend` in `library`, or in the first library that has any."""
    for name in detection.libraries_for(backend):
        if library in (None, name) and (indices := detection.probe(name, backend).indices):
            return indices
    return ()


def default_index(backend: str, indices: tuple[int, ...]) -> int:
    """Return the index that is meant when none is given: the libraries' current device."""
    if len(indices) > 1:
        for name in filter(detection.is_imported, detection.libraries_for(backend)):
            index = driver_for(name).current(backend)
            if index in indices:
                return index
    return indices[0] if indices else 0


def parse_target(spec: object) -> tuple[Place, Any, str | None]:
    """Return the place, handle and library that a spec or a library's device object names."""
    if isinstance(spec, str):
        return parse_spec(spec), None, None
    found = parse_native(spec)
    if found:
        return found
    raise DeviceError(
        f"{quote(spec)} is not a device. Pass a spec such as 'cpu' or 'cuda:1', "
        "or a library's own device object."
    )


def host_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Return options for a fall back to the host, where some libraries give way to NumPy."""
    library = make_adaptor(options).library
    if library and not detection.reaches_host(library):
        return {**options, "library": "numpy"}
    return dict(options)
