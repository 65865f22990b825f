"""Move real data to an OpenCL device, run a kernel there, and bring the result home.

The data is the test set of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998), as scikit-learn ships it.
"""

from typing import Any

import numpy as np
import pyopencl as cl
from sklearn.datasets import load_digits

from mldevices import as_device, cpu_device, describe, gpu_device

NEAREST = """
kernel void nearest(global const float *images, global const float *means, global int *guess) {
    int image = get_global_id(0);
    float best = INFINITY;
    for (int digit = 0; digit < 10; digit++) {
        float distance = 0;
        for (int pixel = 0; pixel < 64; pixel++) {
            float gap = images[image * 64 + pixel] - means[digit * 64 + pixel];
            distance += gap * gap;
        }
        if (distance < best) { best = distance; guess[image] = digit; }
    }
}
"""


def main() -> None:
    digits = load_digits()
    # Whole numbers make the distances exact, so that the two answers can be compared.
    means = np.stack([digits.data[digits.target == d].mean(axis=0).round() for d in range(10)])
    batch: dict[str, Any] = {
        "source": "UCI handwritten digits",
        "digits": {"images": digits.data, "labels": digits.target},
        "model": (means, np.zeros(len(digits.data), "int32")),
    }

    dev = as_device("opencl", dtype="float32")
    queue = dev.native("pyopencl")
    there = batch | dev

    images, (centres, guesses) = there["digits"]["images"], there["model"]
    kernel = cl.Program(queue.context, NEAREST).build().nearest
    kernel(queue, guesses.shape, None, images.data, centres.data, guesses.data)
    home = there | cpu_device()

    expected = ((digits.data[:, None] - means) ** 2).sum(axis=2).argmin(axis=1)
    np.testing.assert_array_equal(home["model"][1], expected)
    np.testing.assert_array_equal(home["digits"]["images"], digits.data)
    right = (home["model"][1] == home["digits"]["labels"]).mean()
    print(
        f"The kernel's {len(expected)} guesses match NumPy's, and {right:.1%} are the true digit."
    )
    print(f"\nIt ran on {dev}, which is {queue.device.name}:\n\n{describe(there)}\n")
    print(f"gpu_device() gives {gpu_device(quiet=True)} here. Run `mldevices` to see why.")


if __name__ == "__main__":
    main()
