"""What is known of other packages' classes, as ``package.Class``. No package is imported.

The catalog says which modules of a package these tables are for.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from mldevices.adaptors.arrays.composite import MASKED
from mldevices.adaptors.walk.containers import Structure, structure_for
from mldevices.adaptors.walk.graph import Graph
from mldevices.adaptors.walk.kinds import (
    GENERATOR,
    LOADER,
    OPEN_FILE,
    Attr,
    Constraint,
    Fields,
    Inert,
    InPlace,
    Parts,
    Rebuilt,
)
from mldevices.adaptors.walk.registry import kind_of
from mldevices.errors import LeafError, summarize

_ANNDATA_TABLES = ("layers", "obsm", "varm", "obsp", "varp")
_ON_DISK = Inert("a store on disk")


class AnnDataNode(Rebuilt):
    """It is made anew, since it checks its arrays only when they are set or read."""

    def why_left(self, obj: Any, in_object: bool) -> Inert | None:
        return _ON_DISK if obj.isbacked else None

    def split(self, obj: Any) -> Parts:
        children = [obj.X, *(dict(getattr(obj, name)) for name in _ANNDATA_TABLES)]
        return Parts([*map(Attr, ("X", *_ANNDATA_TABLES))], children, len(children))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> object:
        rest = {"obs": obj.obs.copy(), "var": obj.var.copy(), "uns": dict(obj.uns), "raw": obj.raw}
        try:
            return type(obj)(**dict(zip(map(str, parts.keys), fixed)), **rest)
        except (TypeError, ValueError) as error:
            raise LeafError(
                f"is an AnnData, which can't hold the moved arrays ({summarize(error)}). "
                "Move its .X on its own."
            ) from error


def _data(array: object) -> object:
    variable = getattr(array, "variable", array)
    if not hasattr(variable, "_data"):  # The public `data` would load what is still on disk.
        raise LeafError(
            "is of a version of xarray that mldevices can't read. Move its .data on its own."
        )
    return variable._data


def _cannot_hold(data: object) -> str:
    return f"is xarray's, which can't hold a {type(data).__name__}. Move its .data on its own."


class XarrayNode(Rebuilt):
    """The data moves, and the coordinates stay on the host."""

    def split(self, obj: object) -> Parts:
        return Parts([Attr("data")], [_data(obj)], 1)

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> object:
        (data,) = fixed
        # xarray turns anything else into a NumPy array, which may be one of objects.
        if not any(hasattr(data, name) for name in ("__array_function__", "__array_namespace__")):
            raise LeafError(_cannot_hold(data))
        new = obj.copy(deep=False, data=data)
        if type(_data(new)) is not type(data):
            raise LeafError(_cannot_hold(data))
        return new


class XarrayDatasetNode(Rebuilt):
    def split(self, obj: Any) -> Parts:
        names = list(obj.data_vars)
        return Parts(names, [obj.variables[name] for name in names], len(names))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> object:
        return obj.assign(dict(zip(parts.keys, fixed)))


_HOOK = Inert(
    "a hook that places its module",
    why_immovable="was placed by accelerate, whose hooks would send its inputs to the old device. "
    "Dispatch it again, or first call accelerate.hooks.remove_hook_from_submodules on it.",
)
_HOST_ONLY = Inert(
    "an estimator that doesn't declare array API support", may_hold_arrays=True, is_searched=True
)


class EstimatorNode(Structure):
    """Of scikit-learn's estimators, only some work with other arrays than NumPy's."""

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.keeps_numpy = True

    def why_left(self, obj: object, in_object: bool) -> Inert | None:
        if any(isinstance(kind_of(type(x)), InPlace) for x in vars(obj).values()):
            return None  # It wraps a model, as skorch's do.
        tags = obj.__sklearn_tags__() if hasattr(obj, "__sklearn_tags__") else None
        # A pipeline has no arrays of its own, and each of its steps answers for itself.
        return (
            None
            if getattr(tags, "array_api_support", False) or hasattr(obj, "steps")
            else _HOST_ONLY
        )


class MLXOptimizerNode(Structure):
    """An optimizer of MLX's, which keeps its rate among its state."""

    owns_all = True

    def constraints(self, obj: object) -> Iterable[tuple[object, Constraint]]:
        state, eps = vars(obj).get("_state", {}), vars(obj).get("eps")
        moment = Constraint(is_state=True, eps=math.inf if isinstance(eps, tuple) else eps)
        yield from ((leaf.obj, moment) for leaf in Graph(state).leaves)
        yield state.get("learning_rate"), Constraint(keep_dtype=True)


# These loaders start afresh in each loop. They can be indexed or look like data in other ways.
RESTARTING_LOADERS = frozenset(
    ("datasets.IterableDataset", "grain.IterDataset", "grain.MapDataset")
)
KINDS = {
    **dict.fromkeys(RESTARTING_LOADERS, LOADER),
    "anndata.AnnData": AnnDataNode(),
    "builtins.safe_open": OPEN_FILE,  # Of safetensors.
    "accelerate.AlignDevicesHook": _HOOK,
    "accelerate.SequentialHook": _HOOK,
    "accelerate.ModelHook": Inert(_HOOK.reason),
    "diffusers.SchedulerMixin": Inert(
        "a scheduler, whose tables stay on the host in full precision"
    ),
    "mlx.Optimizer": MLXOptimizerNode,
    "numpy.MaskedArray": MASKED,
    "numpy.MaskedConstant": Inert("not an array"),
    "numpy.NpzFile": OPEN_FILE,
    "pathlib.PurePath": Inert("not an array"),
    "random.Random": GENERATOR,
    "sklearn.BaseEstimator": EstimatorNode,
    # It can be iterated, but is no loader.
    "transformers.Cache": partial(structure_for, base=object, declared=True),
    "xarray.DataArray": XarrayNode(),
    "xarray.Dataset": XarrayDatasetNode(),
    "xarray.IndexVariable": Inert("an index, which works on the host"),
    "xarray.Variable": XarrayNode(),
}

_LIGHTNING = Fields(always_updated=("_device", "_dtype"))
# In 16 bits, Adam's 0.999 would be 1.
_OPTAX = Fields(keep_dtype=("hyperparams", "hyperparams_states"))
# The states that have squares of gradients, and the fields that hold those.
_ADAPTIVE = (
    "Factored ScaleByAdaDelta ScaleByAdam ScaleByAdan ScaleByAmsgrad ScaleByBelief ScaleByNovograd "
    "ScaleByRms ScaleByRmsWithCount ScaleByRss ScaleByRStdDev ScaleByRStdDevWithCount"
)
_DIVISORS = Fields(divisors=("nu", "nu_max", "n", "v_row", "v_col", "e_g", "sum_of_squares"))
FIELDS = {
    # Its kernels read these as float32, whatever the parameters are.
    "bitsandbytes.Optimizer8bit": Fields(keep_dtype=("state", "name2qmap")),
    "lightning._DeviceDtypeModuleMixin": _LIGHTNING,
    "lightning_fabric._DeviceDtypeModuleMixin": _LIGHTNING,
    # Its transforms read an image's affine and history on the host.
    "monai.MetaTensor": Fields(
        keep_on_host=("_meta", "_applied_operations", "_pending_operations")
    ),
    "optax.InjectHyperparamsState": _OPTAX,
    "optax.InjectStatefulHyperparamsState": _OPTAX,
    **{f"optax.{name}State": _DIVISORS for name in _ADAPTIVE.split()},
}

# The modules whose `to` does no more than a move does, and so is not called.
PLAIN_TO = {
    "diffusers.ModelMixin",  # It adds warnings and refusals.
    "lightning._DeviceDtypeModuleMixin",  # It sets the two attributes above.
    "lightning_fabric._DeviceDtypeModuleMixin",
    "transformers.PreTrainedModel",  # It refuses to cast quantized weights, and we cast none.
}
