"""What the core must know of each library and package, before that is imported.

The modules of ours that a record names are under `mldevices.adaptors`. Each is loaded when it is
first needed, which is never before its package is.
"""

import importlib
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any, NamedTuple, Never

_NONE: Mapping[str, Never] = MappingProxyType({})
_HOST_ONLY = "an object of a package that works only on the host"


class Package(NamedTuple):
    """One package. It is an array library if it has backends.

    An array library has a `DRIVER` in `devices.drivers`, and a `MOVER` in `adaptors`.
    """

    module: str
    backends: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    install: str = ""
    # Asking it about devices claims their memory, so it is asked only once the user wants it.
    greedy: bool = False
    # The package that has its sparse types, and our module with their `SPARSE`.
    sparse: tuple[str, str] | None = None
    # From a module of the package, or a package above that, to our module that lists its classes
    # in `KINDS`, and perhaps in `FIELDS` and `PLAIN_TO`.
    kinds: Mapping[str, str] = _NONE
    # The modules whose objects only work where they are, each with `describe`'s words for them.
    left_alone: Mapping[str, str] = _NONE
    # Our module whose `node_for` reads the package's registry of container types.
    pytrees: str = ""
    # Whether the fields of its named tuples are trees like a model's, as Adam's moments are.
    states_mirror_models: bool = False
    # By module: the classes whose own `|` neither understands a device nor gives way to it.
    pipes: Mapping[str, tuple[str, ...]] = _NONE
    # The module and name of such a `|`, where a decorator installs one function on many classes.
    pipe_function: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        return self.module.partition(".")[0]


def _known(*modules: str) -> list[Package]:
    return [Package(module, kinds={module: "packages"}) for module in modules]


def _left_alone(what: str, *modules: str) -> list[Package]:
    return [Package(module, left_alone={module: what}) for module in modules]


# Array libraries are in the order in which they are offered NumPy data that must leave the host.
PACKAGES = [
    Package(
        "numpy",
        backends=("cpu",),
        aliases=("np", "scipy"),
        install="pip install numpy",
        sparse=("scipy", "scipy"),
        kinds={"numpy": "numpy", "numpy.lib.npyio": "packages", "numpy.ma": "packages"},
    ),
    Package(
        "cupy",
        backends=("cuda", "rocm"),
        install="pip install cupy-cuda13x",
        sparse=("cupyx", "cupy.sparse"),
        kinds={"cupy": "cupy", "cupyx.scipy.sparse": "cupy.sparse"},
    ),
    Package(
        "torch",
        backends=("cpu", "cuda", "rocm", "metal", "oneapi", "plugin"),
        aliases=("pytorch",),
        install="pip install torch",
        sparse=("torch", "torch.sparse"),
        kinds={"torch": "torch"},
        left_alone={"torch.distributed": "the state of distributed training"},
        pytrees="torch",
        pipes={"torch.nn.modules.container": ("ParameterDict",)},
    ),
    Package(
        "jax",
        backends=("cpu", "cuda", "rocm", "oneapi", "tpu", "xla"),
        install="pip install jax",
        greedy=True,
        sparse=("jax", "jax.sparse"),
        kinds={
            "jax": "jax",
            "jaxlib": "jax",
            "jax.experimental.sparse": "jax.sparse",
        },
        pytrees="jax.pytrees",
    ),
    Package(
        "mlx.core",
        backends=("cpu", "metal"),
        install="pip install mlx",
        kinds={"mlx": "mlx", "mlx.optimizers": "packages"},
        pipes={"mlx.core": ("array",)},
    ),
    Package(
        "pyopencl",
        backends=("opencl",),
        aliases=("opencl",),
        install="pip install pyopencl",
        kinds={"pyopencl": "pyopencl"},
        pipes={"pyopencl.array": ("Array",)},
    ),
    Package(
        "scipy",
        kinds={"scipy.sparse": "scipy"},
        left_alone={"scipy": _HOST_ONLY},
        pipes={"scipy.sparse": ("dok_array", "dok_matrix")},
    ),
    Package(
        "tensordict",
        kinds={"tensordict": "packages.on_torch"},
        pytrees="packages.on_torch",
        pipes={"tensordict": ("TensorDictBase",)},
        pipe_function=("tensordict.tensorclass", "_or"),
    ),
    Package("array_api_strict", pipes={"array_api_strict._array_object": ("Array",)}),
    Package("flax", pipes={"flax.nnx": ("Variable", "State")}),
    Package("mldevices", kinds={"mldevices": "packages.mldevices"}),
    Package(
        "torchmetrics",
        kinds={"torchmetrics": "packages.on_torch"},
        pipes={"torchmetrics.metric": ("Metric",)},
    ),
    Package("sklearn", kinds={"sklearn": "packages"}, left_alone={"sklearn": _HOST_ONLY}),
    Package(
        "xarray",
        kinds={"xarray": "packages"},
        left_alone={"xarray": "an index, or data that is not loaded"},
        pipes={"xarray": ("DataArray", "Dataset", "Variable")},
    ),
    Package("anndata", kinds={"anndata": "packages"}, left_alone={"anndata": _HOST_ONLY}),
    Package("optax", kinds={"optax": "packages"}, states_mirror_models=True),
    Package("datasets", kinds={"datasets.iterable_dataset": "packages"}),
    *_known(
        "accelerate",
        "bitsandbytes",
        "diffusers",
        "grain",
        "lightning",
        "lightning_fabric",
        "monai",
        "pathlib",
        "random",
        "transformers",
    ),
    *_left_alone(_HOST_ONLY, "astropy"),
    *_left_alone("a ragged array; ak.to_backend moves one", "awkward"),
    *_left_alone("a data frame", "pandas", "polars", "pyarrow", "dask", "cudf"),
    *_left_alone("a picture", "matplotlib", "PIL"),
    # Many projects have a package of their own called "datasets", so its modules are named.
    *_left_alone("a store on disk", "h5py", "zarr", "datasets.arrow_dataset", "datasets.table"),
]


# A plain dict with this key may be an optimizer's state, if that package is imported. The module
# of ours has its `dict_constraints`.
OPTIMIZER_KEY = "param_groups"
OPTIMIZER_PACKAGE, OPTIMIZER_MODULE = "torch", "torch.optimizers"
LIBRARIES = {package.name: package for package in PACKAGES if package.backends}


@cache
def adaptor(name: str) -> Any:
    """Return one of the modules that a record names."""
    return importlib.import_module(f"mldevices.adaptors.{name}")
