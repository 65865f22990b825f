"""One driver for each array library, and what must be known before any is imported."""

from __future__ import annotations

from typing import NamedTuple


class Library(NamedTuple):
    """The facts about a library that need no import."""

    module: str
    backends: tuple[str, ...]
    aliases: tuple[str, ...] = ()


# In the order in which they are offered NumPy data that must leave the host.
LIBRARIES = {
    "numpy": Library("numpy", ("cpu",), ("np", "scipy")),
    "cupy": Library("cupy", ("cuda", "rocm")),
    "torch": Library("torch", ("cpu", "cuda", "rocm", "metal", "oneapi", "plugin"), ("pytorch",)),
    "jax": Library("jax", ("cpu", "cuda", "rocm", "oneapi", "xla")),
    "mlx": Library("mlx.core", ("cpu", "metal")),
    "pyopencl": Library("pyopencl", ("opencl",), ("opencl",)),
}

# Classes whose own `|` neither understands a device nor gives way to it, by module.
GREEDY_PIPES = {
    "pyopencl.array": ("Array",),
    "mlx.core": ("array",),
    "scipy.sparse": ("dok_array", "dok_matrix"),
    "tensordict": ("TensorDictBase",),
    "flax.nnx": ("Variable", "State"),
}
# The like for a function that a decorator installs as `|` on each class, and where it lives.
GREEDY_FUNCTIONS = {"tensordict": ("tensordict.tensorclass", "_or")}
