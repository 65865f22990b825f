"""Lets mldevices move Dask arrays whose chunks are NumPy's."""

from typing import Any

import dask.array as da
import numpy as np

from mldevices.plugins import ArrayLibrary


class Dask(ArrayLibrary):
    array = da.Array

    def dtype(self, x: Any) -> str:
        return str(x.dtype.name)

    def place(self, x: Any) -> str:
        return "cpu"

    def holds(self, dtype: str, place: str) -> bool:
        return True

    def export(self, x: Any) -> Any:
        return np.asarray(x)

    def upload(self, host: Any, place: str) -> Any:
        return da.from_array(host, name=False)  # A name would be a hash of all the values.

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)  # It stays lazy.
