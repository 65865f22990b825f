"""The ways in which the walk can treat a type: leave it, enter it, or hand it over to be moved."""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any, NamedTuple, Protocol

from mldevices.errors import printable, quote

Path = tuple[Any, ...]


class Attr(str):
    """An attribute's name in a path. It equals the plain string, but prints as ``.name``."""

    __slots__ = ()


class Hidden(Attr):
    """A private attribute that users reach through its owner. It prints as nothing."""

    __slots__ = ()


class Exposed(Attr):
    """A private attribute that a property of the same name gives. It prints as that."""

    __slots__ = ()


class Steps(tuple[Any, ...]):
    """Several steps of a path, or none, between a container and one child."""

    __slots__ = ()


# For storage that users don't name, such as the `data` of a `UserDict`.
NO_STEP = Steps()
_MAX_SHOWN = 24


def steps(key: object) -> Sequence[Any]:
    return key if type(key) is Steps else (key,)


def _format_step(key: object) -> str:
    if not isinstance(key, Attr):
        return f"[{quote(key)}]"
    if type(key) is not Attr:
        return "" if type(key) is Hidden else f".{printable(key.lstrip('_'))}"
    return f"[{key}]" if key.isdigit() else f".{printable(key)}"


def format_path(path: Path) -> str:
    """Write a path as a user would type it, calling the whole structure ``x``."""
    if len(path) <= _MAX_SHOWN:
        return "x" + "".join(map(_format_step, path))
    half = _MAX_SHOWN // 2
    tail = "".join(map(_format_step, path[-half:]))
    return f"{format_path(path[:half])} <{len(path) - _MAX_SHOWN} more> {tail}"


# Types that can't be registered, so that a list of them can be passed over in bulk.
TEXT: frozenset[type] = frozenset((str, bytes, type(None)))
ATOMS: frozenset[type] = TEXT | {int, float, bool}


class Kind:
    """How the walk treats the objects of one type."""

    def has_own_to(self, cls: type) -> bool:
        """Return whether the class overrides how its library moves it."""
        return False

    def has_float32_rule(self, cls: type) -> bool:
        """Return whether `InPlace.float32_arrays` may have an answer for the class."""
        return False

    def attachments(self, x: Any) -> dict[str, Any] | None:
        """Return the `__dict__` of an array, if what is in it must go where the array goes."""
        return None


class Inert(Kind):
    """Left alone."""

    def __init__(
        self,
        reason: str,
        may_hold_arrays: bool = False,
        why_immovable: str = "",
        advice: str = "",
        is_searched: bool = False,
    ) -> None:
        self.reason = reason
        # Whether it may hold arrays that the user expects to move.
        self.may_hold_arrays = may_hold_arrays
        # Why the object that holds it can't change place, worded to follow that object's path.
        self.why_immovable = why_immovable
        # What to tell a user who pipes one, worded to follow its path.
        self.advice = advice
        # Whether a change of place looks into it, to warn of a tensor that stays behind.
        self.is_searched = is_searched


NUMBER = Inert("a number; scalars=True moves numbers")
LOADER = Inert("a loader; one in a tuple, list or dict is piped", may_hold_arrays=True)
OPEN_FILE = Inert(
    "an open checkpoint; load reads one onto a device",
    may_hold_arrays=True,
    advice="is an open file, and is left as it is. To read it onto a device, call load(path, dev).",
)
GENERATOR = Inert("a random generator, which stays as it was seeded")
OPAQUE = Inert(
    "a type whose state is hidden; register_node teaches the walk about it",
    may_hold_arrays=True,
    is_searched=True,
)
RUNTIME = Inert("a runtime object", may_hold_arrays=True)
FINALIZED = Inert(
    "an object with a finalizer, which a copy would run again or outlive",
    may_hold_arrays=True,
    is_searched=True,
)
A_DEVICE = Inert("a device")
A_SHARDING = Inert("a sharding")
# A class that a user has derived from a thread, a queue or the like.
BUILT_ON_RUNTIME = Inert(RUNTIME.reason, may_hold_arrays=True, is_searched=True)


class Leaf(Kind):
    """An array of any sort."""

    def library_of(self, x: Any) -> str:
        raise NotImplementedError


class Custom(Kind):
    """Moved by a function that the user registered."""

    def __init__(self, move: Callable[[Any, Any], Any]) -> None:
        self.move = move


class Store(Protocol):
    """A dict or a list, or what acts as one."""

    def __getitem__(self, key: Any, /) -> Any: ...

    def __setitem__(self, key: Any, value: Any, /) -> None: ...


# A path step, what holds a child, and the child's key there.
Slot = tuple[Hashable, Store, Hashable]
# An attribute's descriptor if it is in `__slots__`, its name, and its value.
Attribute = tuple[MemberDescriptorType | None, str, Any]


@dataclass(slots=True)
class Parts:
    """A container, taken apart."""

    keys: Sequence[Hashable]
    children: Sequence[object]
    # How many of the first children must exist before the container can.
    fixed: int = 0
    # Of a container that is edited in place: where each child is kept.
    slots: Sequence[Slot] = ()
    # Of an object: all its attributes, and the indices of those that are its last children.
    attributes: Sequence[Attribute] = ()
    entered: Sequence[int] = ()
    # Of a registered class: the `aux` of its flatten function, and the type of its children.
    aux: object = None
    form: type = tuple


class Constraint(NamedTuple):
    """What a container knows about one of its arrays."""

    # Why it must stay on the host, if it must.
    why_on_host: str = ""
    # Whether it is never cast.
    keep_dtype: bool = False
    # The array whose treatment it copies, as a moment does its parameter's.
    owner: Any = None
    # Whether gradients must flow back to it even if it is a parameter, as for a distribution.
    keeps_graph: bool = False
    # Whether its module's own `to` or `_apply` has dealt with it, so that the move leaves it.
    overridden: bool = False
    # Whether `why_on_host` gives way to `library=`.
    may_convert: bool = False
    # Whether it is cast only if it had its owner's dtype.
    cast_if_alike: bool = False
    # Whether it is a running sum, which would stop growing in 16 bits.
    is_sum: bool = False
    # Whether it is an optimizer's state, which a cast must not ruin.
    is_state: bool = False
    # If a step divides by it: what is added to it first. Infinity if that isn't known.
    eps: float | None = None
    # For state in an optimizer's `state_dict`: the name of its parameter, or "" if none was saved.
    parameter_name: str | None = None


UNCONSTRAINED = Constraint()


class Node(Kind):
    """A container."""

    # The only library whose arrays it works with. Its numbers are settings, not data.
    library: str | None = None

    # Whether NumPy's arrays in it are for the host, if it has another library's arrays too.
    keeps_numpy = False
    # Whether what it holds must be met by other paths first, as for an optimizer.
    is_entered_last = False
    # Whether `why_immovable`, `warning_on_leaving` or `after_move` has anything to say or do.
    heeds_changes = False

    def split(self, obj: Any) -> Parts:
        raise NotImplementedError

    def split_to_locate(self, obj: Any) -> Parts:
        """Return the children that say where the container is."""
        return self.split(obj)

    def constraints(self, obj: Any) -> Iterable[tuple[object, Constraint]]:
        return ()

    def why_left(self, obj: Any, in_object: bool) -> Inert | None:
        """Return a kind if this one is not to be entered. `in_object` is whether it is held by
        anything but built-in containers."""
        return None

    def why_immovable(self, obj: Any) -> str:
        """Return why it can't change place, if it can't, worded to follow its path."""
        return ""

    def warning_on_leaving(self, obj: Any) -> str:
        """Return why it may not work in another place, worded to follow its path."""
        return ""


class Rebuilt(Node):
    """A container that a move copies. It is created and then filled, so it can be in a cycle."""

    def can_change(self, obj: Any) -> bool:
        """Return False if a copy may share `obj` when nothing in it is copied."""
        return True

    def create(self, obj: Any, parts: Parts, fixed: Sequence[object]) -> Any:
        """Return a new container like `obj` that holds only the `fixed` children."""
        raise NotImplementedError

    def fill(self, new: Any, obj: Any, parts: Parts, children: Sequence[object]) -> None:
        """Put the rest of `children` into `new`."""


class InPlace(Node):
    """A container that keeps its identity, as a model does."""

    # Whether its slots must be set again even when an array in one was edited, not replaced.
    caches_arrays = False
    # Whether its paths are the names of its parameters. An optimizer's are not.
    is_model = False

    def slots(self, obj: Any) -> Iterable[Slot]:
        raise NotImplementedError

    def split(self, obj: Any) -> Parts:
        slots = list(self.slots(obj))
        return Parts([s[0] for s in slots], [store[key] for _, store, key in slots], slots=slots)

    def slot(self, obj: Any, parts: Parts, position: int) -> tuple[Store, Hashable]:
        """Return what holds one child, and the child's key there."""
        return parts.slots[position][1:]

    def state(self, obj: Any) -> dict[str, Any]:
        """Return the attributes that a copy of it has copies of."""
        return dict(vars(obj))

    def fill_copy(self, new: Any, obj: Any, memo: dict[int, Any]) -> None:
        """Make the blank object `new` a copy of `obj`. `memo` is that of `copy.deepcopy`."""
        vars(new).update(copy.deepcopy(self.state(obj), memo))

    def deepcopy(self, obj: Any) -> Any:
        """Return a copy of one that `caches_arrays`, and so can't be put together from parts."""
        return copy.deepcopy(obj)

    def holds(self, obj: Any, array: Any) -> bool:
        """Return False if `array` is known to be none of its own."""
        return True

    def count_writes(self, x: Any, /) -> int | None:
        """Return a number that changes when training changes one of its arrays, if there is one."""
        return None

    def float32_arrays(self, obj: Any, dtype: str) -> Iterable[Any] | None:
        """Return the arrays that its own package would keep in float32, given a 16-bit `dtype`.

        With None, it has no opinion, and the models inside it are asked.
        """
        return None

    def watching(self, watcher: Callable[..., None]) -> AbstractContextManager[None]:
        """Return a context in which `watcher` is told of the library's own moves of these."""
        return nullcontext()

    def after_move(self, obj: Any) -> None:
        """Finish off, after a move has changed something in it."""


class OptimizerKind(InPlace):
    """An optimizer, which holds a model's parameters but not their names.

    It is entered last, so that the parameters get their paths in the model.
    """

    is_entered_last = True

    def borrowed(self, obj: Any) -> Iterable[Any]:
        """Return the parameters."""
        raise NotImplementedError

    def own_name(self, key: Hashable) -> str | None:
        """Return the name that it was given for a parameter, or ""; None if `key` is not one's."""
        raise NotImplementedError


class Fields(NamedTuple):
    keep_dtype: tuple[str, ...] = ()
    keep_on_host: tuple[str, ...] = ()
    # Attributes such as `_device` that are set on every move, whatever they named before.
    always_updated: tuple[str, ...] = ()
    # An optimizer's state that a step divides by.
    divisors: tuple[str, ...] = ()

    def merged(self, other: "Fields") -> "Fields":
        return Fields(*(mine + theirs for mine, theirs in zip(self, other)))

    def constraint(self, key: object) -> Constraint | None:
        """Return the constraint on all that is under one attribute."""
        name = next(iter(steps(key)), None)
        if not isinstance(name, str):
            return None
        if name in self.keep_on_host:
            return Constraint(why_on_host="its class keeps it on the host")
        if name in self.divisors:
            return Constraint(is_state=True, eps=float("inf"))
        return Constraint(keep_dtype=True) if name in self.keep_dtype else None


NO_FIELDS = Fields()
