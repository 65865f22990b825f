"""The kind of each type, and the types that users teach the walk.

The nearest base class that a table knows wins.
"""

import enum
import io
import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from types import BuiltinFunctionType, MappingProxyType, ModuleType, NoneType
from typing import Any, NamedTuple, cast

from mldevices import extensions
from mldevices.adaptors.walk import containers
from mldevices.adaptors.walk.containers import BASES, Structure, structure_for
from mldevices.adaptors.walk.kinds import (
    BUILT_ON_RUNTIME,
    FINALIZED,
    LOADER,
    NO_FIELDS,
    NUMBER,
    OPAQUE,
    RUNTIME,
    Custom,
    Fields,
    Inert,
    Kind,
    Leaf,
    Parts,
    Rebuilt,
)
from mldevices.catalog import LIBRARIES, PACKAGES, adaptor
from mldevices.errors import DeviceError, quote

_KINDS: dict[type, Kind] = {
    **dict.fromkeys((bool, int, float, complex), NUMBER),
    **dict.fromkeys((str, bytes, bytearray, memoryview), Inert("text or bytes")),
    **dict.fromkeys((NoneType, range, slice, type(...)), Inert("not an array")),
    **dict.fromkeys((type, ModuleType, BuiltinFunctionType), RUNTIME),
    **containers.KINDS,
}
_RUNTIME_PACKAGES = frozenset(
    "_thread _weakrefset asyncio concurrent contextvars http logging multiprocessing queue "  # noqa: SIM905
    "sched selectors socket sqlite3 ssl subprocess tarfile tempfile threading unittest weakref "
    "zipfile".split()
)
_KNOWN = {module: ours for entry in PACKAGES for module, ours in entry.kinds.items()}
_LEFT_ALONE = {module: what for entry in PACKAGES for module, what in entry.left_alone.items()}
# The packages that have a registry of containers. Each is asked before those that it builds on.
_REGISTRIES = [(entry.module, entry.pytrees) for entry in reversed(PACKAGES) if entry.pytrees]
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Verdict(NamedTuple):
    kind: Kind
    # Whether to ask `declared` each time: a class can be registered as a pytree at any moment.
    tentative: bool = False
    # The built-in base that its objects can be copied by, if any.
    builtin: type | None = None
    fields: Fields = NO_FIELDS
    # Whether its objects are sources of batches beyond doubt.
    is_loader: bool = False


def _module_of(cls: type) -> str:
    module = getattr(cls, "__module__", "")
    return module if isinstance(module, str) else ""


def table_name(cls: type) -> str:
    """Return what our tables call a class that they don't import, such as ``monai.MetaTensor``."""
    return f"{_module_of(cls).partition('.')[0]}.{cls.__name__}"


def pretrained_by(cls: type) -> str | None:
    """Return "transformers" or "diffusers" for one of that package's models, or else None."""
    bases = set(map(table_name, cls.__mro__))
    if "transformers.PreTrainedModel" in bases:
        return "transformers"
    return "diffusers" if "diffusers.ModelMixin" in bases else None


def package_module(cls: type) -> ModuleType | None:
    """Return our module about the package of `cls`, if the catalog names one."""
    module = _module_of(cls)
    if module == "builtins" and cls.__flags__ & _HEAP_TYPE:
        # It is not Python's own, but of an extension that names no module, as safetensors does.
        return cast(ModuleType, adaptor("packages"))
    while module and module not in _KNOWN:
        module = module.rpartition(".")[0]
    return adaptor(_KNOWN[module]) if module else None


def is_listed(cls: type) -> bool:
    """Return whether our module about its package holds `cls` itself."""
    return cls in getattr(package_module(cls), "KINDS", ())


def _cataloged(base: type, cls: type) -> Kind | None:
    kinds = getattr(package_module(base), "KINDS", {})
    kind = kinds.get(base) or kinds.get(table_name(base))
    # A kind that depends on the subclass is listed as the function that makes it.
    return kind if kind is None or isinstance(kind, Kind) else kind(cls)


def _left_alone(cls: type) -> Kind | None:
    for base in cls.__mro__:
        module = _module_of(base)
        while module:
            if module in _LEFT_ALONE:
                return Inert(_LEFT_ALONE[module], may_hold_arrays=True)
            module = module.rpartition(".")[0]
    return None


def fields_of(cls: type, registered: Mapping[type, Fields]) -> Fields:
    found = NO_FIELDS
    for base in cls.__mro__:
        known = getattr(package_module(base), "FIELDS", {}).get(table_name(base), NO_FIELDS)
        found = found.merged(known).merged(registered.get(base, NO_FIELDS))
    return found


def may_be_iterated(cls: type, kind: Kind) -> bool:
    """Return whether a class has `__iter__`, and nothing declares it a container of data."""
    # Users write loaders in C, build them on threads and queues, and close files in `__del__`.
    is_guess = kind in (OPAQUE, BUILT_ON_RUNTIME, FINALIZED) or (
        isinstance(kind, Structure) and kind.is_guess
    )
    is_iterable = is_guess and any("__iter__" in vars(base) for base in cls.__mro__)
    return is_iterable and not issubclass(cls, Mapping | Sequence | Set)


# What marks a class as one that can be indexed, a dataclass, an attrs class or a pydantic model.
PYDANTIC = "__pydantic_fields_set__"
_SIGNS_OF_DATA = ("__getitem__", "__dataclass_fields__", "__attrs_attrs__", PYDANTIC)


def defines(cls: type, *names: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__ for name in names)


def may_be_loader(cls: type) -> bool:
    verdict = verdict_on(cls)
    if verdict.is_loader:
        return True
    return may_be_iterated(cls, verdict.kind) and not defines(cls, *_SIGNS_OF_DATA)


def _is_surely_loader(cls: type, kind: Kind) -> bool:
    return kind is LOADER or (may_be_iterated(cls, kind) and issubclass(cls, Iterator))


def _is_written_in_python(cls: type) -> bool:
    flags, new = cls.__flags__, vars(cls).get("__new__")
    native = isinstance(new, BuiltinFunctionType) or flags & _IMMUTABLE_TYPE
    return bool(flags & _HEAP_TYPE) and not native


def classify(cls: type, registered: Mapping[type, Kind]) -> Verdict:
    builtin: type | None = None
    hidden = False
    if cls in containers.WEAK_KINDS and cls not in registered:
        return Verdict(containers.WEAK_KINDS[cls])
    for base in cls.__mro__:
        kind = registered.get(base)
        if kind:
            return Verdict(kind)
        if issubclass(cls, enum.Enum):  # An IntEnum is a name, not a number.
            continue
        plugin = extensions.plugin_for(base)
        if plugin:
            return Verdict(_array_kind(plugin.name))
        kind = _KINDS.get(base) or _cataloged(base, cls)
        if kind:
            return Verdict(kind)
        if _module_of(base).partition(".")[0] in _RUNTIME_PACKAGES:
            return Verdict(RUNTIME if base is cls else BUILT_ON_RUNTIME)
        if base in BASES:
            builtin = builtin or base
        elif not _is_written_in_python(base) and not hasattr(base, "n_sequence_fields"):
            # Python 3.12 writes `Generic` in C, but it stores nothing.
            hidden = hidden or base.__name__ != "Generic"
    return _by_shape(cls, None if hidden else builtin)


def _by_shape(cls: type, builtin: type | None) -> Verdict:
    """Classify a type that no table names."""
    if issubclass(cls, enum.Enum):
        return Verdict(Inert("an enum"))
    if issubclass(cls, io.IOBase):
        return Verdict(RUNTIME)
    if issubclass(cls, numbers.Number):
        return Verdict(Inert("a number with no dtype"))
    owner = _owner_of_protocols(cls)
    if owner:
        return Verdict(_array_kind(extensions.package_of(owner)), True, builtin)
    if builtin not in (dict, tuple) and (left := _left_alone(cls)):  # A result tuple is only data.
        return Verdict(left)
    if builtin is None:
        return Verdict(OPAQUE, tentative=True)
    if hasattr(cls, "__del__"):
        return Verdict(FINALIZED)
    return Verdict(structure_for(cls, builtin), not issubclass(cls, dict | list | tuple), builtin)


def _owner_of_protocols(cls: type) -> type | None:
    """Return the first base that has an array protocol, unless its package has a mover of ours."""
    for base in reversed(cls.__mro__):
        if any(vars(base).get(name) for name in extensions.PROTOCOLS):
            return None if extensions.package_of(base) in LIBRARIES else base
    return None


def _array_kind(library: str) -> Kind:
    return cast(Kind, adaptor("plugin").kind(library))


def declared(cls: type, builtin: type | None) -> Kind | None:
    """Return the kind of a class that is in an imported package's registry of containers."""
    for module, reader in _REGISTRIES:
        try:
            if sys.modules.get(module) and (kind := adaptor(reader).node_for(cls, builtin)):
                return cast(Kind, kind)
        except (ImportError, AttributeError):
            continue  # A library that is too old for us must not stop those who don't use it.
    return None


REGISTERED: dict[type, Kind] = {}
_FIELDS: dict[type, Fields] = {}
# By the id of each live class. A `WeakKeyDictionary` is several times slower to read.
_verdicts: dict[int, tuple[weakref.ref[type], Verdict]] = {}
# The libraries' own array classes that have no `Fields`. They never die, so they may be keys.
own_arrays: dict[type, Leaf] = {}


def verdict_on(cls: type) -> Verdict:
    # A registration on another thread replaces both tables. A stale verdict goes in the old ones.
    verdicts, arrays, key = _verdicts, own_arrays, id(cls)
    if key not in verdicts:
        verdict = classify(cls, REGISTERED)
        verdict = verdict._replace(
            fields=fields_of(cls, _FIELDS), is_loader=_is_surely_loader(cls, verdict.kind)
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

    # Of the classes met so far: the `Fields` of those that have any, and those that are loaders.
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


def _check_class(cls: object) -> None:
    if not isinstance(cls, type):
        raise DeviceError(f"{quote(cls)} is not a class. Pass the class, not an instance.")
    if cls in (object, dict, list, tuple, str, bytes, int, float, bool, type(None)):
        raise DeviceError(f"{cls.__name__} can't be registered. Register a subclass, or use skip=.")


def _register(cls: type, kind: Kind, **functions: object) -> None:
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

    def __init__(self, flatten: Callable[..., object], unflatten: Callable[..., object]) -> None:
        self._flatten, self._unflatten = flatten, unflatten

    def split(self, obj: object) -> Parts:
        flat = self._flatten(obj)
        children, aux = flat if isinstance(flat, tuple | list) and len(flat) == 2 else (None, None)
        # An array is iterable too, but its rows are not what the user meant.
        if not isinstance(children, Iterable) or hasattr(children, "dtype"):
            raise DeviceError(
                f"The flatten function of {type(obj).__name__} must return (children, aux), "
                "where children is a tuple, list or dict."
            )
        if isinstance(children, Mapping):
            return Parts(list(children), list(children.values()), len(children), aux=aux, form=dict)
        form = list if isinstance(children, list) else tuple
        children = list(children)
        return Parts(range(len(children)), children, len(children), aux=aux, form=form)

    def create(self, obj: object, parts: Parts, fixed: Sequence[object]) -> object:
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


def _names(argument: str, given: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name and "." not in name for name in names):
        raise DeviceError(
            f"{argument}={quote(given)} is not valid. Pass names of attributes, such as "
            "['affine']; for a deeper one, register the class that holds it."
        )
    return names
