"""The kind of each type, cached, and the types that users teach the walk."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from mldevices.adaptors.walk.classify import (
    Verdict,
    classify,
    declared,
    fields_of,
    is_listed,
    is_loader,
)
from mldevices.adaptors.walk.kinds import (
    NO_FIELDS,
    Custom,
    Fields,
    Inert,
    Kind,
    Leaf,
    Parts,
    Rebuilt,
)
from mldevices.errors import DeviceError, quote

REGISTERED: dict[type, Kind] = {}
_FIELDS: dict[type, Fields] = {}
# By the id of each live class. A `WeakKeyDictionary` is several times slower to read.
_verdicts: dict[int, tuple[weakref.ref[type], Verdict]] = {}
# Of those, the libraries' own array classes that have no fields. They live for ever anyway.
own_arrays: dict[type, Leaf] = {}


def verdict_on(cls: type) -> Verdict:
    # Another thread may register a type, and start these anew.
    verdicts, arrays, key = _verdicts, own_arrays, id(cls)
    if key not in verdicts:
        verdict = classify(cls, REGISTERED)
        verdict = verdict._replace(
            fields=fields_of(cls, _FIELDS), is_loader=is_loader(cls, verdict.kind)
        )
        verdicts[key] = weakref.ref(cls, partial(verdicts.pop, key)), verdict
        if isinstance(verdict.kind, Leaf) and is_listed(cls) and not any(verdict.fields):
            arrays[cls] = verdict.kind
    reference, verdict = verdicts[key]
    kind = declared(cls, verdict.builtin) if verdict.tentative else None
    if kind:
        verdict = Verdict(kind, fields=verdict.fields)
        verdicts[key] = reference, verdict
    return verdict


def kind_of(cls: type) -> Kind:
    return verdict_on(cls).kind


def forget() -> None:
    global _verdicts, own_arrays
    _verdicts, own_arrays = {}, {}


class Kinds(dict[type, Kind]):
    """`kind_of` for the length of one walk, at the speed of a dict."""

    # Those of the classes met that have any.
    fields: Mapping[type, Fields] = MappingProxyType({})
    loaders: frozenset[type] = frozenset()

    def __missing__(self, cls: type) -> Kind:
        verdict = verdict_on(cls)
        if any(verdict.fields):
            self.fields = {**self.fields, cls: verdict.fields}
        if verdict.is_loader:
            self.loaders |= {cls}
        self[cls] = verdict.kind
        return verdict.kind


def _check_class(cls: Any) -> None:
    if not isinstance(cls, type):
        raise DeviceError(f"{quote(cls)} is not a class. Pass the class, not an instance.")
    if cls in (object, dict, list, tuple, str, bytes, int, float, bool, type(None)):
        raise DeviceError(f"{cls.__name__} can't be registered. Register a subclass, or use skip=.")


def _register(cls: Any, kind: Kind, **functions: Any) -> None:
    _check_class(cls)
    if functions and issubclass(cls, str):
        raise DeviceError(f"{cls.__name__} is text, which a move always leaves alone.")
    for name, function in functions.items():
        if not callable(function):
            raise DeviceError(f"{name}={quote(function)} is not a function.")
    REGISTERED[cls] = kind
    forget()


class Registered(Rebuilt):
    """A container that a pair of functions takes apart and puts together."""

    def __init__(self, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
        self._flatten, self._unflatten = flatten, unflatten

    def split(self, obj: Any) -> Parts:
        flat = self._flatten(obj)
        paired = isinstance(flat, tuple | list) and len(flat) == 2
        # An array is iterable too, but its rows are not what the user meant.
        if not paired or not isinstance(flat[0], Iterable) or hasattr(flat[0], "dtype"):
            raise DeviceError(
                f"The flatten function of {type(obj).__name__} must return (children, aux), "
                "where children is a tuple, list or dict."
            )
        children, aux = flat
        if isinstance(children, Mapping):
            return Parts(list(children), list(children.values()), len(children), aux=aux, form=dict)
        form = list if isinstance(children, list) else tuple
        children = list(children)
        return Parts(range(len(children)), children, len(children), aux=aux, form=form)

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        children = zip(parts.keys, fixed, strict=True) if parts.form is dict else fixed
        return self._unflatten(parts.aux, parts.form(children))


def register_node(
    cls: type, flatten: Callable[[Any], tuple[Any, Any]], unflatten: Callable[[Any, Any], Any]
) -> None:
    """Teach the walk how to enter ``cls`` and its subclasses.

    ``flatten(obj)`` gives ``(children, aux)``, and ``unflatten(aux, children)`` a new object.
    Children given as a dict lend their keys to paths.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> class Image:
    ...     def __init__(self, pixels, palette):
    ...         self.pixels, self.palette = pixels, palette
    >>> register_node(Image, lambda i: ([i.pixels], i.palette), lambda aux, c: Image(c[0], aux))
    >>> image = Image(np.ones(2), np.ones(2)) | cpu_device(dtype="float16")
    >>> image.pixels.dtype.name, image.palette.dtype.name
    ('float16', 'float64')
    """
    _register(cls, Registered(flatten, unflatten), flatten=flatten, unflatten=unflatten)


def register_leaf(cls: type, move: Callable[[Any, Any], Any] | None = None) -> None:
    """Stop the walk at ``cls`` and its subclasses: call ``move(obj, dev)``, or leave them alone.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> class Vocabulary:
    ...     def __init__(self):
    ...         self.counts = np.ones(2)
    >>> register_leaf(Vocabulary)
    >>> words = Vocabulary()
    >>> (words | cpu_device(dtype="float16")) is words
    True
    """
    if move is None:
        _register(cls, Inert("registered with register_leaf"))
    else:
        _register(cls, Custom(move), move=move)


def register_fields(
    cls: type, keep_dtype: str | Iterable[str] = (), keep_on_host: str | Iterable[str] = ()
) -> None:
    """Name the attributes of ``cls`` and its subclasses that are never cast, or never moved.

    A name covers all that its attribute holds, and adds to those that were given before.

    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> class Scan:
    ...     def __init__(self):
    ...         self.voxels, self.affine = np.ones(2), np.eye(4)
    >>> register_fields(Scan, keep_dtype=["affine"])
    >>> scan = Scan() | cpu_device(dtype="float16")
    >>> scan.voxels.dtype.name, scan.affine.dtype.name
    ('float16', 'float64')
    """
    _check_class(cls)
    given = Fields(_names("keep_dtype", keep_dtype), _names("keep_on_host", keep_on_host))
    _FIELDS[cls] = _FIELDS.get(cls, NO_FIELDS).merged(given)
    forget()


def _names(argument: str, given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name and "." not in name for name in names):
        raise DeviceError(
            f"{argument}={quote(given)} is not valid. Pass names of attributes, such as "
            "['affine']; for a deeper one, register the class that holds it."
        )
    return names
