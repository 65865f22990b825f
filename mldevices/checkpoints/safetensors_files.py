"""The safetensors format."""

import json
import re
from functools import cached_property, partial
from typing import Any

import numpy as np

from mldevices.adaptors.transfer.host import numpy_dtype
from mldevices.checkpoints.source import (
    Mappings,
    Part,
    Parts,
    Source,
    damaged,
    name_for_torch,
    pieces,
    reading,
)
from mldevices.devices import detection
from mldevices.errors import summarize

_CUT_SHORT = re.compile("incomplete|header ?length|header ?too ?(small|large)", re.IGNORECASE)
# The types that NumPy only has through ml_dtypes.
_SMALL_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Safetensors(Source):
    def parts(self, mappings: Mappings) -> Parts:
        libraries = (*filter(detection.is_users, ("torch", "jax", "mlx")), "numpy")
        mapped = detection.is_imported("torch")  # Its tensors map the file, and have every dtype.
        part = partial(Part, mapped=mapped, is_piece=True, libraries=libraries)
        with (
            reading(self.path),
            name_for_torch(self.path) as alias,
            self._open(alias, "pt" if mapped else "np") as file,
        ):
            names = file.keys()
            if mapped:
                yield part({name: _tensor(file, name, mappings) for name in names})
            else:
                yield from map(part, pieces(names, partial(self._array, file)))

    def _open(self, name: str, framework: str) -> Any:
        import safetensors

        try:
            return safetensors.safe_open(name, framework)
        except safetensors.SafetensorError as error:
            if _CUT_SHORT.search(str(error)):
                raise damaged(self.path, summarize(error)) from error
            raise

    def _array(self, file: Any, name: str) -> Any:
        entry = file.get_slice(name)
        if entry.get_dtype() not in _SMALL_FLOATS:
            return file.get_tensor(name)
        dtype = numpy_dtype(_SMALL_FLOATS[entry.get_dtype()])
        if dtype is None:
            raise ImportError(name="ml_dtypes")
        # safetensors looks for these in NumPy itself. It has checked the header that is used here.
        start, end = self._spans[name]
        data = np.fromfile(self.path, np.uint8, end - start, offset=start)
        return data.view(dtype).reshape(entry.get_shape())

    @cached_property
    def _spans(self) -> dict[str, list[int]]:
        with open(self.path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            start = file.tell()
        return {name: [start + n for n in entry["data_offsets"]] for name, entry in header.items()}


def _tensor(file: Any, name: str, mappings: Mappings) -> Any:
    x = file.get_tensor(name)
    return x.clone() if mappings.must_copy(x.untyped_storage()) else x
