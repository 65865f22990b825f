"""A device's policy: the options of a move, checked once."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, SupportsIndex, TypedDict, TypeVar

from mldevices import extensions
from mldevices.catalog import LIBRARIES
from mldevices.devices import call, patterns
from mldevices.devices.dtypes import parse_dtype
from mldevices.devices.hooks import _Destination, make_way
from mldevices.errors import DeviceError, quote, unknown

T = TypeVar("T")
# The pickle protocol of `torch.save`. Copies and workers use a later one.
TORCH_SAVE = 2
Library = str | ModuleType
# In the order of `Adaptor`'s fields, which stored pickles rely on.
OPTIONS = (
    "dtype",
    "library",
    "scalars",
    "skip",
    "strict",
    "memory_format",
    "copy",
    "share",
    "non_blocking",
)
_FORMATS = {
    "contiguous": "contiguous",
    "channels_last": "channels_last",
    "contiguous_format": "contiguous",
    "channels_last_3d": "channels_last",
    "preserve_format": None,
}


class OtherOptions(TypedDict, total=False):
    """For type checkers: the options of a move that leave each array in its library."""

    dtype: Any
    scalars: bool | type | tuple[type, ...]
    skip: Callable[[tuple[Any, ...], Any], object] | str | Sequence[str] | None
    strict: bool
    memory_format: Any
    copy: bool
    share: bool
    non_blocking: bool


class Options(OtherOptions, total=False):
    library: Library | None


def parse_library(name: object) -> str:
    """Return the usual name of a library, given a name or the module itself."""
    text = getattr(name, "__name__", name)
    if isinstance(text, str):
        text = text.strip().lower().partition(".")[0]
        for key, library in LIBRARIES.items():
            if text == key or text in library.aliases:
                return key
        # A package's own name may have capitals.
        package = str(getattr(name, "__name__", name)).strip().partition(".")[0]
        if extensions.named(package):
            return package
        reason = extensions.BROKEN.get(package)
        if reason:
            raise DeviceError(f"Cannot use {package}: {reason}")
    error = unknown("library", name, LIBRARIES)
    raise DeviceError(f"{error} Another array library must be imported first.")


def _parse_format(value: object) -> str | None:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _FORMATS:
        raise unknown("memory_format", value, ("contiguous", "channels_last"))
    return _FORMATS[name]


def _parse_scalars(scalars: object) -> bool | tuple[type, ...]:
    if isinstance(scalars, bool):
        return scalars
    types = scalars if isinstance(scalars, tuple) else (scalars,)
    if all(isinstance(t, type) and _is_number_type(t) for t in types):
        return types
    raise DeviceError(
        f"scalars={quote(scalars)} is not valid. Pass True, False or a tuple of number types, "
        "such as (float,)."
    )


def _is_number_type(cls: type) -> bool:
    return issubclass(cls, numbers.Number) or cls.__module__ == "numpy"


@dataclass(frozen=True)
class Adaptor(_Destination):
    """The frozen policy of a device. ``x | adaptor`` and ``adaptor(x)`` do as its device does.

    One that belongs to no device applies the policy where each array already is.

    >>> import numpy as np
    >>> from mldevices import Adaptor, cpu_device
    >>> cpu_device(dtype=np.float16).adaptor.dtype
    'float16'
    >>> np.ones(2) | Adaptor(dtype="float32")
    array([1., 1.], dtype=float32)
    """

    dtype: Any = None
    library: str | None = None
    scalars: bool | tuple[type, ...] = False
    skip: Any = None
    strict: bool = False
    memory_format: Any = None
    copy: bool = False
    share: bool = True
    non_blocking: bool = False
    _device: Callable[[Any], Any] | None = field(
        default=None, init=False, compare=False, repr=False
    )

    def __post_init__(self) -> None:
        if isinstance(self.dtype, Mapping):
            object.__setattr__(self, "dtype", patterns.parse_dtypes(self.dtype))
        # A class such as np.float16 is callable too, but it names a type.
        if self.dtype is not None and (isinstance(self.dtype, type) or not callable(self.dtype)):
            object.__setattr__(self, "dtype", parse_dtype(self.dtype))
        if self.library is not None:
            object.__setattr__(self, "library", parse_library(self.library))
        object.__setattr__(self, "scalars", _parse_scalars(self.scalars))
        if self.memory_format is not None:
            object.__setattr__(self, "memory_format", _parse_format(self.memory_format))
        for name in ("strict", "copy", "share", "non_blocking"):
            flag = getattr(self, name)
            if not isinstance(flag, bool):
                raise DeviceError(f"{name}={quote(flag)} is not valid. Pass True or False.")
        if self.skip is not None and not callable(self.skip):
            object.__setattr__(self, "skip", patterns.parse_skip(self.skip))
        make_way()

    def __call__(self, x: T) -> T:
        moved: T = self._device(x) if self._device else call.apply_policy(self, x)
        return moved

    __ror__ = __call__

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if self._device is not None:
            return getattr, (whole(self._device, protocol), "adaptor")
        return Adaptor, tuple(patterns.plain(getattr(self, name)) for name in OPTIONS)


def whole(dev: object, protocol: SupportsIndex) -> object:
    """Return what is unpickled as `dev`, even where a `torch.device` would be stored for it."""
    return _Whole(dev) if protocol == TORCH_SAVE else dev


class _Whole:
    def __init__(self, dev: object) -> None:
        self._dev = dev

    def __reduce__(self) -> Any:
        return self._dev.__reduce__()


def options_of(adaptor: Adaptor) -> dict[str, Any]:
    """Return the options that differ from their defaults."""
    values = {name: getattr(adaptor, name) for name in OPTIONS}
    return {name: v for name, v in values.items() if v is not getattr(Adaptor, name)}


def make_adaptor(options: Mapping[str, Any]) -> Adaptor:
    for name in options:
        if name not in OPTIONS:
            raise unknown("option", name, OPTIONS)
    return Adaptor(**options)
