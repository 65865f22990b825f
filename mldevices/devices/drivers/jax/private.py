"""JAX's private names, each with what we do in a version that lacks it. It imports no JAX."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

from mldevices.devices.drivers import find

_ON_ONE_DEVICE = attrgetter("aval.dtype", "sharding._device", "sharding._memory_kind")
_ANYWHERE = attrgetter("dtype", "sharding")


def signatures(xs: list[Any]) -> list[Hashable]:
    """Return keys that are equal for arrays of one dtype and sharding.

    Each array on one device has its own sharding object, and JAX compares those slowly, in Python.
    """
    try:
        return list(map(_ON_ONE_DEVICE, xs))
    except AttributeError:  # Some have another kind of sharding.
        return list(map(_ANYWHERE, xs))


def has_started() -> bool | None:
    """Every public way to ask would start JAX. With None, only our own use of it is known."""
    started = find("jax._src.xla_bridge", "backends_are_initialized")
    return started() if started else None


def may_be_tracing() -> bool:
    """Return False, quickly, outside all transformations. With True, the caller tries an array."""
    is_clean = find("jax._src.core", "trace_state_clean")
    return not is_clean() if is_clean else has_started() is not False


def mesh_of_with_block() -> Any:
    """Return the mesh of a ``with mesh:`` block. With None, the user is told of `jax.set_mesh`."""
    resources = find("jax._src.mesh", "thread_resources")
    return getattr(getattr(resources, "env", None), "physical_mesh", None)


def is_pytree(cls: type) -> bool:
    """Older versions have no public way to ask. With False, it is entered by its attributes."""
    public = find("jax.tree_util", "is_tree_node")
    return bool(public(cls)) if public else cls in (find("jax._src.tree_util", "_registry") or ())
