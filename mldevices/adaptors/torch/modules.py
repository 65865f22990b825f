"""Modules, which change in place."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial, wraps
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mldevices.adaptors.overrides import Overridable, OverrideRun
from mldevices.adaptors.torch import overrides, pretrained, private
from mldevices.adaptors.torch.overrides import Converter, own_tensors
from mldevices.adaptors.torch.tensors import MOVER
from mldevices.adaptors.walk.containers import DEVICE_ATTRIBUTES
from mldevices.adaptors.walk.kinds import ATOMS, Attr, Parts, Steps, Store
from mldevices.adaptors.walk.registry import verdict_on
from mldevices.devices.places import Place, Target

# It is given a module, its own tensors by name, and where the call would send those of a place.
Watcher = Callable[[Any, dict[str, Any], Callable[[Place], Place | None]], None]

_watchers: list[Watcher] = []
_lock = threading.Lock()


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    with _lock:
        if private.HAS_APPLY and not _watchers:
            setattr(Module, private.APPLY, _watched(getattr(Module, private.APPLY)))
        _watchers.append(watcher)
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(watcher)
            if private.HAS_APPLY and not _watchers:
                setattr(Module, private.APPLY, getattr(Module, private.APPLY).__wrapped__)


def _watched(apply: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(apply)
    def watched(module: Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = apply(module, fn, *args, **kwargs)
        for watcher in [] if isinstance(fn, Converter) else list(_watchers):
            tensors = own_tensors(module) | own_tensors(module, private.BUFFERS)
            watcher(module, tensors, partial(_destination, fn))
        return result

    return watched


def _destination(fn: Callable[[Any], Any], place: Place) -> Place | None:
    try:
        return MOVER.place(fn(torch.empty(0, device=MOVER.native(Target(place)))))
    except Exception:  # It is a function of the user's, for real tensors only.
        return None


# torch's own attributes are not entered. A hook's closure would be copied, with the dict it fills.
MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module())) | {
    private.COMPILED_CALL,
    private.APPLY,
    private.DDP_ENTRY,
}
_COPYING = ("__deepcopy__", "__getstate__", "__setstate__")
_EMPTY: dict[str, object] = {}
REGISTERS = (private.PARAMETERS, private.BUFFERS, private.MODULES)


@lru_cache(maxsize=256)  # Layers repeat their names.
def _attribute_names(names: tuple[str, ...], not_entered: frozenset[str]) -> list[str]:
    return [name for name in names if name not in not_entered]


@lru_cache(maxsize=256)
def _attrs(*names: str) -> tuple[Attr, ...]:
    return tuple(map(Attr, names))


class ModuleNode(Overridable):
    library = "torch"
    is_model = True
    not_entered = MODULE_ATTRIBUTES

    def split(self, obj: Module) -> Parts:
        state = obj.__dict__
        parameters = state.get(private.PARAMETERS, _EMPTY)
        buffers = state.get(private.BUFFERS, _EMPTY)
        modules = state.get(private.MODULES, _EMPTY)
        keys = [*parameters, *buffers, *modules]
        children = [*parameters.values(), *buffers.values(), *modules.values()]
        for name in _attribute_names(tuple(state), self.not_entered):
            value = state[name]
            if type(value) not in ATOMS or name in DEVICE_ATTRIBUTES:  # The rest are its settings.
                keys.append(name)
                children.append(value)
        return Parts(_attrs(*keys), children)

    def slot(self, obj: Module, parts: Parts, position: int) -> tuple[Store, Hashable]:
        state, name = obj.__dict__, str(parts.keys[position])
        for register in REGISTERS:
            store = state.get(register, _EMPTY)
            if position < len(store):
                return store, name
            position -= len(store)
        return state, name

    def split_to_locate(self, obj: Module) -> Parts:
        named = dict([*obj.named_parameters(), *obj.named_buffers()])
        if not named:
            return self.split(obj)
        on_host = tuple(
            f"{prefix}.{name}.".lstrip(".")
            for prefix, module in obj.named_modules()
            for name in verdict_on(type(module)).fields.keep_on_host
        )
        named = {name: x for name, x in named.items() if not f"{name}.".startswith(on_host)}
        return Parts([Steps(map(Attr, name.split("."))) for name in named], list(named.values()))

    def state(self, obj: Module) -> dict[str, Any]:
        return {k: v for k, v in vars(obj).items() if k != private.COMPILED_CALL}  # As torch does.

    def fill_copy(self, new: Module, obj: Module, memo: dict[int, Any]) -> None:
        if not any(
            getattr(type(obj), n, None) is not getattr(torch.nn.Module, n, None) for n in _COPYING
        ):
            return super().fill_copy(new, obj, memo)
        # The class knows how, but others already refer to `new`. So the two share all their state.
        del memo[id(obj)]
        for value in vars(obj).values():
            if memo.get(id(value)) is value and isinstance(value, torch.fx.Graph):
                del memo[id(value)]
        twin = copy.deepcopy(obj, memo)
        memo[id(obj)], cls = new, type(twin)
        if torch.nn.utils.parametrize.is_parametrized(twin):  # Removing one edits the class.
            cls = type(cls.__name__, cls.__bases__, dict(vars(cls)))
        for each in (new, twin):
            object.__setattr__(each, "__class__", cls)
        object.__setattr__(new, "__dict__", vars(twin))

    def holds(self, obj: Module, array: Tensor) -> bool:
        return any(x is array for x in chain(obj.parameters(), obj.buffers()))

    count_writes = staticmethod(private.count_writes)

    def has_own_to(self, cls: type) -> bool:
        return overrides.overrides_moves(cls)

    def has_overrides(self, obj: Module) -> bool:
        return overrides.has_overrides(obj)

    def members(self, obj: Module) -> list[Any]:
        return list(obj.modules())

    def run_overrides(self, obj: Module, run: OverrideRun) -> None:
        overrides.run_all(obj, run)

    def has_float32_rule(self, cls: type) -> bool:
        return hasattr(cls, "from_pretrained")  # It is much quicker to ask than `pretrained_by`.

    def float32_arrays(self, obj: Module, dtype: str) -> Iterable[Any] | None:
        return pretrained.float32_tensors(obj, dtype)

    def watching(self, watcher: Watcher) -> AbstractContextManager[None]:
        return watching(watcher)


class RNNNode(ModuleNode):
    heeds_changes = True
    not_entered = MODULE_ATTRIBUTES | private.RNN_NAMES_AND_REFERENCES

    def after_move(self, obj: torch.nn.RNNBase) -> None:
        obj.flatten_parameters()  # cuDNN wants the weights in one block.
