"""Running a module's own `_apply` and `to`, with the move's options, so that it can be undone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch

from mldevices.adaptors.arrays.plan import Request
from mldevices.adaptors.libraries.torch import parameters, replicas
from mldevices.adaptors.libraries.torch.overrides import undo
from mldevices.adaptors.libraries.torch.overrides.converter import (
    Converter,
    Watching,
    all_tensors,
    arrival,
    has_own_to,
    own_tensors,
)
from mldevices.adaptors.libraries.torch.overrides.ties import Ties
from mldevices.adaptors.libraries.torch.tensors import is_wrapper
from mldevices.adaptors.move.overrides import OverrideRun
from mldevices.adaptors.walk.classify import package_module, table_name
from mldevices.adaptors.walk.kinds import Constraint
from mldevices.devices.hardware.places import NOWHERE
from mldevices.devices.libraries.torch import private
from mldevices.errors import DeviceError, summarize, warn
from mldevices.interrupts import raise_if_interrupt

Module = torch.nn.Module
# The ordinary move does all that these classes' methods do.
_UNDERSTOOD = (Module, torch.nn.RNNBase)


def _overrides(cls: type, name: str) -> list[Any]:
    """Return the definitions of a method that do more than the ordinary move."""
    return [
        vars(base)[name]
        for base in cls.__mro__
        if name in vars(base) and base not in _UNDERSTOOD
        if table_name(base) not in getattr(package_module(base), "PLAIN_TO", ())
    ]


def overrides_moves(cls: Any) -> bool:
    for name in ("to", private.APPLY):
        if getattr(cls, name, None) is not getattr(Module, name, None) and _overrides(cls, name):
            return True
    return False


def has_overrides(module: Any) -> bool:
    own = vars(module).get(private.PARAMETERS)
    return overrides_moves(type(module)) or bool(
        own and any(map(has_own_to, own_tensors(module).values()))
    )


def run_all(root: Any, run: OverrideRun) -> None:
    if not private.HAS_APPLY:
        raise DeviceError(
            f"{run.branch.name()} has its own `to`, which mldevices can't run with torch "
            f"{torch.__version__}. Call that yourself, or upgrade mldevices."
        )
    if "torch" not in run.finishers:
        run.finishers["torch"] = Ties(run)
    ties = cast(Ties, run.finishers["torch"]).groups
    modules = list(root.modules())
    held = [(m, name, p) for m in modules for name, p in own_tensors(m).items()]
    asked = {id(p): arrival(p, run.request(p)) for _, _, p in held}
    before = {id(m): dict(vars(m)) for m in modules}
    undo.keep(modules, run, undo.freed_early([p for _, _, p in held if id(p) not in ties], run))

    calls = _Calls(root, run, Converter(root, run, ties))
    with replicas.away([p for _, _, p in held]), calls.watching:
        calls.move_root()
        _restore_identities(held, run)
        for module in modules[1:]:
            calls.tell_submodule(module)
        _restore_identities(held, run)

    for module in modules:
        for value in _managed(module, before[id(module)]):
            run.overridden[id(value)] = Constraint(overridden=True), value
    for _, _, p in held:
        device, dtype = asked[id(p)]
        why_on_host = "" if p.device == device else "its module keeps it there"
        run.overridden[id(p)] = Constraint(why_on_host, p.dtype != dtype, overridden=True), p
    _keep_whole(modules, asked, run)


def _managed(module: Any, before: dict[str, Any]) -> Iterator[Any]:
    """Yield the module's parameters and buffers, and the attributes that its overrides have set."""
    yield from own_tensors(module).values()
    yield from own_tensors(module, private.BUFFERS).values()
    yield from (value for name, value in vars(module).items() if value is not before.get(name))


def _keep_whole(modules: list[Any], asked: dict[int, tuple[Any, Any]], run: OverrideRun) -> None:
    """Leave all of a module where its overrides have left every parameter, and say so."""
    stuck = []
    for module in modules:
        own = [
            p for p in own_tensors(module).values() if id(p) in asked and id(p) not in run.deferred
        ]
        if own and all(p.device != asked[id(p)][0] for p in own):
            stuck.append((module, own[0].device))
            for name, value in vars(module).items():
                if name != private.MODULES:
                    run.overridden.setdefault(id(value), (Constraint(overridden=True), value))
    for module, device in stuck[:1]:
        warn(
            f"{run.name(module)} ({type(module).__name__}) stays on {device}, as an override of "
            "`to` or `_apply` has left it there. If that is meant, leave it out with skip=."
        )


class _Calls:
    """The calls of one outermost module's overrides."""

    def __init__(self, root: Any, run: OverrideRun, convert: Converter) -> None:
        self._root, self._run, self._convert = root, run, convert
        self.watching = Watching(run, convert, all_tensors(root))
        self._has_work = self._is_unfinished()

    def _is_unfinished(self) -> bool:
        run = self._run
        known = filter(run.knows, all_tensors(self._root))
        return any((x.device, x.dtype) != arrival(x, run.request(x)) for x in known)

    def _forms(self) -> list[tuple[Any, Any]]:
        return [(x.device, x.dtype) for x in all_tensors(self._root)]

    def move_root(self) -> None:
        root, is_nested, before = self._root, self._run.is_nested, self._forms()
        may_fail = is_nested or (bool(before) and not self._has_work)
        moved = (self._try_to if may_fail else self._call_to)(root, self._convert)
        # torch moves a submodule whatever its `to` does, so one that does nothing can't stop us.
        if not moved or (is_nested and self._has_work and self._forms() == before):
            with self._in_apply(root, lambda fn: fn):
                getattr(root, private.APPLY)(self._convert)

    def tell_submodule(self, module: Any) -> None:
        """Call the `to` of a submodule whose tensors have arrived, for whatever else it does."""
        if _overrides(type(module), "to"):
            first = next(iter(all_tensors(module)), None)
            if first is None or (first.device, first.dtype) == arrival(first, self._convert.usual):
                self._try_to(module, lambda x: x)

    def _try_to(self, module: Any, convert: Callable[[Any], Any]) -> bool:
        """Call a `to` that torch's own move wouldn't, or needn't. Its failure mustn't stop ours."""
        try:
            return self._call_to(module, convert)
        except DeviceError:
            raise
        except Exception as error:
            raise_if_interrupt(error)
            if self._has_work or not all_tensors(self._root):
                name = type(module).__name__
                warn(f"{name}.to failed, so it was moved without: {summarize(error)}")
            return False

    def _call_to(self, module: Any, convert: Callable[[Any], Any]) -> bool:
        """Call the module's own `to`, if it has one that takes the request. Return whether so."""
        run = self._run
        request = run.within(module, self._convert.usual)
        call = request and _overrides(type(module), "to") and _arguments(module, request)
        if not request or not call:
            return False
        args, kwargs = call
        probe = torch.empty(0, dtype=torch.float32, device="cpu")
        passed = probe.to(*args, **kwargs)

        def chosen(fn: Any) -> Any:
            """Have `convert` stand in for torch's function, where `to` passes its arguments on."""
            got = fn(probe)
            return convert if (got.device, got.dtype) == (passed.device, passed.dtype) else fn

        try:
            run.calling.append(module)
            run.passed_dtype = request.dtype if kwargs else None
            self.watching.passed = args[0] if args else None, kwargs.get("dtype")
            with self._in_apply(module, chosen):
                result = module.to(*args, **kwargs)
        finally:
            self.watching.passed = None
            run.calling.pop()
        return result is None or result is module

    @contextmanager
    def _in_apply(self, root: Any, chosen: Callable[[Any], Any]) -> Iterator[None]:
        """Note whose `_apply` is running, and give an outermost call `chosen(fn)` for its `fn`."""
        convert, calling, depth = self._convert, self._run.calling, 0

        def apply(module: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            fn, outer = fn if depth else chosen(fn), convert.module
            depth, convert.module = depth + 1, module
            calling.append(module)
            try:
                return getattr(type(module), private.APPLY)(module, fn, *args, **kwargs)
            finally:
                calling.pop()
                depth, convert.module = depth - 1, outer

        with ExitStack() as stack:
            for module in root.modules():
                if private.APPLY not in vars(module):
                    stack.callback(vars(module).pop, private.APPLY, None)
                    vars(module)[private.APPLY] = partial(apply, module)
            yield


def _arguments(module: Any, request: Request) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Return as much of the request as the module's `to` takes."""
    device, dtype = arrival(torch.empty(0, dtype=torch.float32, device="cpu"), request)
    args = () if request.target.place == NOWHERE else (device,)
    for kwargs in ([{"dtype": dtype}] if request.dtype not in (None, "preserve") else []) + [{}]:
        with suppress(TypeError):
            inspect.signature(module.to, follow_wrapped=False).bind(*args, **kwargs)
            return (args, kwargs) if args or kwargs else None
    return None


def _restore_identities(held: list[tuple[Any, str, Any]], run: OverrideRun) -> None:
    """Undo torch's replacing of parameters, which it does for some devices."""
    for module, name, old in held:
        store = vars(module)[private.PARAMETERS]
        new: Any = store[name] if name in store else None  # noqa: SIM401 - a script's has no `get`
        stand_in = type(new) is torch.nn.Parameter and new is not old
        if stand_in and new.shape == old.shape and not is_wrapper(old):
            parameters.assign(old, new.data, None if new.grad is None else new.grad.to(new.dtype))
            store[name], run.stand_ins[id(new)] = old, (new, old)
