"""xarray. The data moves, and the coordinates stay on the host."""

from collections.abc import Sequence
from typing import Any

from mldevices.adaptors.walk.kinds import Attr, Inert, Parts, Rebuilt
from mldevices.errors import LeafError


def _data(array: Any) -> Any:
    variable = getattr(array, "variable", array)
    # The public `data` would load what is still on disk.
    return variable._data if hasattr(variable, "_data") else variable.data


def _checked(new: Any, data: Any) -> Any:
    if type(_data(new)) is not type(data):
        raise LeafError(_cannot_hold(data))
    return new


def _cannot_hold(data: Any) -> str:
    return f"is xarray's, which can't hold a {type(data).__name__}. Move its .data on its own."


class ArrayNode(Rebuilt):
    def split(self, obj: Any) -> Parts:
        return Parts([Attr("data")], [_data(obj)], 1)

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        (data,) = fixed
        # xarray turns anything else into a NumPy array, which may be one of objects.
        if not any(hasattr(data, name) for name in ("__array_function__", "__array_namespace__")):
            raise LeafError(_cannot_hold(data))
        return _checked(obj.copy(deep=False, data=data), data)


class DatasetNode(Rebuilt):
    def split(self, obj: Any) -> Parts:
        names = list(obj.data_vars)
        return Parts(names, [obj.variables[name] for name in names], len(names))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        return obj.assign(dict(zip(parts.keys, fixed)))


KINDS = {
    "xarray.DataArray": ArrayNode(),
    "xarray.Variable": ArrayNode(),
    "xarray.IndexVariable": Inert("an index, which works on the host"),
    "xarray.Dataset": DatasetNode(),
}
