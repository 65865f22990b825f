"""One module for each library, loaded when one of its objects is first met.

An array library's module has a `MOVER`. Any module here may have `KINDS`, a table from
its library's classes to their kinds.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

# The module that defines a class (or a package above it), and ours that knows the class.
EXTENSIONS = {
    "numpy": "numpy",
    "numpy.ma": "numpy_masked",
    "scipy.sparse": "scipy",
    "cupy": "cupy",
    "cupyx.scipy.sparse": "cupy.sparse",
    "torch": "torch",
    "tensordict": "tensordict",
    "jax": "jax",
    "jaxlib": "jax",
    "jax.experimental.sparse": "jax.sparse",
    "mlx": "mlx",
    "pyopencl": "pyopencl",
}

# Packages whose objects hold arrays that only work where they are.
SEALED = {
    **dict.fromkeys(("pandas", "polars", "pyarrow", "xarray", "dask", "cudf"), "a data frame"),
    **dict.fromkeys(("matplotlib", "PIL"), "a picture"),
    # Many projects have a package of their own called "datasets", so its modules are named.
    **dict.fromkeys(
        ("h5py", "zarr", "datasets.arrow_dataset", "datasets.table"), "a store on disk"
    ),
}

# Libraries with a registry of container types: their module, and ours that reads it.
PYTREES = {"tensordict": "tensordict", "jax": "jax.pytrees", "torch": "torch.pytrees"}

# A plain dict with this key may be a torch optimizer's `state_dict`.
MARK = "param_groups"


def marked_rules(marked: dict[Any, Any]) -> Iterable[Any]:
    if not sys.modules.get("torch"):
        return ()
    from mldevices.adaptors.libraries.torch.training import state_dict_rules

    return state_dict_rules(marked)


def compiler() -> ModuleType | None:
    """Return the module that stands in for the walk while a compiler traces our code."""
    torch = sys.modules.get("torch._dynamo") and sys.modules["torch"]
    # After a graph break torch runs a frame as it is, but still traces those that it calls.
    if torch is not None and (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    ):
        from mldevices.adaptors.libraries.torch import compiled

        return compiled
    return None
