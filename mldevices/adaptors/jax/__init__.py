"""JAX arrays, tracers and random keys.

A compiled identity function uploads many small arrays several times faster than `device_put`,
but must be compiled for each list of shapes. So only a list that keeps coming back gets one, and
only a few ever do.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from mldevices import interrupts
from mldevices.adaptors.arrays import Dense
from mldevices.adaptors.jax.shardings import Struct, as_sharding, fitted, for_rank
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import (
    MANAGED_MEMORY,
    Lending,
    Mover,
    OwnDtypes,
    Random,
    Sampler,
    Threaded,
    grouped,
)
from mldevices.adaptors.walk.kinds import A_DEVICE, A_SHARDING
from mldevices.devices.drivers.jax import DRIVER, private, shardings
from mldevices.devices.places import NOWHERE, UNCOMMITTED, Place, Placement, Target
from mldevices.errors import DeviceError, LeafError

_COUNT = range(16, 2049)
_MAX_BYTES = 64 << 20
_MAX_COMPILED = 8
_SIGHTINGS = 3
# XLA copies less than this on the caller's thread.
_INLINE_BYTES = 100_000

_recent: deque[int] = deque(maxlen=16)
_compiled: dict[Hashable, jax.stages.Compiled] = {}


def upload(hosts: list[np.ndarray], dtype: np.dtype, sharding: Sharding | None) -> list[jax.Array]:
    forked = DRIVER.has_lost_its_threads()
    if forked and any(x.size * dtype.itemsize >= _INLINE_BYTES for x in hosts):
        DRIVER.check_threads()
    identity = None if forked else _identity_for(hosts, dtype, sharding)
    # On the CPU, `device_put` keeps using NumPy's memory, even with `may_alias=False`.
    shares = not identity and (
        sharding is None or next(iter(sharding.device_set)).platform == "cpu"
    )
    dense = [host.densify(x, dtype, copy=shares) for x in hosts]
    with interrupts.held():  # JAX 0.12 drops a Ctrl-C in its caches, or makes it a ValueError.
        results = identity(*dense) if identity else jax.device_put(dense, sharding)
    # Until the transfer ends, a write to the source could still reach the result.
    return list(jax.block_until_ready(results))


def _identity_for(
    hosts: list[np.ndarray], dtype: np.dtype, sharding: Sharding | None
) -> jax.stages.Compiled | None:
    if len(hosts) not in _COUNT or sharding is None or not shardings.is_one_device(sharding):
        return None
    key = (sharding, dtype, *[x.shape for x in hosts])
    identity = _compiled.get(key)
    if identity:
        return identity
    if len(_compiled) >= _MAX_COMPILED or sum(x.nbytes for x in hosts) > _MAX_BYTES:
        return None
    _recent.append(hash(key))
    if list(_recent).count(hash(key)) < _SIGHTINGS:
        return None
    specs = [jax.ShapeDtypeStruct(x.shape, dtype, sharding=sharding) for x in hosts]
    identity = jax.jit(lambda *xs: xs, out_shardings=sharding).lower(*specs).compile()
    return _compiled.setdefault(key, identity)


def forget() -> None:
    _recent.clear()
    _compiled.clear()


class JAXSampler(Sampler):
    def __init__(self, native: jax.Device | Sharding | None, seed: int) -> None:
        self._target = native
        # A generator may be made or moved under `jax.jit`, where a stored tracer would leak.
        with jax.ensure_compile_time_eval():
            words = np.array(divmod(seed, 2**32), np.uint32)
            self.native = jax.random.wrap_key_data(words, impl="threefry2x32")
            if isinstance(native, jax.Device):
                self.native = jax.device_put(self.native, native)

    def _draw(self, function: Callable[..., jax.Array], *args: Any) -> jax.Array:
        try:
            target = fitted(self._target, args[0])
        except LeafError as error:
            raise DeviceError(f"The draw {error}") from error.__cause__
        self.native, key = jax.random.split(self.native)
        drawn = function(key, *args)
        return drawn if target is None else jax.device_put(drawn, target)

    def uniform(self, shape: Shape, dtype: str) -> jax.Array:
        return self._draw(jax.random.uniform, shape, jnp.dtype(dtype))

    def normal(self, shape: Shape, dtype: str) -> jax.Array:
        return self._draw(jax.random.normal, shape, jnp.dtype(dtype))

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> jax.Array:
        return self._draw(jax.random.randint, shape, low, high, jnp.dtype(dtype))


Tracer = jax.core.Tracer
_FEW = 8
_WIDE = ("float64", "complex128", "int64", "uint64")


@lru_cache(maxsize=256)
def _place_of(sharding: Sharding) -> Place:
    return DRIVER.identify(NOWHERE, sharding)


def _sharding(x: jax.Array) -> Sharding | None:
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


def _are_live(xs: Sequence[jax.Array]) -> bool:
    """Return, in bulk, whether all are ordinary arrays with values."""
    cls, *others = set(map(type, xs))
    ordinary = not others and not issubclass(cls, Tracer) and isinstance(xs[0].dtype, np.dtype)
    return ordinary and not any(map(type(xs[0]).is_deleted, xs))


class JAXMover(Mover, Lending, OwnDtypes, Random, Threaded):
    writes_through = False
    immutable = True
    pickles = False

    def dtype(self, x: jax.Array) -> str:
        if isinstance(x.dtype, np.dtype):
            return host.dtype_name(x.dtype)
        return f"key<{jax.random.key_impl(x)}>"

    def place(self, x: jax.Array) -> Place:
        sharding = _sharding(x)
        return NOWHERE if sharding is None else _place_of(sharding)

    def handle(self, x: jax.Array) -> Sharding | None:
        return _sharding(x) if self.place(x).detail else None

    def likeness(self, x: jax.Array) -> tuple[Place, Sharding | None, Placement | None]:
        sharding = _sharding(x)
        if sharding is None:
            return NOWHERE, None, None
        if shardings.has_mesh(sharding):
            whole = jax.sharding.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())
            return _place_of(whole), whole, None
        committed = (x.to_concrete_value() if isinstance(x, Tracer) else x).committed
        return self.place(x), self.handle(x), None if committed else UNCOMMITTED

    def groups(self, xs: list[jax.Array]) -> dict[Hashable, list[jax.Array]]:
        if not _are_live(xs):
            return grouped([(x.dtype, _sharding(x)) for x in xs], xs)
        return grouped(private.signatures(xs), xs)

    def places(self, xs: Sequence[jax.Array]) -> set[Place]:
        if len(xs) > _FEW:
            xs = [group[0] for group in self.groups(list(xs)).values()]
        return set(map(self.place, xs))

    def resides(self, xs: Sequence[jax.Array], target: Target) -> bool:
        if isinstance(target.handle, jax.sharding.NamedSharding) and target.place.detail is None:
            return all(_sharding(x) == target.handle for x in xs)  # A mesh of one device.
        return super().resides(xs, target)

    def holds(self, dtype: str, place: Place) -> bool:
        if DRIVER.lacks(dtype, place):
            return False
        if dtype in _WIDE:
            return bool(jax.config.jax_enable_x64)
        return dtype in host.STANDARD or dtype.startswith("key<") or hasattr(jnp, dtype)

    def why_not_held(self, dtype: str) -> str:
        advice = 'For 64-bit types, call jax.config.update("jax_enable_x64", True).'
        return advice if dtype in _WIDE else ""

    @interrupts.held()  # JAX may drop a Ctrl-C here, as it does in `upload`.
    def to(self, xs: list[jax.Array], target: Target, dtype: str | None) -> list[jax.Array] | None:
        native = self.native(target)
        DRIVER.check_threads()
        spans_processes = not getattr(native, "is_fully_addressable", True)
        if spans_processes and getattr(xs[0], "is_fully_addressable", False):
            if isinstance(xs[0].dtype, np.dtype):
                return None  # It is this process's part of a global array.
        if target.placement == UNCOMMITTED and isinstance(xs[0].dtype, np.dtype):
            if not (self.resides(xs, target) or any(isinstance(x, Tracer) for x in xs)):
                return None  # Only an upload makes an uncommitted array.
        if dtype is not None:
            xs = _cast(xs, dtype)
        if native is None or self.resides(xs, target):
            return xs
        source = _sharding(xs[0])
        if isinstance(native, jax.Device) and source is not None:
            # A bare device can't take an array out of pinned_host.
            kind = native.default_memory().kind
            if source.memory_kind != kind:
                native = shardings.on_device(native, kind)
        ends = [fitted(native, x.shape) for x in xs]
        moved = list(jax.device_put(xs, ends))
        # Where both have a device, they may share its buffer, and donating one deletes both.
        if source is not None and source.device_set & as_sharding(native).device_set:
            return [
                x if end == source else new.copy() if x.size else new
                for x, new, end in zip(xs, moved, ends)
            ]
        return moved

    def export(self, xs: list[jax.Array], leaving: bool) -> list[np.ndarray]:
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

    def upload(self, hosts: list[np.ndarray], target: Target, dtype: str | None) -> list[jax.Array]:
        native, staged = self.native(target), host.target_dtype(hosts[0], dtype)
        if not getattr(native, "is_fully_addressable", True):
            return [_from_local_part(x.astype(staged), for_rank(native, x.ndim)) for x in hosts]
        if isinstance(native, jax.sharding.NamedSharding):
            ends = [fitted(native, x.shape) for x in hosts]
            sent = {
                end: iter(upload(group, staged, end)) for end, group in grouped(ends, hosts).items()
            }
            return [next(sent[end]) for end in ends]
        if target.placement == UNCOMMITTED:
            with jax.default_device(native):
                return upload(hosts, staged, None)
        return upload(hosts, staged, as_sharding(native))

    def largest(self, x: jax.Array) -> float:
        if isinstance(x, Tracer):  # Under `jit` it has no values yet.
            x = x.to_concrete_value()
        return 0 if x is None else super().largest(x)

    def smallest(self, x: jax.Array, with_zeros: bool) -> float:
        if isinstance(x, Tracer):
            x = x.to_concrete_value()
        if x is None:
            return np.inf
        return float(jnp.abs(x).min(initial=np.inf, where=None if with_zeros else x != 0))

    def copy(self, x: jax.Array) -> jax.Array:
        if isinstance(x, Tracer):
            return x
        # Unlike `x.copy()`, this compiles nothing for a new shape.
        return jax.device_put(x, x.sharding if x.committed else None, may_alias=False)

    def spans(self, x: jax.Array) -> list[tuple[Hashable, int, int]]:
        if isinstance(x, Tracer) or not x.size:
            return []
        buffers = (x if isinstance(x.dtype, np.dtype) else self.to_words(x)).addressable_shards
        return [((shard.device, shard.data.unsafe_buffer_pointer()), 0, 1) for shard in buffers]

    def addresses(self, x: jax.Array) -> list[tuple[Hashable, int, int]]:
        if isinstance(x, Tracer) or not x.size:
            return []
        shards = (x if isinstance(x.dtype, np.dtype) else self.to_words(x)).addressable_shards
        found: list[tuple[Hashable, int, int]] = []
        for part in (shard.data for shard in shards):
            start = part.unsafe_buffer_pointer()
            found.append(((self.place(part), 0), start, start + part.nbytes))
        return found

    def lend(self, x: jax.Array, shared: bool) -> jax.Array | None:
        return None if isinstance(x, Tracer) or not x.size else x

    def borrow(self, lent: Any) -> jax.Array | None:
        if lent.__dlpack_device__()[0] == MANAGED_MEMORY:
            return None
        # XLA gives borrowed memory back while queued work may still read it, and aborts if
        # it is donated. So the result is a copy that XLA owns.
        with jax.ensure_compile_time_eval():
            view = jax.dlpack.from_dlpack(lent)
            return jnp.copy(view).block_until_ready()

    def to_words(self, x: jax.Array) -> jax.Array:
        return jax.random.key_data(x)

    def from_bytes(self, data: np.ndarray, dtype: Any) -> jax.Array:
        words = np.array(data, order="C").view(np.uint32)
        return jax.random.wrap_key_data(words, impl=dtype.removeprefix("key<").removesuffix(">"))

    def sampler(self, target: Target, seed: int) -> Sampler:
        DRIVER.check_threads()
        return JAXSampler(self.native(target), seed)

    def prefetching(self, target: Target) -> AbstractContextManager[object]:
        # `with jax.enable_x64()` reaches only the thread that entered it.
        return jax.enable_x64(jax.config.jax_enable_x64)  # type: ignore[no-any-return]


def _cast(xs: list[jax.Array], dtype: str) -> list[jax.Array]:
    """The arrays have one sharding. JAX 0.12 can't compute on those in the host's memory."""
    source = _sharding(xs[0])
    if source is None or source.memory_kind != "pinned_host":
        return [x.astype(dtype) for x in xs]
    usable = source.with_memory_kind("device")
    return [jax.device_put(jax.device_put(x, usable).astype(dtype), source) for x in xs]


def _from_local_part(part: np.ndarray, native: Sharding) -> jax.Array:
    try:
        return jax.make_array_from_process_local_data(native, part)
    except (ValueError, IndexError) as error:
        raise LeafError(
            f"has shape {part.shape} in this process, which does not divide as {native.spec} over "
            "its devices. If it is a short last batch, give its loader drop_last=True. Otherwise "
            "pad it, or give xla_device a function that returns another sharding."
        ) from error


MOVER = JAXMover(DRIVER)
DRIVER.caches += [lambda place: forget(), lambda place: _place_of.cache_clear()]
_DENSE = Dense(MOVER)
KINDS = {
    jax.Array: _DENSE,
    Tracer: _DENSE,
    jax.Device: A_DEVICE,
    jax.ShapeDtypeStruct: Struct(),
    **dict.fromkeys(
        (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.PartitionSpec), A_SHARDING
    ),
}
