"""NumPy data on the simulated GPU, in a program that uses neither torch nor JAX.

Like CuPy's arrays, these refuse to be mixed with the host's.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mldevices.sim import recorder

LIBRARY = "mldevices_sim"
_WAITS = ("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__complex__")


class Array(NDArrayOperatorsMixin):
    __module__ = LIBRARY  # A plug-in is called after the package of its arrays.

    def __init__(self, values: np.ndarray, base: "Array | None" = None) -> None:
        if recorder.lacks(values.dtype.name):
            raise TypeError(f"sim:0 is like Metal, which has no {values.dtype}. Use float32.")
        self._values = values
        self._memory: object = (
            base._memory if base is not None else recorder.Allocation(values.nbytes)
        )

    def get(self) -> np.ndarray:
        recorder.note_transfer(False, self._values.nbytes)
        return self._values.copy()

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise _refusal("An array on sim:0 can't be read on cpu. Move it with x | cpu_device().")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object
    ) -> object:
        return _run(ufunc.__name__, getattr(ufunc, method), args, kwargs)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        return _run(function.__name__, function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(self._values, name)):
            return lambda *args, **kwargs: _call(self, name, *args, **kwargs)
        return _run(name, lambda values: getattr(values, name), (self,), {})

    def __getitem__(self, index: object) -> Any:
        return _call(self, "__getitem__", _uploaded(index))

    def __setitem__(self, index: object, value: object) -> None:
        _call(self, "__setitem__", _uploaded(index), value)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"{self.get()!r} on sim:0"

    def __format__(self, spec: str) -> str:
        return format(self.get(), spec)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self.get(),)


def _restore(values: np.ndarray) -> Array:
    """Stored pickles name this function: keep it here."""
    return Array(values)


def upload(host: np.ndarray) -> Array:
    recorder.note_transfer(True, host.nbytes)
    return Array(host)


def _waiting(name: str) -> Callable[..., object]:
    def method(x: Array, *args: object) -> object:
        value = getattr(x._values, name)(*args)
        recorder.note_wait(name.strip("_"))
        return value

    return method


for _name in _WAITS:
    setattr(Array, _name, _waiting(_name))


def _refusal(message: str) -> TypeError:
    error = TypeError(message)
    recorder.end_at_user(error)
    return error


def _uploaded(index: object) -> object:
    if type(index) is tuple:
        return tuple(map(_uploaded, index))
    return upload(index) if isinstance(index, np.ndarray) else index


def _call(x: Array, name: str, /, *args: object, **kwargs: object) -> object:
    return _run(name, getattr(np.ndarray, name), (x, *args), kwargs)


def _run(
    name: str, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    given: list[Array] = []

    def inward(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.ndim:
            raise _refusal(
                f"{name}: one array is on cpu, and another on sim:0. Move them together."
            )
        if isinstance(x, Array):
            given.append(x)
            return x._values
        return type(x)(map(inward, x)) if type(x) in (list, tuple) else x

    def outward(x: Any) -> object:
        if isinstance(x, np.ndarray | np.generic):
            base = next((a for a in given if np.may_share_memory(a._values, x)), None)
            return base if base is not None and base._values is x else Array(np.asarray(x), base)
        return type(x)(map(outward, x)) if type(x) in (list, tuple) else x

    return outward(function(*inward(args), **{key: inward(x) for key, x in kwargs.items()}))
