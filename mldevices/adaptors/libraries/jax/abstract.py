"""What stands for arrays in JAX: a `ShapeDtypeStruct`, and a sharding for an array's rank."""

from typing import Any

import jax
import numpy as np

from mldevices.adaptors.arrays.kinds import Abstract
from mldevices.adaptors.arrays.plan import Request
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.policy import cast_dtype
from mldevices.devices.hardware import detection
from mldevices.devices.libraries.jax import DRIVER, shardings
from mldevices.errors import LeafError

NamedSharding = jax.sharding.NamedSharding


def as_sharding(native: Any) -> Any:
    return shardings.on_device(native) if isinstance(native, jax.Device) else native


def for_rank(native: Any, ndim: int) -> Any:
    """An array with fewer axes than a spec has is replicated."""
    if isinstance(native, NamedSharding) and ndim < len(native.spec):
        whole = jax.sharding.PartitionSpec()
        return NamedSharding(native.mesh, whole, memory_kind=native.memory_kind)
    return native


def fitted(native: Any, shape: Shape) -> Any:
    """Return the device or sharding for an array of `shape`, or say why there is none."""
    native = for_rank(native, len(shape))
    if isinstance(native, NamedSharding):
        try:
            native.check_compatible_aval(shape)
            native.shard_shape(shape)
        except (ValueError, IndexError, AssertionError) as error:
            raise LeafError(
                f"has shape {shape}, which does not divide as {native.spec} over the mesh "
                f"{dict(native.mesh.shape)}. If it is a short last batch, give its loader "
                "drop_last=True. Otherwise pad it, or give xla_device a function that returns "
                "another sharding for this leaf."
            ) from error
    return native


class Struct(Abstract):
    def update(self, x: Any, request: Request) -> Any:
        target, dtype = request.target, x.dtype
        if target.library not in (None, "jax") or detection.why_not("jax", target.place):
            return x
        if isinstance(dtype, np.dtype) and request.dtype:
            dtype = host.numpy_dtype(cast_dtype(host.dtype_name(dtype), request.dtype))
        native = DRIVER.native(target.place, target.handle)
        sharding = x.sharding if native is None else as_sharding(fitted(native, x.shape))
        if (dtype, sharding) == (x.dtype, x.sharding):
            return x
        weak = x.weak_type and dtype == x.dtype
        return jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding, weak_type=weak)
