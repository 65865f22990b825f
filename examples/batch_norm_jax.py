"""Batch norm in JAX: a device gives the CPU's gradients, and the statistics follow the model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mldevices import Device, cpu_device, default_device_rng, get_device, xla_device


def loss(weights: Any, stats: Any, x: Any, training: bool) -> tuple[Any, Any]:
    x = x | get_device(stats)
    seen = {"mean": x.mean(0), "var": x.var(0)} if training else stats
    y = (x - seen["mean"]) / jnp.sqrt(seen["var"] + 1e-5) * weights["scale"] + weights["shift"]
    return jnp.tanh(y).var(), jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, stats, seen)


def main(dev: Device) -> None:
    cpu = cpu_device(library="jax")
    rng = default_device_rng(cpu, seed=0)
    weights, x = {"scale": rng.normal(4), "shift": rng.normal(4)}, rng.normal((8, 4))
    results = []
    for place in (cpu, dev):
        model = (weights, {"mean": jnp.zeros(4), "var": jnp.ones(4)}) | place
        step = jax.grad(loss, argnums=(0, 2), has_aux=True)
        in_training, stats = step(*model, x, True)
        in_evaluation, _ = step(model[0], stats, x, False)
        assert get_device(stats) == place
        results.append(jax.tree.leaves((in_training, in_evaluation, stats) | cpu))

    for expected, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    print(f"Gradients and running statistics on {dev} match the CPU's.")


if __name__ == "__main__":
    main(xla_device(jax.local_devices()[-1]))
