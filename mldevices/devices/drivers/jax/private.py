"""JAX's private names. Where one is missing, the feature that needs it raises a `DeviceError`.

This module imports no JAX.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable
from operator import attrgetter
from typing import TYPE_CHECKING

from mldevices.devices.drivers import find, lacking

if TYPE_CHECKING:
    import jax

_ON_ONE_DEVICE = attrgetter("aval.dtype", "sharding._device", "sharding._memory_kind")
_ANYWHERE = attrgetter("dtype", "sharding")


def signatures(xs: list[jax.Array]) -> list[Hashable]:
    """Return keys that are equal for arrays of one dtype and sharding.

    Each array on one device has its own sharding object, and JAX compares those slowly, in Python.
    """
    try:
        return list(map(_ON_ONE_DEVICE, xs))
    except AttributeError:  # Only a sharding on one device has those attributes.
        return list(map(_ANYWHERE, xs))


def has_started() -> bool:
    """Return whether JAX has started its backends. Every public way to ask would start them."""
    if not sys.modules.get("jax"):
        return False
    started = find("jax._src.xla_bridge", "backends_are_initialized")
    if started is None:
        raise lacking("JAX", "backends_are_initialized", "tell whether JAX has started")
    return bool(started())


def is_transforming() -> bool:
    """Return whether the caller is under `jit`, `grad` or any other transformation."""
    is_clean = find("jax._src.core", "trace_state_clean")
    if is_clean is None:
        raise lacking("JAX", "trace_state_clean", "keep a DeviceRNG from drawing under jax.jit")
    return not is_clean()


def mesh_of_with_block() -> jax.sharding.Mesh:
    """Return the mesh of a ``with mesh:`` block, which is empty outside one."""
    resources = find("jax._src.mesh", "thread_resources")
    if resources is None:
        raise lacking("JAX", "thread_resources", "find a mesh that jax.set_mesh has not set")
    return resources.env.physical_mesh


def is_pytree(cls: type) -> bool:
    """Return whether `cls` is a registered pytree. JAX 0.8 has no public way to ask."""
    public = find("jax.tree_util", "is_tree_node")
    if public:
        return bool(public(cls))
    registry = find("jax._src.tree_util", "_registry")
    if registry is None:
        raise lacking("JAX", "is_tree_node or _registry", "tell whether a class is a pytree")
    return cls in registry
