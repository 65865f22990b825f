"""The `sim` device in torch, written in Python on the ``privateuse1`` key.

Importing this registers it, which can't be undone.
"""

import sys
import time
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import backend_registration

from mldevices.devices.drivers import driver_for
from mldevices.sim import recorder
from mldevices.sim.profiles import PROFILES
from mldevices.sim.torch import (
    HOST,
    MARK,
    Gpu,
    as_kernel,
    kernels,
    marked,
    on_kernel_of,
    operator,
    registration,
    untraced,
    with_flags_of,
    without_flags,
)
from mldevices.sim.torch.registration import implement, library, with_kernel
from mldevices.sim.torch.rules import WAITING, Argument, Given, Rules

# Generators. Only C++ can add real ones, so the device's are the CPU's in disguise.

# By address, since a kernel is given another Python object for the same generator.
GENERATORS: WeakValueDictionary[int, torch.Generator] = WeakValueDictionary()


class _SimGenerator(torch._C.Generator):
    def __init__(self, *args: object) -> None:
        _guard_the_cpus_kernels()
        GENERATORS[self._cdata] = self

    def get_state(self) -> Tensor:
        return marked(super().get_state())

    def set_state(self, state: Tensor) -> torch.Generator:
        if state.numel() != super().get_state().numel() + MARK:
            raise RuntimeError("RNG state is wrong size for a generator on sim:0. Is it the cpu's?")
        return super().set_state(state[:-MARK])

    def clone_state(self) -> torch.Generator:
        return _SimGenerator().set_state(self.get_state())

    @property
    def device(self) -> torch.device:
        return torch.device("sim", 0)

    def __reduce__(self) -> tuple[object, ...]:
        return _SimGenerator, *super().__reduce__()[1:]


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, x: object) -> bool:
        return (
            isinstance(x, torch._C.Generator) if cls is Generator else super().__instancecheck__(x)
        )


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """`torch.Generator`, which also knows our device."""

    def __new__(cls, device: torch.device | str | None = "cpu") -> torch.Generator:
        if cls is not Generator:
            return super().__new__(cls, device)
        is_sim = device is not None and torch.device(device).type == "sim"
        return _SimGenerator() if is_sim else torch._C.Generator(device)


@untraced
def _on_the_host(
    kernel: Any, keys: torch._C.DispatchKeySet, /, *args: object, **kwargs: object
) -> object:
    for x in (*args, *kwargs.values()):
        if isinstance(x, torch._C.Generator) and x._cdata in GENERATORS:
            error = RuntimeError(
                "Expected a generator on cpu for a tensor there, but found one on sim:0."
            )
            recorder.end_at_user(error)
            raise error
    return kernel.call_boxed(keys, *args, **kwargs)


@cache
def _guard_the_cpus_kernels() -> None:
    """They can't tell our generators from their own. This costs nothing until there is one."""
    on_cpu = set(registration.with_kernel("CPU"))
    for schema in torch._C._jit_get_all_schemas():
        name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if name in on_cpu and name.startswith("aten::") and "Generator" in str(schema):
            guarded = partial(_on_the_host, torch.library.get_kernel(name, "CPU"))
            with registration.replacing():
                registration.library().impl(name, guarded, "CPU", with_keyset=True)


_set = torch.ops.aten.set_.source_Storage_storage_offset
_storage_at = torch._C._construct_storage_from_data_pointer


class _Rules(Rules):
    """Under ``simulate(like="metal")``, those that are only CUDA's are dropped."""

    def check(self, name: str, given: Given, device: torch.device) -> None:
        for rule in self.checks[name]:
            if rule in WAITING or not recorder.is_like_metal():
                rule(name, given, device)

    def takes_scalar(self, name: str, argument: Argument) -> bool:
        return recorder.is_like_metal() or super().takes_scalar(name, argument)


class Plugin(Gpu):
    """The device's memory: storages that point into those of the CPU."""

    type, key, title = "sim", "PrivateUse1", "sim"
    rules = _Rules(PROFILES["cuda"])

    def place(self, device: torch.device) -> torch.device:
        if device.index:
            raise RuntimeError(f"{device} does not exist: sim:0 is the only device.")
        return torch.device("sim", 0)

    def adopt(self, host: Tensor, device: torch.device) -> Tensor:
        if host.layout != torch.strided or host.is_nested or host.is_quantized:
            raise NotImplementedError("sim has no sparse, nested or quantized tensors.")
        name = str(host.dtype).removeprefix("torch.")
        if recorder.lacks(name):
            raise TypeError(f"sim:0 is like Metal, which has no {name}. Use float32.")
        host = without_flags(host)
        blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
        return _point(blank, self._storage_over(host.untyped_storage()), host)

    def expose(self, x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        memory = getattr(storage, "memory", None)
        if memory is None:  # torch has wrapped a bare pointer.
            memory = _storage_at(storage.data_ptr(), HOST, storage.nbytes())
        host = torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())
        return with_flags_of(x, host)

    def follow(self, x: Tensor, host: Tensor) -> None:
        storage, memory = x.untyped_storage(), host.untyped_storage()
        if storage.data_ptr() != memory.data_ptr() or storage.nbytes() != memory.nbytes():
            _point(x, self._storage_over(memory), host)
        elif x.shape != host.shape or x.stride() != host.stride():
            _point(x, storage, host)

    def generator(
        self, given: torch.Generator | None, device: torch.device
    ) -> torch.Generator | None:
        # By default it draws from the CPU's generator, so a seeded run gives the CPU's numbers.
        return given and GENERATORS.get(given._cdata, given)

    def _storage_over(self, memory: torch.UntypedStorage) -> torch.UntypedStorage:
        """Return a storage on the device that owns a CPU storage."""
        size = memory.nbytes()
        storage = _storage_at(memory.data_ptr(), torch.device("sim", 0), size)
        storage.memory = memory
        if recorder.recordings:
            storage.allocation = self.counted(size)
        return storage


def _point(x: Tensor, storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    on_kernel_of("CPU", _set, x, storage, like.storage_offset(), like.shape, like.stride())
    return x


# The operators in which torch treats a plug-in device otherwise than CUDA.

_BOTH = ("AutogradPrivateUse1", "PrivateUse1")
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")
_FFTS = [
    f"aten::fft_{kind}fft{axes}"
    for kind in ("", "i", "r", "ir", "h", "ih")
    for axes in ("", "2", "n")
]


def _lacks(op: OpOverload, /, *args: object, **kwargs: object) -> None:
    raise NotImplementedError(f"sim has no sparse, nested or quantized tensors, for {op.name()}.")


def _may_take_data(x: Tensor, other: Tensor) -> bool:
    """As with CUDA, `Module.to` then keeps each parameter, and with it ties and optimizers."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", "sim") for t in (x, other))


@untraced
def _fft(name: str, x: Tensor, /, *args: object, **kwargs: object) -> Tensor:
    """torch lets only CUDA and a few others reach a kernel with float16."""
    if x.dtype not in (torch.float16, torch.chalf):
        return operator(name).decompose(x, *args, **kwargs)
    return kernels.narrowed(x.dtype, operator(name).decompose(kernels.widened(x), *args, **kwargs))


def _pin(x: Tensor, device: object = None) -> Tensor:
    pinned = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    pinned.untyped_storage().pinned = True
    return pinned.copy_(x)


def _is_pinned(x: Tensor, device: object = None) -> bool:
    return hasattr(x.untyped_storage(), "pinned")


def _register_operators() -> None:
    implement("aten::_has_compatible_shallow_copy_type", partial(as_kernel, _may_take_data), *_BOTH)
    for name in _FFTS:
        implement(name, partial(_fft, name), *_BOTH)
    for layout in _OTHER_LAYOUTS:
        library("_").fallback(partial(as_kernel, _lacks), f"{layout}PrivateUse1")
    implement("aten::_pin_memory", _pin, "CPU")
    implement("aten::is_pinned", _is_pinned, "CPU")


# Autocast with CUDA's policy. torch says which operators have one, but not what it is.

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
# Any other operator with a policy runs in float32.
_NARROW = frozenset(
    """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention""".split()  # noqa: SIM905
)
_WIDEST = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()  # noqa: SIM905
)


def _is_eligible(x: Any) -> bool:
    on_device = isinstance(x, torch.Tensor) and x.device.type == "sim"
    return on_device and x.is_floating_point() and x.dtype != torch.float64


def _cast(x: Any, dtype: torch.dtype) -> object:
    if type(x) is list:
        return [_cast(item, dtype) for item in x]
    return x.to(dtype) if _is_eligible(x) else x


@untraced
def _autocast(op: OpOverload, name: str, /, *args: Any, **kwargs: object) -> object:
    if name == "binary_cross_entropy" and not recorder.is_like_metal():
        error = RuntimeError(
            "binary_cross_entropy and BCELoss are unsafe to autocast on sim:0, as on CUDA, though "
            "cpu allows it. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
        )
        recorder.end_at_user(error)
        raise error
    narrow = torch.get_autocast_dtype("sim")
    all_narrow = name in _WIDEST and all(x.dtype == narrow for x in args if _is_eligible(x))
    dtype = narrow if name in _NARROW or all_narrow else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(
            *(_cast(x, dtype) for x in args), **{k: _cast(x, dtype) for k, x in kwargs.items()}
        )


def _register_autocast() -> None:
    library("_").fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in with_kernel("AutocastCUDA"):
        if name.startswith("aten::"):
            short = name.removeprefix("aten::").partition(".")[0]
            implement(name, partial(_autocast, operator(name), short), "AutocastPrivateUse1")


# `torch.sim`, `torch.accelerator` and `torch.Event`, for which torch would need C++.


def _synchronize(device: object = None) -> None:
    recorder.note_wait("synchronize", is_asked_for=True)


def _make_module() -> ModuleType:
    module = ModuleType("torch.sim")
    vars(module).update(
        device=nullcontext,
        is_available=recorder.is_wanted,
        _is_in_bad_fork=lambda: False,
        is_initialized=lambda: True,
        device_count=lambda: 1,  # torch gives a device that is written in Python no more.
        current_device=lambda: 0,
        synchronize=_synchronize,
        empty_cache=lambda: None,  # It keeps no memory that is not in use.
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        mem_get_info=lambda device=None: recorder.memory(),
        # The device draws from the CPU's generator, so that a seeded run gives the CPU's numbers.
        manual_seed_all=torch.default_generator.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


_get_accelerator = torch._C._accelerator_getAccelerator


def _accelerator() -> torch.device | None:
    """Between `simulate` blocks, packages must not find a GPU that they would then use."""
    return _get_accelerator() if recorder.is_wanted() else None


def _memory_stats(device: object = None) -> dict[str, int]:
    figures = dict(zip(("current", "peak"), recorder.usage()))
    kinds = ("allocated_bytes", "reserved_bytes")
    return {f"{kind}.all.{when}": size for kind in kinds for when, size in figures.items()}


class _AnyEvent(type):
    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, torch._C.Event) if cls is Event else super().__instancecheck__(x)


class _SimEvent(torch._C.Event):
    _at = 0.0

    def record(self, stream: object = None) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        _synchronize()

    def elapsed_time(self, end_event: "_SimEvent") -> float:
        return float(1000 * (end_event._at - self._at))


class Event(torch._C.Event, metaclass=_AnyEvent):
    """`torch.Event`, which also knows our device."""

    def __new__(cls, *args: object, **kwargs: object) -> torch.Event:
        if cls is not Event:
            return super().__new__(cls, *args, **kwargs)
        event = torch._C.Event(*args, **kwargs)
        return _SimEvent(*args, **kwargs) if event.device.type == "sim" else event


def _replace_accelerator(module: ModuleType) -> None:
    torch.Event, torch._C._accelerator_getAccelerator = Event, _accelerator
    functions = {
        "synchronize": module.synchronize,
        "empty_cache": module.empty_cache,
        "get_memory_info": module.mem_get_info,
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": lambda device=None: recorder.reset_peak(),
    }
    for name, function in functions.items():
        for home in (torch.accelerator, torch.accelerator.memory):
            setattr(home, name, function)


_module = _make_module()
backend_registration._setup_privateuseone_for_python_backend("sim", _module)
registration.register(Plugin())
_register_operators()
_register_autocast()
torch.Generator = Generator
_replace_accelerator(_module)
recorder.add_to(driver_for("torch"))

# Stored pickles of the device's generators name these modules.
for _old in (f"{__name__}.generator", "mldevices.devices.libraries.torch_sim.module"):
    sys.modules[_old] = sys.modules[__name__]
