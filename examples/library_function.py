"""A library function that serves callers in any array library, on any device."""

from typing import Any

import numpy as np

from mldevices import Device, cpu_device, get_device, gpu_device, like


def taper(signal: Any) -> Any:
    """Fade a signal in and out. The window lands beside it, in its library and precision."""
    return signal * (np.hanning(signal.shape[-1]) | like(signal))


def main(dev: Device) -> None:
    signal = np.ones(5, "float32") | dev
    tapered = taper(signal)
    assert type(tapered) is type(signal)
    assert get_device(tapered) == dev
    np.testing.assert_allclose(
        tapered | cpu_device(library="numpy"), [0, 0.5, 1, 0.5, 0], atol=1e-6
    )
    print(f"Tapered a {type(signal).__module__} array on {dev}.")


if __name__ == "__main__":
    main(gpu_device())
