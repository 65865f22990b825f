"""The `sim` device's generators. Only C++ can add real ones, so they are the CPU's in disguise."""

from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from mldevices.sim import recorder
from mldevices.sim.torch import generators, registration
from mldevices.sim.torch.gpu import untraced

# By address, since a kernel is given another Python object for the same generator.
GENERATORS: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _SimGenerator(torch._C.Generator):
    def __init__(self, *args: Any) -> None:
        _guard_the_cpus_kernels()
        GENERATORS[self._cdata] = self

    def get_state(self) -> Any:
        return generators.marked(super().get_state())

    def set_state(self, state: Any) -> Any:
        if state.numel() != super().get_state().numel() + generators.MARK:
            raise RuntimeError("RNG state is wrong size for a generator on sim:0. Is it the cpu's?")
        return super().set_state(state[: -generators.MARK])

    def clone_state(self) -> Any:
        return _SimGenerator().set_state(self.get_state())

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
        is_sim = device is not None and torch.device(device).type == "sim"
        return _SimGenerator() if is_sim else torch._C.Generator(device)


@untraced
def _on_the_host(kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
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


def install() -> None:
    torch.Generator = Generator
