"""From NumPy to JAX.

A compiled identity function takes many small arrays several times faster than
`device_put`, but must be compiled for each list of shapes. So only a list that keeps
coming back gets one, and only a few ever do.
"""

from collections import deque
from typing import Any

import jax

from mldevices import interrupts
from mldevices.adaptors.transfer import host
from mldevices.devices.libraries.jax import DRIVER, shardings

_COUNT = range(16, 2049)
_MAX_BYTES = 64 << 20
_MAX_COMPILED = 8
_SIGHTINGS = 3
# XLA copies less than this on the caller's thread.
_INLINE_BYTES = 100_000

_recent: deque[int] = deque(maxlen=16)
_compiled: dict[Any, Any] = {}


def upload(hosts: list[Any], dtype: Any, sharding: Any) -> list[Any]:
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


def _identity_for(hosts: list[Any], dtype: Any, sharding: Any) -> Any:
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
