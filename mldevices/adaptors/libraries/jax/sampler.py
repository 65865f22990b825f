"""Random numbers from a JAX key."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mldevices.adaptors.libraries.jax.abstract import fitted
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Sampler
from mldevices.errors import DeviceError, LeafError


class JAXSampler(Sampler):
    def __init__(self, native: Any, seed: int) -> None:
        self._target = native
        # A generator may be made or moved under `jax.jit`, where a stored tracer would leak.
        with jax.ensure_compile_time_eval():
            words = np.array(divmod(seed, 2**32), np.uint32)
            self.native = jax.random.wrap_key_data(words, impl="threefry2x32")
            if isinstance(native, jax.Device):
                self.native = jax.device_put(self.native, native)

    def _draw(self, function: Any, *args: Any) -> Any:
        try:
            target = fitted(self._target, args[0])
        except LeafError as error:
            raise DeviceError(f"The draw {error}") from error.__cause__
        self.native, key = jax.random.split(self.native)
        drawn = function(key, *args)
        return drawn if target is None else jax.device_put(drawn, target)

    def uniform(self, shape: Shape, dtype: str) -> Any:
        return self._draw(jax.random.uniform, shape, jnp.dtype(dtype))

    def normal(self, shape: Shape, dtype: str) -> Any:
        return self._draw(jax.random.normal, shape, jnp.dtype(dtype))

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        return self._draw(jax.random.randint, shape, low, high, jnp.dtype(dtype))
