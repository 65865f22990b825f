"""JAX arrays, tracers and random keys."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mldevices.adaptors import host
from mldevices.adaptors.classify import RUNTIME
from mldevices.adaptors.libraries.jax import uploads
from mldevices.adaptors.mover import MANAGED_MEMORY, Mover, Sampler, Shape
from mldevices.adaptors.paths import LeafError
from mldevices.devices.driver import NOWHERE, Place
from mldevices.devices.libraries.jax import DRIVER
from mldevices.devices.values import Device
from mldevices.errors import DeviceError

Tracer = jax.core.Tracer
_SIGNATURE = attrgetter("dtype", "sharding")
_WIDE = ("float64", "complex128", "int64", "uint64")


@lru_cache(maxsize=256)
def _place_of(sharding: Any) -> Place:
    return DRIVER.identify(NOWHERE, sharding)


def _sharding(x: Any) -> Any:
    """Return the sharding of `x`, or None while a transformation has not decided it."""
    if isinstance(x, Tracer):
        x = x.to_concrete_value()  # Under `jax.grad` alone, the value is at hand.
        return x.sharding if isinstance(x, jax.Array) and not isinstance(x, Tracer) else None
    try:
        deleted, sharding = x.is_deleted(), x.sharding
    except (AttributeError, TypeError):  # A key that wraps a tracer.
        return None
    if deleted:
        raise LeafError(
            "is a JAX array that was deleted, or donated to a jitted function. "
            "Use the array that the function returned."
        )
    return sharding


def _are_live(xs: Sequence[Any]) -> bool:
    """Return, in bulk, whether all are ordinary arrays with values."""
    cls, *others = set(map(type, xs))
    ordinary = not others and not issubclass(cls, Tracer) and isinstance(xs[0].dtype, np.dtype)
    return ordinary and not any(map(type(xs[0]).is_deleted, xs))


def _as_sharding(target: Any) -> Any:
    return jax.sharding.SingleDeviceSharding(target) if isinstance(target, jax.Device) else target


def _check_divides(shape: Shape, target: Any) -> None:
    if isinstance(target, jax.sharding.NamedSharding):
        try:
            target.check_compatible_aval(shape)
            target.shard_shape(shape)
        except (ValueError, IndexError, AssertionError) as error:
            raise LeafError(
                f"has shape {shape}, which does not divide as {target.spec} over the mesh "
                f"{dict(target.mesh.shape)}. Pad it, drop the last batch, or give xla_device a "
                "function that returns another sharding for this leaf."
            ) from error


class JAXSampler(Sampler):
    def __init__(self, target: Any, seed: int) -> None:
        self._target = target
        # These keep the key concrete under `jax.jit`, where a stored tracer would leak.
        with jax.ensure_compile_time_eval():
            words = np.array(divmod(seed, 2**32), np.uint32)
            self.native = jax.random.wrap_key_data(words, impl="threefry2x32")
            if isinstance(target, jax.Device):
                self.native = jax.device_put(self.native, target)

    def _draw(self, function: Any, *args: Any) -> Any:
        try:
            _check_divides(args[0], self._target)
        except LeafError as error:
            raise DeviceError(f"The draw {error}") from error.__cause__
        with jax.ensure_compile_time_eval():
            self.native, key = jax.random.split(self.native)
        drawn = function(key, *args)
        return drawn if self._target is None else jax.device_put(drawn, self._target)

    def uniform(self, shape: Shape, dtype: str) -> Any:
        return self._draw(jax.random.uniform, shape, jnp.dtype(dtype))

    def normal(self, shape: Shape, dtype: str) -> Any:
        return self._draw(jax.random.normal, shape, jnp.dtype(dtype))

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        return self._draw(jax.random.randint, shape, low, high, jnp.dtype(dtype))


class JAXMover(Mover):
    name = "jax"
    mutable = False
    pickles = False
    volatile = True  # 64-bit types can be switched on and off.

    def dtype(self, x: Any) -> str:
        if isinstance(x.dtype, np.dtype):
            return host.dtype_name(x.dtype)
        return f"key<{jax.random.key_impl(x)}>"

    def place(self, x: Any) -> Place:
        sharding = _sharding(x)
        return NOWHERE if sharding is None else _place_of(sharding)

    def handle(self, x: Any) -> Any:
        return _sharding(x) if self.place(x).detail else None

    def signatures(self, xs: Sequence[Any]) -> Iterable[Hashable]:
        if _are_live(xs):
            return map(_SIGNATURE, xs)
        return [(x.dtype, _sharding(x)) for x in xs]

    def places(self, xs: Sequence[Any]) -> set[Place]:
        return {NOWHERE if s is None else _place_of(s) for s in set(map(_sharding, xs))}

    def resides(self, xs: Sequence[Any], dev: Device) -> bool:
        if isinstance(dev._handle, jax.sharding.NamedSharding) and dev._place.detail is None:
            return all(_sharding(x) == dev._handle for x in xs)  # A mesh of one device.
        return super().resides(xs, dev)

    def holds(self, dtype: str, dev: Device) -> bool:
        if dtype in _WIDE:
            return bool(jax.config.jax_enable_x64)
        return dtype in host.STANDARD or dtype.startswith("key<") or hasattr(jnp, dtype)

    def why_not_held(self, dtype: str) -> str:
        advice = 'For 64-bit types, call jax.config.update("jax_enable_x64", True).'
        return advice if dtype in _WIDE else ""

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        return str(x.dtype), tuple(x.shape), math.prod(x.shape) * x.dtype.itemsize

    def move(self, xs: list[Any], dev: Device, dtype: str | None) -> list[Any] | None:
        target = DRIVER.native(dev)
        spans_processes = not getattr(target, "is_fully_addressable", True)
        if spans_processes and getattr(xs[0], "is_fully_addressable", False):
            if isinstance(xs[0].dtype, np.dtype):
                return None  # It is this process's part of a global array.
        if dtype is not None:
            xs = [x.astype(dtype) for x in xs]
        if target is None or self.resides(xs, dev):
            return xs
        for x in xs:
            _check_divides(x.shape, target)
        moved = list(jax.device_put(xs, target))
        source = _sharding(xs[0])
        # Where both have a device, they may share its buffer, and donating one deletes both.
        if source is not None and source.device_set & _as_sharding(target).device_set:
            return [x.copy() for x in moved]
        return moved

    def export(self, xs: list[Any], leaving: bool) -> list[Any]:
        if any(issubclass(cls, Tracer) for cls in set(map(type, xs))):
            raise LeafError(
                "is being traced by JAX, and no gradient or value could follow it into "
                "another library. Detach it by converting outside jax.jit and jax.grad."
            )
        if not (xs[0].is_fully_addressable or xs[0].is_fully_replicated):
            raise LeafError(
                "is spread over several processes. Gather it first, with "
                "jax.experimental.multihost_utils.process_allgather."
            )
        if next(iter(xs[0].devices())).platform != "cpu":
            for x in xs:
                x.copy_to_host_async()
        # What `asarray` gives is JAX's own memory, and read-only.
        return list(map(np.array if leaving else np.asarray, xs))

    def upload(self, hosts: list[Any], dev: Device, dtype: str | None) -> list[Any]:
        target, staged = DRIVER.native(dev), host.target_dtype(hosts[0], dtype)
        if not getattr(target, "is_fully_addressable", True):
            return [_from_local_part(x.astype(staged), target) for x in hosts]
        if isinstance(target, jax.sharding.NamedSharding):
            for x in hosts:
                _check_divides(x.shape, target)
        return uploads.upload(hosts, staged, _as_sharding(target))

    def copy(self, x: Any) -> Any:
        return x  # Nothing can write to it.

    def lend(self, x: Any, shared: bool) -> Any:
        return None if isinstance(x, Tracer) or not x.size else x

    def borrow(self, lent: Any) -> Any:
        if lent.__dlpack_device__()[0] == MANAGED_MEMORY:
            return None
        # XLA gives borrowed memory back while queued work may still read it, and aborts if
        # it is donated. So the result is a copy that XLA owns.
        with jax.ensure_compile_time_eval():
            view = jax.dlpack.from_dlpack(lent)
            return jnp.copy(view).block_until_ready()

    def is_opaque(self, dtype: str) -> bool:
        return dtype.startswith("key<")

    def to_bytes(self, x: Any) -> tuple[Any, Any]:
        return jax.random.key_data(x), self.dtype(x)

    def from_bytes(self, data: Any, dtype: Any) -> Any:
        words = np.array(data, order="C").view(np.uint32)
        return jax.random.wrap_key_data(words, impl=dtype.removeprefix("key<").removesuffix(">"))

    def sparse(self) -> Any:
        from mldevices.adaptors.libraries.jax.sparse import SPARSE

        return SPARSE

    def sampler(self, dev: Device, seed: int) -> Sampler:
        return JAXSampler(DRIVER.native(dev), seed)

    def prefetching(self, dev: Device) -> AbstractContextManager[Any]:
        # `with jax.enable_x64()` reaches only the thread that entered it.
        return jax.enable_x64(jax.config.jax_enable_x64)  # type: ignore[no-any-return]


def _from_local_part(part: Any, target: Any) -> Any:
    try:
        return jax.make_array_from_process_local_data(target, part)
    except (ValueError, IndexError) as error:
        raise LeafError(
            f"has shape {part.shape} in this process, which does not divide as {target.spec} over "
            "its devices. Pad it, or give xla_device a function that returns another sharding."
        ) from error


MOVER = JAXMover()
DRIVER.caches.append(lambda dev: uploads.forget())
KINDS = {
    jax.Array: MOVER,
    Tracer: MOVER,
    **dict.fromkeys((jax.sharding.Sharding, jax.sharding.Mesh, jax.ShapeDtypeStruct), RUNTIME),
}
