"""``torch.sim``, and the parts of a device that torch can only take from C++."""

import copy
from contextlib import nullcontext
from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch.memory import storage_over
from mldevices.sim.torch.rules import GENERATORS

device = nullcontext
_tensor_as_array = torch.Tensor.__array__


def is_available() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


is_initialized = is_available


def device_count() -> int:
    return 1  # torch gives a device that is written in Python no more.


def current_device() -> int:
    return 0


def synchronize(device: Any = None) -> None:
    recorder.note_wait("synchronize")


def empty_cache() -> None:
    """It keeps no memory that is not in use."""


def get_amp_supported_dtype() -> list[Any]:
    return [torch.float16, torch.bfloat16]


def mem_get_info(device: Any = None) -> tuple[int | None, int | None]:
    return recorder.memory()


# The device draws from the CPU's generator, so that a seeded run gives the CPU's numbers.


def manual_seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: Any = None) -> Any:
    return torch.get_rng_state()


def set_rng_state(state: Any, device: Any = None) -> None:
    torch.set_rng_state(state)


def _is_sim(device: Any) -> bool:
    return device is not None and torch.device(device).type == "sim"


class _SimGenerator(torch._C.Generator):
    def __init__(self, *args: Any) -> None:
        GENERATORS[self._cdata] = self

    def clone_state(self) -> Any:
        return copy.copy(self)

    @property
    def device(self) -> Any:
        return torch.device("sim", 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SimGenerator, *super().__reduce__()[1:]


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, x: Any) -> bool:
        return (
            isinstance(x, torch._C.Generator) if cls is Generator else super().__instancecheck__(x)
        )


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """`torch.Generator`, which also knows our device."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is not Generator:
            return super().__new__(cls, device)
        return _SimGenerator() if _is_sim(device) else torch._C.Generator(device)


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    if _is_sim(kwargs.get("device")):
        return storage_over(torch._C.StorageBase.__new__(cls, *args))
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def _pin(x: Any, device: Any = None) -> Any:
    pinned = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
    pinned.untyped_storage().pinned = True
    return pinned.copy_(x)


def _is_pinned(x: Any, device: Any = None) -> bool:
    return hasattr(x.untyped_storage(), "pinned")


def _as_array(x: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return _tensor_as_array(x, *args, **kwargs)
    except TypeError as error:
        if _is_sim(x.device):
            recorder.end_at_user(error)
        raise


def stand_in_for_cpp(operators: Any) -> None:
    """Supply an allocator, generators and pinned memory, where torch would crash or refuse."""
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.new = lambda storage: torch.UntypedStorage(device=storage.device)
    torch.Generator, torch.Tensor.__array__ = Generator, _as_array
    torch.accelerator.synchronize, torch.accelerator.empty_cache = synchronize, empty_cache
    operators.impl("_pin_memory", _pin, "CPU")
    operators.impl("is_pinned", _is_pinned, "CPU")
