"""Built-in containers, their subclasses, and objects that keep their state in attributes.

A copy is made as the interpreter makes one, with no user code: no `__init__`, no
`__setattr__`, no validator.
"""

import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import repeat
from types import (
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, cast

from mldevices.adaptors.walk.kinds import (
    FINALIZED,
    NO_STEP,
    Attr,
    Attribute,
    Constraint,
    Exposed,
    Hidden,
    Inert,
    Kind,
    Parts,
    Rebuilt,
)
from mldevices.catalog import OPTIMIZER_KEY, OPTIMIZER_MODULE, OPTIMIZER_PACKAGE, adaptor


class Frozen(Rebuilt):
    """A container that is made in one step from all its children."""

    def __init__(
        self,
        items: Callable[[Any], dict[Any, Any]],
        build: Callable[[Any, dict[Any, Any]], Any],
    ) -> None:
        self._items, self._build = items, build

    def can_change(self, obj: object) -> bool:
        return False

    def split(self, obj: Any) -> Parts:
        items = self._items(obj)
        return Parts(list(items), list(items.values()), len(items))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> Any:
        return self._build(obj, dict(zip(parts.keys, fixed, strict=True)))


class Cell(Rebuilt):
    """One captured variable. Closures that shared it still do, as cells are nodes too."""

    def split(self, obj: Any) -> Parts:
        try:
            return Parts([NO_STEP], [obj.cell_contents])
        except ValueError:  # The variable is not bound yet.
            return Parts((), ())

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> Any:
        return CellType()

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[object]) -> None:
        (new.cell_contents,) = children


class Function(Rebuilt):
    """A function's captured variables, defaults and attributes, but not its globals."""

    _STATE = ("__defaults__", "__kwdefaults__")
    _LABELS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")

    def split(self, obj: Any) -> Parts:
        cells, attributes = obj.__closure__ or (), dict(vars(obj))
        keys = [*map(Attr, (*obj.__code__.co_freevars, *self._STATE, *attributes))]
        state = [getattr(obj, name) for name in self._STATE]
        return Parts(keys, [*cells, *state, *attributes.values()], len(cells))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> Any:
        cells = cast("tuple[CellType, ...]", tuple(fixed))
        new = FunctionType(obj.__code__, obj.__globals__, closure=cells or None)
        for name in self._LABELS:
            setattr(new, name, getattr(obj, name))
        return new

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[object]) -> None:
        for name, value in zip(parts.keys[parts.fixed :], children[parts.fixed :], strict=True):
            setattr(new, str(name), value)


KINDS: dict[type, Kind] = {
    CellType: Cell(),
    FunctionType: Function(),
    MethodType: Frozen(
        lambda obj: {Attr("__func__"): obj.__func__, Attr("__self__"): obj.__self__},
        lambda obj, items: MethodType(*items.values()),
    ),
    MappingProxyType: Frozen(dict, lambda obj, items: MappingProxyType(items)),
    type({}.values()): Frozen(lambda obj: dict(enumerate(obj)), lambda obj, items: items.values()),
    type({}.items()): Frozen(dict, lambda obj, items: items.items()),
}


class Weak(Rebuilt):
    """The walk doesn't follow a weak reference, but points it at its target's copy."""

    is_entered_last = True

    def split(self, obj: Any) -> Parts:
        return Parts((), ())  # The graph adds the target, if it meets that by another way.

    def target(self, obj: Any) -> Any:
        if type(obj) not in weakref.ProxyTypes:
            return weakref.ref.__call__(obj)
        try:
            return getattr(obj.__repr__, "__self__", None)  # A proxy has no other way to tell.
        except ReferenceError:
            return None

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> Any:
        if type(obj) is weakref.WeakMethod:
            method: Any = obj()
            return weakref.WeakMethod(MethodType(method.__func__, fixed[0]))
        return (weakref.proxy if type(obj) in weakref.ProxyTypes else weakref.ref)(fixed[0])


# Only these very classes, and not their subclasses.
WEAK_KINDS: dict[type, Kind] = dict.fromkeys(
    (weakref.ref, weakref.WeakMethod, *weakref.ProxyTypes), Weak()
)


def has_finalizer(obj: object) -> bool:
    return weakref.getweakrefcount(obj) > 0 and any(
        type(ref) is weakref.ref and isinstance(ref.__callback__, weakref.finalize)
        for ref in weakref.getweakrefs(obj)
    )


attr = lru_cache(maxsize=4096)(Attr)  # Objects repeat their names.
MUTABLE = frozenset((dict, list, set))
# Attributes that may record a place or a dtype in any form, text included.
DEVICE_ATTRIBUTES = frozenset(("device", "_device", "dtype", "_dtype"))
BUILT_IN = frozenset((dict, list, tuple))
Items = tuple[Sequence[Any], Sequence[Any]]


class Base(NamedTuple):
    """The part of an object that a built-in base class stores."""

    items: Callable[[Any], Items]
    # Given the original and, if `frozen`, the items.
    create: Callable[[Any, Sequence[Any]], Any]
    # Given the new object, the keys and the items.
    fill: Callable[[Any, Sequence[Any], Sequence[Any]], Any] = lambda new, keys, items: None
    frozen: bool = False
    # Given an object, a key and an item, if an item can be replaced.
    assign: Callable[[Any, Any, Any], Any] | None = None


def _blank(base: Any) -> Callable[[Any, Sequence[Any]], Any]:
    return lambda obj, _: base.__new__(type(obj))


def _listed(base: Any) -> Callable[[Any], Items]:
    def items(obj: Any) -> Items:
        children = list(base.__iter__(obj))
        return range(len(children)), children

    return items


def _keyed(base: Any) -> Callable[[Any], Items]:
    # An OrderedDict's own `values` would call a subclass's `__getitem__`.
    def items(obj: Any) -> Items:
        keys = list(base.__iter__(obj))
        return keys, list(dict.values(obj) if base is dict else map(dict.get.__get__(obj), keys))

    return items


def _fill_dict(new: Any, keys: Sequence[Hashable], items: Sequence[object]) -> None:
    dict.update(new, zip(keys, items, strict=True))


def _fill_ordered(new: Any, keys: Sequence[Hashable], items: Sequence[object]) -> None:
    for key, item in zip(keys, items, strict=True):
        OrderedDict.__setitem__(new, key, item)


def _new_defaultdict(obj: Any, _: Sequence[Any]) -> Any:
    new = defaultdict.__new__(type(obj))
    defaultdict.__init__(new, obj.default_factory)
    return new


def _new_deque(obj: Any, _: Sequence[Any]) -> Any:
    new = deque.__new__(type(obj))
    deque.__init__(new, (), obj.maxlen)
    return new


def _tuple_items(obj: Any) -> Items:
    children = list(tuple.__iter__(obj))
    names = getattr(type(obj), "_fields", None) or getattr(type(obj), "__match_args__", ())
    named = isinstance(names, tuple) and len(names) == len(children)
    return list(map(Attr, names)) if named else range(len(children)), children


def _new_tuple(obj: Any, items: Sequence[object]) -> Any:
    if hasattr(type(obj), "n_sequence_fields"):  # A named tuple written in C.
        return type(obj)(items)
    return tuple.__new__(type(obj), items)


_PARTIAL = tuple(map(Attr, ("func", "args", "keywords")))


def _fill_partial(new: Any, _: Sequence[Any], items: Sequence[object]) -> None:
    partial.__setstate__(new, (*items, vars(new)))  # type: ignore[attr-defined]


BASES: dict[type, Base] = {
    object: Base(lambda obj: ((), ()), _blank(object)),
    SimpleNamespace: Base(lambda obj: ((), ()), _blank(SimpleNamespace)),
    dict: Base(_keyed(dict), _blank(dict), _fill_dict, assign=dict.__setitem__),
    defaultdict: Base(_keyed(dict), _new_defaultdict, _fill_dict, assign=dict.__setitem__),
    OrderedDict: Base(
        _keyed(OrderedDict), _blank(OrderedDict), _fill_ordered, assign=OrderedDict.__setitem__
    ),
    list: Base(
        _listed(list),
        _blank(list),
        lambda new, _, items: list.extend(new, items),
        assign=list.__setitem__,
    ),
    deque: Base(
        _listed(deque),
        _new_deque,
        lambda new, _, items: deque.extend(new, items),
        assign=deque.__setitem__,
    ),
    set: Base(_listed(set), _blank(set), lambda new, _, items: set.update(new, items)),
    tuple: Base(_tuple_items, _new_tuple, frozen=True),
    frozenset: Base(
        _listed(frozenset), lambda obj, items: frozenset.__new__(type(obj), items), frozen=True
    ),
    partial: Base(
        lambda obj: (_PARTIAL, (obj.func, obj.args, obj.keywords)),
        lambda obj, _: partial.__new__(type(obj), print),
        _fill_partial,
    ),
}


def _instance_dict(obj: object) -> dict[Any, Any]:
    found: dict[Any, Any] = object.__getattribute__(obj, "__dict__")
    return found


def _set(obj: object, slot: Any, name: Hashable, value: object) -> None:
    if slot is None:
        _instance_dict(obj)[name] = value
    else:
        slot.__set__(obj, value)


class Structure(Rebuilt):
    """Objects of one class: a built-in base's items, then the `__dict__`, then the slots.

    It holds no reference to the class, so that a class made on the fly can be freed.
    """

    # Whether the class is taken for data only because nothing says otherwise. It may be a loader.
    is_guess = False
    # Whether a copy of it gets copies of all the containers in it, as a layer's state must.
    owns_all = False

    def __init__(self, cls: type, base: type = object) -> None:
        self.base = BASES[base]
        descriptor = next((vars(b)["__dict__"] for b in cls.__mro__ if "__dict__" in vars(b)), None)
        self.has_dict = isinstance(descriptor, GetSetDescriptorType | MemberDescriptorType)
        self.slots = [
            (depth, name)
            for depth, owner in enumerate(cls.__mro__)
            if "__slots__" in vars(owner)
            for name, member in vars(owner).items()
            if isinstance(member, MemberDescriptorType) and member.__objclass__ is owner
        ]
        self.wraps = base is object and issubclass(cls, Mapping | Sequence)
        # Whether it is used by its attributes, and is no dict, list or tuple of any sort.
        self.is_object = base in (object, SimpleNamespace) and not self.wraps
        self.forwards = hasattr(cls, "__getattr__") and hasattr(cls, "__getitem__")
        self.properties = {
            n for b in cls.__mro__ for n, v in vars(b).items() if type(v) is property
        }
        self.keeps_numpy = callable(getattr(cls, "to", None))  # That would move only tensors.
        self.copies_itself = base is object and callable(getattr(cls, "__copy__", None))
        frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        self.is_mutable = not frozen and bool(base in (object, SimpleNamespace) or self.base.assign)
        # The names of its classes from outside the standard library.
        self.family = frozenset(
            f"{b.__module__}.{b.__qualname__}"
            for b in cls.__mro__
            if str(b.__module__).partition(".")[0] not in sys.stdlib_module_names
        )

    def is_related(self, other: "Structure") -> bool:
        """Return whether two classes have a base in common, as the layers of a model do."""
        return self.family != other.family and not self.family.isdisjoint(other.family)

    def why_left(self, obj: object, in_object: bool) -> Inert | None:
        return FINALIZED if has_finalizer(obj) else None

    def can_change(self, obj: object) -> bool:
        return type(obj) not in (tuple, frozenset)

    def static(self, obj: object) -> Collection[str]:
        """Return the attributes that are copied as they are, and not entered."""
        return ()

    def _attributes(self, obj: object) -> list[Attribute]:
        found: list[Attribute] = []
        if self.has_dict and (state := _instance_dict(obj)) is not obj:
            found += zip(repeat(None), state, dict.values(state))
        for depth, name in self.slots:
            slot = vars(type(obj).__mro__[depth])[name]
            try:
                found.append((slot, name, slot.__get__(obj)))
            except AttributeError:
                continue
        return found

    def _step(self, name: Hashable, value: object) -> Hashable:
        if self.wraps and isinstance(value, dict | list):
            return NO_STEP
        if not isinstance(name, str):
            return name
        if name[:1] != "_":
            return attr(name)
        return (
            Hidden if self.forwards else Exposed if name.lstrip("_") in self.properties else Attr
        )(name)

    def split(self, obj: Any) -> Parts:
        keys, children = self.base.items(obj)
        fixed = len(children) if self.base.frozen else 0
        if not (self.has_dict or self.slots):
            return Parts(keys, children, fixed)
        attributes, static = self._attributes(obj), self.static(obj)
        entered = [i for i, (_, name, _) in enumerate(attributes) if name not in static]
        chosen = [attributes[i] for i in entered] if static else attributes
        keys = [*keys, *[self._step(name, value) for _, name, value in chosen]]
        children = [*children, *[value for _, _, value in chosen]]
        return Parts(keys, children, fixed, attributes=attributes, entered=entered)

    def constraints(self, obj: Any) -> Iterable[tuple[object, Constraint]]:
        if type(obj) is dict and OPTIMIZER_KEY in obj and sys.modules.get(OPTIMIZER_PACKAGE):
            yield from adaptor(OPTIMIZER_MODULE).dict_constraints(obj)

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> Any:
        if self.copies_itself and type(new := obj.__copy__()) is type(obj) and new is not obj:
            return new
        return self.base.create(obj, fixed)

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[object]) -> None:
        attributes, entered = parts.attributes, parts.entered
        count = len(parts.children) - len(entered)
        self.base.fill(new, parts.keys[:count], children[:count])
        if self.has_dict and _instance_dict(obj) is obj:  # A dict whose keys are its attributes.
            object.__setattr__(new, "__dict__", new)
        moved = dict(zip(entered, children[count:], strict=True))
        # What the class's own `__copy__` has set, or left out, is as the class wants it.
        own = {name for _, name, _ in self._attributes(new)} if self.copies_itself else None
        for i, (slot, name, old) in enumerate(attributes):
            value: object = moved.get(i, old)
            if i not in moved and type(old) in MUTABLE:  # Even a static one is the copy's own.
                value = old.copy()
            if not own or (value is not old and name in own):
                _set(new, slot, name, value)

    def assign(self, obj: object, parts: Parts, position: int, value: object) -> None:
        """Replace one child of an object that `is_mutable`."""
        attributes, entered = parts.attributes, parts.entered
        count = len(parts.children) - len(entered)
        if position >= count:
            slot, name, _ = attributes[entered[position - count]]
            _set(obj, slot, name, value)
        elif self.base.assign:
            self.base.assign(obj, parts.keys[position], value)

    def own_attributes(self, parts: Parts) -> range:
        """Return the positions of the children whose lists, sets and dicts a copy doesn't share."""
        count = 0 if self.copies_itself else len(parts.entered)
        return range(len(parts.children) - count, len(parts.children))


class PlainObject(Structure):
    """A class whose whole state is an ordinary `__dict__`, such as most dataclasses."""

    def split(self, obj: object) -> Parts:
        state = _instance_dict(obj)
        keys = [attr(n) if type(n) is str and n[:1] != "_" else self._step(n, None) for n in state]
        attributes: list[Attribute] = [*zip(repeat(None), state, state.values())]
        return Parts(keys, [*state.values()], attributes=attributes, entered=range(len(state)))


class Attachments(Structure):
    """The `__dict__` of an array."""

    def split(self, obj: Any) -> Parts:
        parts = super().split(obj)
        return replace(parts, keys=[*map(Attr, parts.keys)])

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[object]) -> None:
        """Take only what has changed, for the moved array to be updated with."""
        new.update((key, child) for key, child in zip(obj, children) if child is not obj[key])


def structure_for(cls: type, base: type, declared: bool = False) -> Structure:
    node = Structure(cls, base)
    intercepts = any("__getattribute__" in vars(b) for b in cls.__mro__[:-1])
    simple = (
        base is object
        and node.has_dict
        and not (node.slots or node.wraps or node.copies_itself or intercepts)
    )
    node = PlainObject(cls) if simple else node
    node.is_guess = base is object and not declared
    return node
