"""`torch.accelerator` and `torch.Event` for the `sim` device, where torch would need C++."""

import time
from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch.plugin import module

_get_accelerator = torch._C._accelerator_getAccelerator


def _accelerator() -> Any:
    """Between `simulate` blocks, packages must not find a GPU that they would then use."""
    return _get_accelerator() if recorder.is_wanted() else None


def _memory_stats(device: Any = None) -> dict[str, int]:
    figures = dict(zip(("current", "peak"), recorder.usage()))
    kinds = ("allocated_bytes", "reserved_bytes")
    return {f"{kind}.all.{when}": size for kind in kinds for when, size in figures.items()}


class _AnyEvent(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, torch._C.Event) if cls is Event else super().__instancecheck__(x)


class _SimEvent(torch._C.Event):
    _at = 0.0

    def record(self, stream: Any = None) -> None:
        self._at = time.perf_counter()

    def synchronize(self) -> None:
        module.synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        return float(1000 * (end_event._at - self._at))


class Event(torch._C.Event, metaclass=_AnyEvent):
    """`torch.Event`, which also knows our device."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Event:
            return super().__new__(cls, *args, **kwargs)
        event = torch._C.Event(*args, **kwargs)
        return _SimEvent(*args, **kwargs) if event.device.type == "sim" else event


def install() -> None:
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
