"""Find the bugs that only a GPU would show, on a machine that has none.

``pytest_plugins = ["mldevices.testing"]`` in a ``conftest.py`` adds the fixture ``device``.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from mldevices.devices.free import parse_size
from mldevices.devices.selection import use_device
from mldevices.errors import DeviceError, unknown
from mldevices.sim import recorder
from mldevices.sim.settings import is_under_the_command, settings

if TYPE_CHECKING:
    import pytest

__all__ = ["simulate"]
_MODELS = ("cuda", "metal")


@contextmanager
def simulate(
    memory: int | str | None = None, like: Literal["cuda", "metal"] = "cuda"
) -> Iterator[recorder.Recording]:
    """Make the simulated GPU what `gpu_device` gives inside a block, and record its use.

    Past ``memory``, such as ``"8GiB"``, the library raises its own out-of-memory error.
    ``like="metal"`` has no ``float64``. The record has ``peak_memory``, ``transfers`` and
    ``waits``, and prints as a table with the worst line first. Under ``mldevices sim`` it records
    that command's GPUs, all together, whatever they are like.
    """
    if like not in _MODELS:
        raise unknown("GPU to be like", like, _MODELS)
    spec = "sim"
    if is_under_the_command():
        profile = settings().profile
        if like == "metal" != profile.backend:
            raise DeviceError(
                f"Under `mldevices sim` the GPU is {profile.title}'s, and can't be like {like}. "
                f"Start it with --like {like}."
            )
        spec = profile.backend
    capacity = None if memory is None else parse_size(memory, "memory")
    recording = recorder.Recording(capacity, like)
    recorder.recordings.append(recording)
    try:
        with use_device(spec):
            yield recording
    finally:
        recorder.close(recording)


def pytest_configure(config: pytest.Config) -> None:
    from mldevices.sim.plugin import make_room_in_jax

    make_room_in_jax()  # Listing the devices starts JAX.
    config.pluginmanager.import_plugin("mldevices.testing.fixtures")
