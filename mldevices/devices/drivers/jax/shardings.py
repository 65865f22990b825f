"""What a sharding says, and its form as text. JAX's own hold devices, and can't be pickled."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mldevices.devices.drivers.jax import private
from mldevices.errors import DeviceError, summarize

if TYPE_CHECKING:
    import jax


def of(target: Any) -> Any:
    """Return the sharding that a mesh or a `PartitionSpec` means, and anything else as it is."""
    import jax

    if isinstance(target, jax.sharding.Mesh):
        return jax.sharding.NamedSharding(target, jax.sharding.PartitionSpec())
    if not isinstance(target, jax.sharding.PartitionSpec):
        return target
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        mesh = private.mesh_of_with_block()
    if mesh.empty:
        raise DeviceError(
            f"{target} needs a current mesh. Make the device under jax.set_mesh(mesh)."
        )
    try:
        return jax.sharding.NamedSharding(mesh, target)
    except Exception as error:
        raise DeviceError(f"{target} does not fit the current mesh: {summarize(error)}") from error


def on_device(device: jax.Device, memory_kind: str | None = None) -> jax.sharding.Sharding:
    """Return the sharding that JAX gives an array which is simply on `device`."""
    import jax

    make = getattr(jax.sharding, "make_single_device_sharding", None)  # Older versions lack it.
    return (make or jax.sharding.SingleDeviceSharding)(device, memory_kind=memory_kind)


def has_mesh(sharding: jax.sharding.Sharding) -> bool:
    """Return whether a sharding is over a mesh that the user made.

    Its class is not enough: JAX has announced that `on_device` will give a `NamedSharding` too.
    """
    import jax

    if not isinstance(sharding, jax.sharding.NamedSharding):
        return False
    device, *others = sharding.device_set
    return bool(others) or sharding != on_device(device, sharding.memory_kind)


def is_one_device(sharding: jax.sharding.Sharding) -> bool:
    """Return whether a sharding says no more than its single device does."""
    if len(sharding.device_set) != 1:
        return False
    (device,) = sharding.device_set
    return sharding.memory_kind in (None, device.default_memory().kind)


@lru_cache(maxsize=128)
def to_text(sharding: jax.sharding.Sharding) -> str:
    import jax

    if not isinstance(sharding, jax.sharding.NamedSharding):
        return repr(sharding)
    mesh: Any = sharding.mesh
    # P("a"), P(("a",)) and P("a", None) are one layout.
    spec = [[axes] if isinstance(axes, str) else list(axes or ()) for axes in sharding.spec]
    while spec and not spec[-1]:
        spec.pop()
    fields = {
        "mesh": dict(mesh.shape),
        "spec": spec,
        "platform": mesh.devices.flat[0].platform,
        "ids": [device.id for device in mesh.devices.flat],
        "types": [kind.name for kind in mesh.axis_types],
        "memory": sharding.memory_kind,
    }
    return json.dumps(fields, separators=(",", ":"))


@lru_cache(maxsize=128)
def from_text(text: str) -> jax.sharding.Sharding:
    import jax
    import numpy as np

    fields = json.loads(text)
    by_id = {device.id: device for device in jax.devices(fields["platform"])}
    devices = np.array([by_id[i] for i in fields["ids"]]).reshape(tuple(fields["mesh"].values()))
    types = tuple(jax.sharding.AxisType[name] for name in fields["types"])
    mesh = jax.sharding.Mesh(devices, tuple(fields["mesh"]), axis_types=types)
    spec = jax.sharding.PartitionSpec(*(tuple(axes) or None for axes in fields["spec"]))
    return jax.sharding.NamedSharding(mesh, spec, memory_kind=fields["memory"])
