"""``torch.sim``."""

from contextlib import nullcontext
from typing import Any

import torch

from mldevices.sim import recorder

device = nullcontext


def is_available() -> bool:
    return recorder.is_wanted()


def _is_in_bad_fork() -> bool:
    return False


def is_initialized() -> bool:
    return True


def device_count() -> int:
    return 1  # torch gives a device that is written in Python no more.


def current_device() -> int:
    return 0


def synchronize(device: Any = None) -> None:
    recorder.note_wait("synchronize", is_asked_for=True)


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
