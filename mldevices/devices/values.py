"""Devices as frozen values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from types import ModuleType
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Protocol,
    Self,
    SupportsIndex,
    TypeVar,
    Unpack,
    overload,
)

from mldevices.devices import call, detection, patterns
from mldevices.devices.drivers import Driver, MemoryInfo, ask, driver_for
from mldevices.devices.hooks import _Destination, when_imported
from mldevices.devices.options import (
    TORCH_SAVE,
    Adaptor,
    Library,
    Options,
    OtherOptions,
    make_adaptor,
    options_of,
    parse_library,
)
from mldevices.devices.places import NOWHERE, ON_META, TORCH_TYPES, Place, Placement, Target
from mldevices.errors import DeviceError, quote
from mldevices.extensions import SharedBackend

# torch's numbers for its types of device, from which it makes their hashes.
_NUMBERS = {"cpu": 0, "cuda": 1, "xpu": 12, "mps": 13, "meta": 14}
_PLUGIN = 20


def key_of(place: Place) -> tuple[str, int | None] | None:
    """Return the type and index of a tensor's device there, or None if torch has no such place."""
    if place.backend in ("cpu", "unknown"):
        return ("cpu" if place.backend == "cpu" else "meta"), None
    if place.backend == "plugin":
        return str(place.detail), place.index
    return (TORCH_TYPES[place.backend], place.index) if place.backend in TORCH_TYPES else None


def name_of(place: Place) -> str:
    kind, index = key_of(place) or (str(place), None)
    return kind if index is None else f"{kind}:{index}"


def hash_of(place: Place) -> int:
    """Return the hash of the `torch.device` that a device equals, without importing torch."""
    key = key_of(place)
    if key is None:
        return hash(place)
    kind, index = key
    bits = _NUMBERS.get(kind, _PLUGIN) << 16 | (255 if index is None else index)
    return _as_on_windows(bits) if sys.platform == "win32" else bits


def _as_on_windows(bits: int) -> int:
    """There, C++ hashes an integer's four bytes with FNV-1a. Elsewhere it is its own hash."""
    value = 0xCBF29CE484222325
    for byte in (bits & 0xFFFFFFFF).to_bytes(4, "little"):
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value % sys.maxsize


def is_torch_device(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "device", ()))


def _reduce_as_torchs(place: Place) -> tuple[object, ...] | None:
    """Return how the `torch.device` of a place is pickled, if the program has one."""
    torch = sys.modules.get("torch")
    try:
        return torch.device(name_of(place)).__reduce__() if torch else None
    except RuntimeError:  # It is another library's plug-in.
        return None


T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_PICKLE_FORMAT = 1
_PRIVATE = ("_place", "_spec", "_default_library", "_handle", "_placement", "_narrows")


class _Dataset(Protocol[T_co]):
    def __getitem__(self, index: Any, /) -> T_co: ...


class _TorchLoader(Protocol[T_co]):
    """torch's `DataLoader`, whose iterator has no item type."""

    @property
    def dataset(self) -> _Dataset[T_co]: ...
    @property
    def collate_fn(self) -> object: ...


class _Loader(Protocol[T_co]):
    """What a type checker can recognise of a data loader."""

    @property
    def dataset(self) -> object: ...
    def __iter__(self) -> Iterator[T_co]: ...


class _NumPyArray(Protocol):
    """A NumPy array. Its move has no static type, as any GPU puts it in another library."""

    @property
    def __array_interface__(self) -> object: ...


if TYPE_CHECKING:  # torch's annotations take a `str`, as most devices are.

    class _Base(str): ...

    class _TorchName: ...

else:
    _Base = _Destination

    class _TorchName(str):
        """Makes a device a `str`, whose text is torch's name for the place.

        Packages accept a `str` or a `torch.device`, and only the first can have a subclass.
        """

        __iter__ = None  # If it were iterable, `keys() | dev` would give a set of letters.

        def __new__(cls, index: Any = 0, *_: object, **private: Any) -> Self:
            place = private.get("_place") or Place(cls.backend, index)
            if place == NOWHERE and private.get("_default_library") != "torch":
                return super().__new__(cls, "cpu")
            return super().__new__(cls, name_of(place))


@dataclass(frozen=True, eq=False, repr=False)
class Device(_Base):
    """A place for arrays, with a policy for moving them there.

    ``x | dev`` and ``dev(x)`` move ``x``. ``==`` compares the place, ``dtype``, ``skip`` and
    ``scalars``; `get_device`'s answer equals any device in its place. Where torch has such a place,
    the device is accepted as its name, and equals that text and the ``torch.device``.

    >>> from mldevices import as_device, cpu_device
    >>> dev = cpu_device(dtype="float16")
    >>> dev
    CPUDevice('cpu', dtype='float16')
    >>> dev == "cpu", dev == cpu_device(), as_device(str(dev)) == cpu_device()
    (True, False, True)
    """

    backend: ClassVar[str] = "unknown"
    index: int = 0  # type: ignore[assignment]
    adaptor: Adaptor = field(default_factory=Adaptor)
    _: KW_ONLY
    # Left empty, `_place` and `_spec` are made from `backend` and `index`.
    _place: Place = field(default=Place(""))
    _spec: str = ""
    # The library that NumPy data joins on leaving the host.
    _default_library: str | None = None
    # The user's own queue or sharding. It is neither compared nor pickled.
    _handle: Any = None
    # What `like` has found. See `Target`.
    _placement: Placement | None = None
    _narrows: bool = False
    # Whether it says where some data is, as the answers of `get_device` and `like` do.
    _is_answer: bool = False
    _target: Target = field(init=False)
    _torch_key: tuple[str, int | None] | None = field(init=False)
    _hash: int = field(init=False)

    if TYPE_CHECKING:

        def __new__(cls, *args: object, **kwargs: object) -> Self: ...

    def __post_init__(self) -> None:
        adaptor = replace(self.adaptor)
        object.__setattr__(adaptor, "_device", self)
        object.__setattr__(self, "adaptor", adaptor)
        object.__setattr__(self, "index", check_index(self.index))
        if not self._place.backend:
            object.__setattr__(self, "_place", Place(self.backend, self.index))
        if not self._spec:
            object.__setattr__(self, "_spec", str(self._place))
        where = (self._place, self._handle, adaptor.library, self._default_library, self._spec)
        target = Target(
            *where, adaptor.memory_format, adaptor.non_blocking, self._placement, self._narrows
        )
        object.__setattr__(self, "_target", target)
        object.__setattr__(self, "_torch_key", key_of(self._place))
        object.__setattr__(self, "_hash", hash_of(self._place))
        when_imported("torch", _teach_torch_load)
        if (shared := detection.shared_backend(self._place)) and adaptor.library in (None, "torch"):
            # torch takes a device as text, and so must know the backend's name beforehand.
            when_imported("torch", _starter(shared))

    @overload
    def __call__(self, x: object, *, library: Library, **options: Unpack[OtherOptions]) -> Any: ...
    @overload
    def __call__(self, x: _NumPyArray, **options: Unpack[Options]) -> Any: ...
    @overload
    def __call__(
        self, x: _TorchLoader[T], **options: Unpack[Options]
    ) -> call.DeviceIterator[T]: ...
    @overload
    def __call__(
        self, x: Iterator[T] | _Loader[T], **options: Unpack[Options]
    ) -> call.DeviceIterator[T]: ...
    @overload
    def __call__(self, x: T, _saved_at: str | None = None, **options: Unpack[Options]) -> T: ...
    def __call__(self, x: object, _saved_at: str | None = None, **options: Any) -> Any:
        """Return ``x`` on this device, with ``options`` changed for this one move."""
        if _saved_at is not None:
            return call.interop().restore_storage(self, x, _saved_at)
        return call.apply(self.with_options(**options) if options else self, x)

    @overload
    def __ror__(self, x: _NumPyArray) -> Any: ...
    @overload
    def __ror__(self, x: _TorchLoader[T]) -> call.DeviceIterator[T]: ...
    @overload
    def __ror__(self, x: Iterator[T] | _Loader[T]) -> call.DeviceIterator[T]: ...
    @overload
    def __ror__(self, x: T) -> T: ...
    def __ror__(self, x: object) -> Any:
        return call.apply(self, x)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Without this, `tensor | dev` reaches `__ror__` through a slow TypeError.
        if func.__name__ in ("__or__", "__ior__", "bitwise_or"):
            # The compiler of torch 2.16 puts the device first.
            dev, x = args[:2] if isinstance(args[0], Device) else (args[1], args[0])
            return call.apply(dev, x)
        return call.interop().call_torch(func, args, kwargs or {})

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        return call.interop().pydantic_schema(cls)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self._place == other._place and self._casts_like(other)
        if is_torch_device(other):
            return self._torch_key == (other.type, other.index)  # type: ignore[attr-defined]
        if isinstance(other, str):
            names = str(self), self._spec
            return other in names or any(other == name.partition(":")[0] for name in names)
        return NotImplemented

    def _casts_like(self, other: Device) -> bool:
        """Return whether a move to either gives the same dtypes.

        Devices that differ in this must be unequal, or `jax.jit` would reuse one's trace for both.
        """
        a, b = self.adaptor, other.adaptor
        if self._is_answer or other._is_answer:
            return None in (a.dtype, b.dtype) or bool(a.dtype == b.dtype)
        return (a.dtype, a.skip, a.scalars) == (b.dtype, b.skip, b.scalars)

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        # Packages hand this text to torch, whose names for these backends are not ours.
        is_renamed = self.backend in TORCH_TYPES
        return name_of(self._place) if is_renamed else self._spec

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        options = "".join(f", {k}={v!r}" for k, v in options_of(self.adaptor).items())
        return f"{type(self).__name__}({self._spec!r}{options})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # A checkpoint must open without mldevices, as it did when its script had a `torch.device`.
        is_torchs = isinstance(self, str) and self._spec != "unknown"
        if protocol == TORCH_SAVE and is_torchs and not options_of(self.adaptor):
            return _reduce_as_torchs(self._place) or self.__reduce__()
        return self.__reduce__()

    def __reduce__(self) -> tuple[object, ...]:
        state = {
            "backend": self.backend,
            "index": self.index,
            "place": tuple(self._place),
            "spec": self._spec,
            "bridge": self._default_library,
            "options": {k: patterns.plain(v) for k, v in options_of(self.adaptor).items()},
        }
        if self._placement == ON_META:
            state["meta"] = True
        return restore_device, (_PICKLE_FORMAT, state)

    @overload
    def with_options(self, *, library: Library, **options: Unpack[OtherOptions]) -> Converting: ...
    @overload
    def with_options(self, **options: Unpack[Options]) -> Self: ...
    def with_options(self, **options: Any) -> Any:
        """Return the same place with some options changed.

        >>> from mldevices import cpu_device
        >>> cpu_device(dtype="float16").with_options(scalars=True)
        CPUDevice('cpu', dtype='float16', scalars=True)
        """
        adaptor = make_adaptor(options_of(self.adaptor) | options)
        if options.get("library") is not None and adaptor.library:
            detection.require(adaptor.library, self._place)
        private = {name: vars(self)[name] for name in _PRIVATE}
        return type(self)(self.index, adaptor, **private)

    @property
    def type(self) -> str:
        """torch's name for this kind of device, as ``autocast`` and ``GradScaler`` want it.

        It is ``"cpu"`` for a place that torch can't reach, since tensors then stay on the host.
        """
        is_torchs = self.backend == "plugin" and self._default_library in (None, "torch")
        if is_torchs or detection.shared_backend(self._place):
            detection.drivers_in_use(self._place)  # This starts it in torch, if that is imported.
            return str(self._place.detail)
        return "meta" if self._spec == "meta" else TORCH_TYPES.get(self._place.backend, "cpu")

    @property
    def name(self) -> str:
        """The hardware's name, for a log, such as ``"NVIDIA H100 80GB HBM3"``."""
        if self._place == NOWHERE:
            return self._spec
        driver = self._driver()
        return self._ask(driver, driver.model)

    def supports(self, dtype: object) -> bool:
        """Return whether this device computes in ``dtype``, with its library or one in use.

        >>> from mldevices import cpu_device
        >>> cpu_device().supports("half")
        True
        """
        return call.supports(self, dtype)

    def native(self, library: str | ModuleType | None = None) -> Any:
        """Return a library's own object for this place, such as a ``torch.device`` or a queue.

        >>> from mldevices import cpu_device
        >>> cpu_device().native("numpy")
        'cpu'
        """
        name = (
            detection.default_library(self._target) if library is None else parse_library(library)
        )
        if self._spec == "meta" and (library is None or name == "torch"):
            return driver_for("torch").lib.device("meta")
        detection.require(name, self._place)
        return driver_for(name).native(self._place, self._handle)

    def synchronize(self) -> None:
        """Wait for the work that imported libraries have queued on this device."""
        for driver in detection.drivers_in_use(self._place):
            self._ask(driver, driver.synchronize)

    def memory_info(self) -> MemoryInfo:
        """Return ``(free, total)`` in bytes. A figure that the driver doesn't give is ``None``.

        >>> from mldevices import cpu_device
        >>> cpu_device().memory_info()._fields
        ('free', 'total')
        """
        driver = self._driver()
        return self._ask(driver, driver.memory_info)

    def empty_cache(self) -> None:
        """Give unused memory back to the driver."""
        for driver in detection.drivers_in_use(self._place):
            self._ask(driver, driver.empty_cache)

    def _driver(self) -> Driver:
        name = "numpy" if self._place.backend == "cpu" else detection.default_library(self._target)
        detection.require(name, self._place)
        return driver_for(name)

    def _ask(self, driver: Driver, question: Callable[[Place, object], T]) -> T:
        return ask(driver, str(self._target), lambda: question(self._place, self._handle))


# Tools take a dataclass apart, as `asdict` and Hydra do. To them a device must be one value.
del Device.__dataclass_fields__


class CPUDevice(Device, _TorchName):
    """The host."""

    backend = "cpu"


class GPUDevice(Device):
    """The base of all accelerators but XLA's."""

    backend = "gpu"


class CUDADevice(GPUDevice, _TorchName):
    """An NVIDIA GPU."""

    backend = "cuda"


class ROCmDevice(GPUDevice, _TorchName):
    """An AMD GPU."""

    backend = "rocm"


class MetalDevice(GPUDevice, _TorchName):
    """An Apple GPU."""

    backend = "metal"


class OneAPIDevice(GPUDevice, _TorchName):
    """An Intel GPU."""

    backend = "oneapi"


class OpenCLDevice(GPUDevice):
    """An OpenCL device of any type. GPUs have the lowest indices."""

    backend = "opencl"


class PluginDevice(GPUDevice, _TorchName):
    """A device that a third party has added to a library, such as ``npu:0``."""

    backend = "plugin"


if TYPE_CHECKING:

    class Converting(Device):
        """For type checkers: a device with a `library`, which changes the class of an array."""

        def __call__(self, x: object, _saved_at: str | None = None, **options: Any) -> Any: ...
        def __ror__(self, x: object) -> Any: ...

    class ConvertingCPU(Converting, CPUDevice): ...

else:
    Converting, ConvertingCPU = Device, CPUDevice


class XLADevice(Converting):
    """A JAX device, a sharding over several, or a rule that gives each leaf a sharding."""

    backend = "xla"

    @property
    def sharding(self) -> Any:
        """The ``jax.sharding.Sharding`` or the rule; ``None`` for a plain device."""
        native = self.native(self._default_library or detection.first_library(self._place))
        return native if callable(native) or hasattr(native, "device_set") else None


class UnknownDevice(Device, _TorchName):
    """A place that is not decided yet, as under ``jax.jit``. Moving to it only converts."""


_CLASSES: list[type[Device]] = [CPUDevice, *GPUDevice.__subclasses__(), XLADevice, UnknownDevice]
CLASSES = {cls.backend: cls for cls in _CLASSES}


def device_at(place: Place, options: Mapping[str, object], **private: Any) -> Device:
    """Return the device for a place that is known to exist."""
    return CLASSES[place.backend](place.index, make_adaptor(options), _place=place, **private)


@cache
def _starter(shared: SharedBackend) -> Callable[[], object]:
    """Return the same function each time, so that `when_imported` calls it once."""
    return partial(shared.start, "torch")


def _teach_torch_load() -> None:
    """Let `torch.load` read a stored device that has options."""
    serialization: Any = getattr(sys.modules["torch"], "serialization", None)
    if hasattr(serialization, "add_safe_globals"):
        serialization.add_safe_globals([restore_device])


def check_index(index: Any) -> int:
    if isinstance(index, bool) or not hasattr(index, "__index__") or index < 0:
        raise DeviceError(
            f"The device index {quote(index)} is not valid. Pass a whole number from 0. "
            "The host is 'cpu'; to name a backend, write backend='cuda'."
        )
    return int(index)


def check_format(version: int, newest: int) -> None:
    if version > newest:
        raise DeviceError(
            f"This pickle has format {version}, and this mldevices reads up to {newest}. "
            "Upgrade mldevices."
        )


def restore_device(version: int, state: dict[str, Any]) -> Device:
    """Unpickle a device, starting no driver. Stored pickles name this function: keep it here."""
    check_format(version, _PICKLE_FORMAT)
    return CLASSES[state["backend"]](
        state["index"],
        Adaptor(**state["options"]),
        _place=Place(*state["place"]),
        _spec=state["spec"],
        _default_library=state["bridge"],
        _placement=ON_META if state.get("meta") else None,
    )
