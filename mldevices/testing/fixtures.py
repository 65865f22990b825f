"""The pytest fixture ``device``."""

from collections.abc import Iterator
from contextlib import nullcontext

import pytest

from mldevices.devices import detection
from mldevices.devices.inventory import available_devices
from mldevices.devices.selection import use_device
from mldevices.devices.values import Device
from mldevices.sim.recorder import PLACE
from mldevices.sim.settings import is_under_the_command
from mldevices.testing import simulate


@pytest.fixture
def device(_mldevices_spec: str) -> Iterator[Device]:
    """Each device that is present, and then the simulated one, as what `gpu_device` gives."""
    # Outside a block of `simulate`, other tests would find `sim` as torch's accelerator.
    block = simulate() if _mldevices_spec == str(PLACE) else nullcontext()
    with block, use_device(_mldevices_spec) as dev:
        yield dev


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_mldevices_spec" in metafunc.fixturenames:
        # A device that the tests' own libraries can't reach would only fail them.
        users = [
            n for n in detection.libraries_for("cpu") if n != "numpy" and detection.is_users(n)
        ]
        specs = [
            dev._spec
            for dev in available_devices()
            if dev._place != PLACE and not any(detection.why_not(n, dev._place) for n in users)
        ]
        # With this scope, real GPUs are done with before the simulated one starts.
        specs += [] if is_under_the_command() else [str(PLACE)]
        metafunc.parametrize("_mldevices_spec", specs, scope="session")
