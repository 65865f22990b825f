"""Arrays that stand in where a library has no type for the data."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from mldevices.adaptors.walk.registry import kind_of
from mldevices.devices.named import cpu_device
from mldevices.devices.values import Device, check_format, device_at

_PICKLE_FORMAT = 1


class _Wrapper:
    def __reduce__(self: Any) -> tuple[object, ...]:
        state, dev = {f.name: getattr(self, f.name) for f in fields(self)}, None
        kind: Any = kind_of(type(self))
        mover, array = kind.dense_part(self)
        if not mover.pickles:
            dev = device_at(mover.place(array), {"library": mover.name})
            state = cpu_device(library="numpy")(state)
        return restore_wrapper, (_PICKLE_FORMAT, type(self).__name__, state, dev)

    @property
    def ndim(self: Any) -> int:
        """The number of axes."""
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class RawArray(_Wrapper):
    """Text, dates, records or random keys, as bytes in a library that lacks their dtype.

    ``data`` is a ``uint8`` array of shape ``(*shape, itemsize)``. Moving it to a library that
    has ``dtype`` gives the original array back, bit for bit.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> RawArray(np.uint8([[104, 105]]), np.dtype("S2")) | cpu_device()
    array([b'hi'], dtype='|S2')
    """

    data: Any
    dtype: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original array."""
        return tuple(self.data.shape[:-1])


@dataclass(frozen=True, eq=False)
class MaskedArray(_Wrapper):
    """A masked array in a library that has none: ``data``, and ``mask``, true where invalid.

    It comes back to NumPy as a ``numpy.ma.MaskedArray``.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> (MaskedArray(np.ones(2), np.array([True, False])) | cpu_device()).tolist()
    [None, 1.0]
    """

    data: Any
    mask: Any
    fill_value: Any = None
    hard_mask: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``data``."""
        return tuple(self.data.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of ``data``."""
        return self.data.dtype


class Origin(NamedTuple):
    """The form that a sparse array had before it was first converted."""

    format: str
    # Whether it was a matrix, for which `*` multiplies matrices.
    matrix: bool = False
    blocksize: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class SparseArray(_Wrapper):
    """A sparse array in a library that has no type for it. Its parts are that library's arrays.

    ``format`` is ``"coo"``, with ``coords`` (an index array for each axis), or one of ``"csr"``,
    ``"csc"``, ``"bsr"`` and ``"bsc"``, with ``indices`` and ``indptr``. ``data`` has the values.

    >>> import numpy as np
    >>> SparseArray("coo", (9, 9), np.ones(1), coords=(np.array([2]), np.array([5]))).nnz
    1
    """

    format: str
    shape: tuple[int, ...]
    data: Any
    indices: Any = None
    indptr: Any = None
    coords: tuple[Any, ...] = ()
    # The fields of an `Origin`, as a plain tuple so that pickles name no other class.
    _origin: tuple[Any, ...] = field(default=(), repr=False)
    # Whether the entries are known to be sorted, and to be unique.
    _order: tuple[bool, bool] = field(default=(False, False), repr=False)

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self.data.dtype

    @property
    def nnz(self) -> int:
        """The number of stored values."""
        return int(math.prod(self.data.shape))


def restore_wrapper(version: int, name: str, state: dict[str, Any], dev: Device | None) -> object:
    """Unpickle a wrapper, with its parts on `dev`. Stored pickles name this function."""
    check_format(version, _PICKLE_FORMAT)
    if dev is not None:
        state = {key: value if key == "fill_value" else dev(value) for key, value in state.items()}
    return {cls.__name__: cls for cls in (RawArray, MaskedArray, SparseArray)}[name](**state)
