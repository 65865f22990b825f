"""One script for a laptop, a configured device and a cluster. It fits a line to noisy data.

python train_anywhere.py                       # the best device, or the CPU
mldevices config set --project backend opencl  # writes mldevices.toml
python train_anywhere.py                       # now on OpenCL
torchrun --standalone --nproc-per-node 2 train_anywhere.py  # a device for each rank
"""

import os
from collections.abc import Iterator

import numpy as np

from mldevices import cpu_device, local_device

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def batches(count: int) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(RANK)
    for _ in range(count):
        x = rng.normal(size=256)
        yield {"x": x, "y": 3 * x - 1 + rng.normal(scale=0.1, size=256)}


def average_over_ranks(values: np.ndarray) -> np.ndarray:
    if WORLD == 1:
        return values
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo")
    shared = values | cpu_device(library="torch")
    dist.all_reduce(shared)
    return np.asarray(shared / WORLD)


def main() -> None:
    dev, home = local_device(dtype="float32"), cpu_device(library="numpy")
    line = np.zeros(2)
    for batch in batches(60) | dev:
        error = batch["x"] * float(line[0]) + float(line[1]) - batch["y"]
        terms = (error * batch["x"], error) | home
        line -= 0.2 * average_over_ranks(np.mean(terms, axis=1))
    print(
        f"rank {RANK} on {dev}: slope {line[0]:.1f}, intercept {line[1]:.1f}\n", end="", flush=True
    )
    if WORLD > 1:
        import torch.distributed as dist

        dist.destroy_process_group()


if __name__ == "__main__":
    main()
