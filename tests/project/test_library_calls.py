"""Each name that the source takes from an array library exists in the real package.

This covers the paths for oneAPI too, which nothing simulates.
"""

import ast
import functools
import re

import pytest
from support import ROOT, need

# For each of our modules: the names by which it knows its library, and that library.
ALIASES = {
    "torch": {"torch": "torch", "self.lib": "torch", "Tensor": "torch.Tensor"},
    "jax": {"jax": "jax", "jnp": "jax.numpy", "self.lib": "jax"},
    "cupy": {"cupy": "cupy", "cupyx": "cupyx", "self.lib": "cupy"},
    "mlx": {"mx": "mlx.core", "self.lib": "mlx.core"},
    "pyopencl": {"cl": "pyopencl", "self.lib": "pyopencl"},
}
# The source uses these only for their own objects, so the user has imported them.
SUBMODULES = {
    "cupy": ["cupyx.scipy.sparse"],
    "mlx": ["mlx.core"],
    "torch": ["torch.distributed.tensor"],
}


def resolve(dotted):
    first, *rest = dotted.split(".")
    return functools.reduce(getattr, rest, need(first))


@pytest.mark.parametrize("library", ALIASES)
def test_every_name_exists(library):
    for module in SUBMODULES.get(library, []):
        need(module)
    files = [
        p
        for p in ROOT.glob("mldevices/**/*.py")
        if re.search(f"(drivers|adaptors)/{library}", p.relative_to(ROOT).as_posix())
    ]
    chains = {
        ast.unparse(node)
        for path in files
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
    }
    names = {
        real + chain.removeprefix(alias)
        for chain in chains
        for alias, real in ALIASES[library].items()
        if re.fullmatch(rf"{alias}(\.\w+)+", chain)
    }
    assert len(names) > 10
    for name in names:
        resolve(name)
