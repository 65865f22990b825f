"""What stands for arrays in JAX: a `ShapeDtypeStruct`, a sharding, and a tree of shardings."""

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from mldevices.adaptors.arrays import Abstract
from mldevices.adaptors.plan import Request
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.routes import cast_dtype
from mldevices.adaptors.walk.graph import MAX_DEPTH, Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import A_DEVICE, A_SHARDING, Path, steps
from mldevices.devices import detection
from mldevices.devices.drivers.jax import DRIVER, shardings
from mldevices.devices.named import xla_device
from mldevices.devices.values import Device
from mldevices.errors import LeafError


def as_sharding(native: jax.Device | Sharding) -> Sharding:
    return shardings.on_device(native) if isinstance(native, jax.Device) else native


def for_rank(native: jax.Device | Sharding | None, ndim: int) -> jax.Device | Sharding | None:
    """An array with fewer axes than a spec has is replicated."""
    if isinstance(native, NamedSharding) and ndim < len(native.spec):
        whole = jax.sharding.PartitionSpec()
        return NamedSharding(native.mesh, whole, memory_kind=native.memory_kind)
    return native


def fitted(native: jax.Device | Sharding | None, shape: Shape) -> jax.Device | Sharding | None:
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
    def update(self, x: jax.ShapeDtypeStruct, request: Request) -> jax.ShapeDtypeStruct:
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


class Prefix:
    __name__ = "tree"

    def __init__(self, devices: dict[Path, Device]) -> None:
        self._devices = devices

    def __call__(self, path: Path, leaf: object) -> Device:
        for length in range(len(path), -1, -1):
            if path[:length] in self._devices:
                return self._devices[path[:length]]
        raise LeafError(
            "has no sharding in the tree that xla_device was given. Add one for it or for a "
            "container above it, or leave it out with skip=."
        )


def read(tree: object) -> Prefix | None:
    """Return None if `tree` is not a container of shardings."""
    graph = Graph(tree, keep=lambda obj, kind, parent: kind in (A_DEVICE, A_SHARDING))
    devices: dict[Path, Device] = {}
    pending: list[tuple[Path, Visit]] = [((), graph.top)]
    while pending:
        path, visit = pending.pop()
        if isinstance(visit, Branch) and len(path) < MAX_DEPTH:
            pending += [
                ((*path, *steps(visit.parts.keys[i])), child) for i, child in graph.edges[visit]
            ]
        elif path and visit.kind in (A_DEVICE, A_SHARDING):
            devices[path] = xla_device(visit.obj)
        else:
            return None
    return Prefix(devices) if devices else None
