"""MLX arrays.

They live in memory that the CPU and GPU share, and record no device. So an array counts as
being on MLX's default device, unless a move put it on the other one.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import mlx.core as mx
import numpy as np

from mldevices import interrupts
from mldevices.adaptors.arrays import Dense
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Mover, Random, Sampler, Threaded
from mldevices.adaptors.walk.kinds import A_DEVICE
from mldevices.devices import drivers
from mldevices.devices.drivers.mlx import DRIVER, METAL
from mldevices.devices.places import HOST, NOWHERE, Place, Target
from mldevices.errors import LeafError

_DTYPES = {
    name: getattr(mx, "bool_" if name == "bool" else name)
    for name in (host.STANDARD - {"complex128"}) | {"bfloat16"}
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_placed: dict[Place, dict[int, weakref.ref[mx.array]]] = {HOST: {}, METAL: {}}
# Streams for prefetching threads to share, by process and device: each has a thread for ever.
_idle_streams: dict[tuple[int, str], list[mx.Stream]] = defaultdict(list)


def _default_place() -> Place:
    return (DRIVER.gpu() or HOST) if mx.default_device().type == mx.gpu else HOST


def _mark(arrays: list[mx.array], target: Target) -> list[mx.array]:
    if target.place not in (NOWHERE, _default_place()):
        for x in arrays:
            interrupts.keep_weakly(_placed[target.place], x)
    return arrays


@contextmanager
def _spare_stream(device: mx.Device) -> Iterator[mx.Stream]:
    idle = _idle_streams[os.getpid(), str(device)]
    try:
        stream = idle.pop()
    except IndexError:
        stream = mx.new_thread_unsafe_stream(device)
    try:
        yield stream
    finally:
        idle.append(stream)


@contextmanager
def _prefetching() -> Iterator[None]:
    with ExitStack() as stack:
        for device in [mx.cpu, mx.gpu] if DRIVER.gpu() else [mx.cpu]:
            mx.set_default_stream(stack.enter_context(_spare_stream(device)))
        yield


def _computed(
    xs: list[mx.array], operation: Callable[..., mx.array], dtype: mx.Dtype, device: mx.Device
) -> list[mx.array]:
    """Apply `operation` now. A lazy array can only be computed on the thread that made it."""
    # A forked child lacks the thread behind its parent's stream.
    with _spare_stream(device) if drivers.is_forked() else nullcontext(device) as stream:
        results = [operation(x, dtype, stream=stream) for x in xs]
        with suppress(ValueError):  # Under `compile` or `vmap` there are no values yet.
            mx.eval(results)
    return results


def _check_not_traced(xs: list[mx.array]) -> None:
    """Refuse an array that MLX is transforming. The only sign is that `async_eval` refuses it."""
    try:
        mx.async_eval([x[None] for x in xs])
    except ValueError as error:
        raise LeafError(
            "is being traced by MLX, and no gradient or value could follow it into another "
            "library. Convert it outside mx.grad, mx.compile and mx.vmap."
        ) from error


def _from_numpy(x: np.ndarray, dtype: mx.Dtype) -> mx.array:
    if host.dtype_name(x.dtype) == "bfloat16":
        return _computed([mx.array(x.view(np.uint16))], mx.view, dtype, mx.cpu)[0]
    return mx.array(x, dtype=dtype)  # Without `dtype=`, MLX would narrow float64 in silence.


class MLXSampler(Sampler):
    def __init__(self, target: Target, stream: mx.Device, seed: int) -> None:
        self._target, self._stream = target, stream
        self.native = mx.random.key(seed)

    def _draw(self, function: Callable[..., mx.array], *args: object) -> mx.array:
        self.native, key = mx.random.split(self.native)
        mx.eval(self.native)  # A lazy key would keep the graph of all before it.
        return _mark([function(*args, key=key, stream=self._stream)], self._target)[0]

    def _floats(self, function: Callable[..., mx.array], shape: Shape, dtype: str) -> mx.array:
        # MLX draws no float64.
        drawn = _DTYPES["float32" if dtype == "float64" else dtype]
        return self._draw(
            lambda **how: function(shape=shape, dtype=drawn, **how).astype(
                _DTYPES[dtype], stream=self._stream
            )
        )

    def uniform(self, shape: Shape, dtype: str) -> mx.array:
        return self._floats(mx.random.uniform, shape, dtype)

    def normal(self, shape: Shape, dtype: str) -> mx.array:
        return self._floats(mx.random.normal, shape, dtype)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> mx.array:
        # `randint` goes through float32, so it can't reach most values of a wide range.
        def draw(**how: object) -> mx.array:
            halves = mx.floor(mx.random.uniform(shape=(4, *shape), **how) * 65536).astype(mx.uint64)
            bits = (halves[0] << 48) | (halves[1] << 32) | (halves[2] << 16) | halves[3]
            span, start = (mx.array(np.uint64(n % 2**64)) for n in (high - low, low))
            return (bits % span + start).astype(_DTYPES[dtype])

        return self._draw(draw)


class MLXMover(Mover, Random, Threaded):
    writes_through = False

    def dtype(self, x: mx.array) -> str:
        return _NAMES[x.dtype]

    def place(self, x: mx.array) -> Place:
        for place, arrays in _placed.items():
            if id(x) in arrays:
                return place
        return HOST if x.dtype == mx.float64 else _default_place()

    def holds(self, dtype: str, place: Place) -> bool:
        on_host = place == HOST or (place == NOWHERE and _default_place() == HOST)
        return dtype in _DTYPES and (dtype != "float64" or on_host)

    def to(self, xs: list[mx.array], target: Target, dtype: str | None) -> list[mx.array]:
        if dtype is None:
            return _mark([mx.array(x) for x in xs], target)
        wide = mx.float64 in (xs[0].dtype, _DTYPES[dtype])
        stream = mx.cpu if wide else self.native(target)
        return _mark(_computed(xs, mx.array.astype, _DTYPES[dtype], stream), target)

    def export(self, xs: list[mx.array], leaving: bool) -> list[np.ndarray]:
        if mx.issubdtype(xs[0].dtype, mx.inexact):
            _check_not_traced(xs)
        # MLX reuses a buffer that no array of its own refers to, so these are copies.
        dtype = host.numpy_dtype(self.dtype(xs[0]))
        if xs[0].dtype == mx.bfloat16:
            how = (mx.array.astype, mx.float32) if dtype is None else (mx.view, mx.uint16)
            xs = _computed(xs, *how, mx.default_device())
        mx.eval(xs)
        return [np.array(x) if dtype is None else np.array(x).view(dtype) for x in xs]

    def upload(self, hosts: list[np.ndarray], target: Target, dtype: str | None) -> list[mx.array]:
        name = dtype or host.dtype_name(hosts[0].dtype)
        staged = host.numpy_dtype(name) or np.dtype("float32")
        return _mark([_from_numpy(host.densify(x, staged), _DTYPES[name]) for x in hosts], target)

    def summary(self, x: mx.array) -> tuple[str, tuple[int, ...], int]:
        return self.dtype(x), tuple(x.shape), x.nbytes

    def native_dtype(self, name: str) -> mx.Dtype:
        return _DTYPES[name]

    def copy(self, x: mx.array) -> mx.array:
        return mx.array(x)

    def sampler(self, target: Target, seed: int) -> Sampler:
        return MLXSampler(target, self.native(target), seed)

    def prefetching(self, target: Target) -> AbstractContextManager[None]:
        return _prefetching()

    def publish(self, xs: Sequence[mx.array]) -> None:
        mx.eval(xs)


MOVER = MLXMover(DRIVER)
KINDS = {mx.array: Dense(MOVER), mx.Device: A_DEVICE}
