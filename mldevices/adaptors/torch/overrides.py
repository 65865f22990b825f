"""Running a module's own `_apply` and `to`, with the move's options, so that it can be undone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.overrides import OverrideRun
from mldevices.adaptors.plan import Request
from mldevices.adaptors.torch import parameters, private, replicas, undo
from mldevices.adaptors.torch.tensors import DTYPES, MOVER, is_wrapper, plain_to
from mldevices.adaptors.transfer.routes import cast_dtype, result_dtype
from mldevices.adaptors.walk.kinds import Constraint
from mldevices.adaptors.walk.registry import package_module, table_name
from mldevices.devices import detection
from mldevices.devices.drivers.torch import DRIVER
from mldevices.devices.places import NOWHERE
from mldevices.errors import DeviceError, LeafError, summarize, warn
from mldevices.interrupts import raise_if_interrupt

_CONVERSIONS = {
    getattr(Tensor, name)
    for name in ("to", "cpu", "cuda", "type", "type_as", "half", "bfloat16", "float", "double")
}
_EXTRAS = {"copy", "memory_format"}
_ALIASES = {Tensor.detach, Tensor.data.__get__}


def has_own_to(x: Tensor) -> bool:
    return type(x).to is not Tensor.to


def own_tensors(module: Module, register: str = private.PARAMETERS) -> dict[str, Tensor]:
    """Return the module's own parameters or buffers, by name."""
    return {name: x for name, x in vars(module).get(register, {}).items() if x is not None}


def all_tensors(module: Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def arrival(x: Tensor, request: Request | None) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype that `request` asks for `x`."""
    if request is None:
        return x.device, x.dtype
    stays = request.target.place == NOWHERE or detection.why_not("torch", request.target.place)
    dtype = cast_dtype(MOVER.dtype(x), request.dtype)
    if stays:
        return x.device, DTYPES[dtype]
    with suppress(LeafError):  # The transfer will refuse it, by name.
        dtype = result_dtype(MOVER.dtype(x), request.dtype, MOVER, request.target)
    return MOVER.native(request.target), DTYPES[dtype]


class Converter:
    """The function that `_apply` is given. `ties` has, by id, the tensors that share memory."""

    def __init__(self, root: Module, run: OverrideRun, ties: dict[int, list[Any]]) -> None:
        self._run, self._ties = run, ties
        self._owners = {id(p.grad): p for p in root.parameters() if p.grad is not None}
        # By id: each tensor that was made from one that the walk has seen, and that one.
        self._origins: dict[int, tuple[Any, Any]] = {}
        # A tensor that the walk has not seen is treated as the module's first float is.
        floats = (x for x in all_tensors(root) if x.is_floating_point())
        self.usual = run.request(next(floats, None))
        # The module whose `_apply` is running.
        self.module = root

    def origin(self, x: Tensor) -> Any:
        """Return the tensor that the walk has seen, and that `x` is or was made from; or None."""
        return x if self._run.knows(x) else self._origins.get(id(x), (None, None))[1]

    def note(self, x: Tensor, origin: Any) -> Tensor:
        if origin is not None and x is not origin and not isinstance(origin, Parameter):
            self._origins[id(x)] = x, origin
        return x

    def __call__(self, x: Tensor) -> Any:
        run = self._run
        x = run.stand_ins.get(id(x), (x, x))[1]
        if id(x) in run.cast_integers:
            return x
        if id(x) not in run.converted:
            was_paused, run.is_paused = run.is_paused, True
            try:
                self._convert(x)
            finally:
                run.is_paused = was_paused
        return self.note(run.converted[id(x)][1], self.origin(x))

    def _convert(self, x: Tensor) -> None:
        run, owner = self._run, self.origin(self._owners.get(id(x), x))
        request = run.within(self.module, self.usual) if owner is None else run.request(owner)
        if request is None:
            run.converted[id(x)] = x, x
        elif has_own_to(x) and request.target.library in (None, "torch"):
            run.converted[id(x)] = x, _by_its_own_to(x, request)
        elif owner is x and x.requires_grad and x.is_leaf and not isinstance(x, Parameter):
            run.defer(x)
        else:
            tied = [
                y for y in self._ties.get(id(x), ()) if y is not x and id(y) not in run.converted
            ]
            others = [(y, asked, y) for y in tied if (asked := run.request(y))]
            run.must_replace.update(id(y) for y, _, _ in others)
            self._transfer([(x, request, owner), *others])

    def _transfer(self, tensors: list[tuple[Any, Request, Any]]) -> None:
        arrays = []
        for x, request, known_as in tensors:
            values = x.data if isinstance(x, Parameter) else x
            kind = parameters.DENSE.refine(values)
            assert isinstance(kind, Array)
            arrays.append((kind, values, request._replace(owned=True), known_as))
        for (x, _, _), (_, values, _, _), new in zip(tensors, arrays, self._run.convert(arrays)):
            self._run.converted[id(x)] = x, x if new is values else new


def _by_its_own_to(x: Tensor, request: Request) -> Tensor:
    device, dtype = arrival(x, request)
    source = x.to(device) if x.is_mps and device.type == "cpu" else x  # As in `plain_to`.
    new = source.to(device, None if dtype == x.dtype else dtype)
    if new is x or is_wrapper(new) or not isinstance(x, Parameter):
        return new
    vars(x).update(vars(new))  # `_apply` keeps the parameter, and takes only the values.
    return new.as_subclass(Tensor)


class Watching(TorchFunctionMode):
    """Sees an override's own conversions, as in ``self.table = self.table.to(*args)``.

    One that passes the move's arguments on gets what the move asks for that tensor. One that has
    nothing to do would leave no trace, so it gets an alias, which the move later replaces.
    """

    def __init__(self, run: OverrideRun, convert: Converter, registered: list[Tensor]) -> None:
        super().__init__()
        self._run, self._convert, self._registered = run, convert, set(map(id, registered))
        # The device and dtype that a module's `to` is being called with. Either may be None.
        self.passed: tuple[Any, Any] | None = None
        # The latest `x.data` or `x.detach()`, and `x`.
        self._alias: tuple[Any, Any] = (None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, kwargs = self._run, kwargs or {}
        if run.is_paused or (func not in _CONVERSIONS and func not in _ALIASES):
            return func(*args, **kwargs)
        x = args[0]
        if func in _ALIASES:
            self._alias = func(*args, **kwargs), x
            return self._alias[0]
        result = self._passed_on(x, args[1:], kwargs) if func is Tensor.to else None
        if result is None:
            result = func(*args, **kwargs)
        if (
            result is not x
            or id(x) in self._registered
            or id(x) in run.deferred
            or not run.knows(x)
        ):
            return result
        if type(x) is not Tensor or x.requires_grad or vars(x):
            run.overridden[id(x)] = Constraint(overridden=True), x
            return x
        alias = x.detach()
        run.stand_ins[id(alias)] = alias, x
        return self._convert.note(alias, x)

    def _passed_on(self, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of `x.to`, with the move's options in it; or None if they aren't."""
        run, convert = self._run, self._convert
        source = self._alias[1] if x is self._alias[0] else x
        origin = convert.origin(source)
        if self.passed is None or origin is None or has_own_to(origin) or kwargs.keys() & _EXTRAS:
            return None
        probe = torch.empty(0, dtype=torch.uint8, device=x.device).to(*args, **kwargs)
        device, dtype = probe.device, None if probe.dtype == torch.uint8 else probe.dtype
        passes_device, passes_dtype = (
            device == (self.passed[0] or x.device),
            dtype == self.passed[1],
        )
        if not passes_dtype and (dtype is not None or not passes_device):
            return None

        x = run.cast_integers.get(id(x), (x, x, x))[2]
        end = arrival(origin, run.request(origin))
        there = end[0] if passes_device else device
        may_keep = not passes_dtype and MOVER.holds(MOVER.dtype(x), DRIVER.place_of(there))
        wanted = there, x.dtype if may_keep else end[1]
        is_stale = isinstance(origin, Parameter) and id(origin) in run.converted
        if wanted == end and source is origin and not is_stale:
            moved = convert(origin)
            moved = x if moved is origin else moved
        else:
            moved = convert.note(plain_to(x, *wanted), origin)

        is_integer = not (origin.is_floating_point() or origin.is_complex())
        if dtype is None or not is_integer or isinstance(origin, Parameter):
            return moved
        # The override may compute with it, so it gets its cast.
        cast = moved.to(dtype)
        run.cast_integers[id(cast)] = cast, origin, moved
        run.must_replace.add(id(origin))
        return convert.note(cast, origin)


class Ties:
    """It is made before any override has run, and called after the last."""

    def __init__(self, run: OverrideRun) -> None:
        self._run = run
        self._views: list[parameters.ViewOfBase] = []
        by_memory: dict[Any, list[Any]] = {}
        for visit in run.graph.leaves:
            x = visit.obj
            if type(x) is torch.nn.Parameter or (type(x) is torch.Tensor and not x.requires_grad):
                by_memory.setdefault(MOVER.memory_of(x.data), []).append(x)
            elif (
                type(x) is torch.Tensor
                and parameters.DENSE.refine(x) is parameters.VIEW_OF_TRAINABLE
            ):
                self._views.append(parameters.ViewOfBase(x))
                run.defer(x)
        by_memory.pop(None, None)
        self.groups = {id(x): xs for xs in by_memory.values() if len(xs) > 1 for x in xs}

    def __call__(self) -> None:
        run = self._run
        for key in run.must_replace - run.overridden.keys():
            p, new = run.converted.get(key, (None, None))
            if isinstance(p, torch.nn.Parameter) and new is not p:  # No override has reached it.
                undo.keep_parameter(p, run.journal)
                parameters.assign_with_grad(p, new)
                del run.converted[key]
        for old in self._views:
            view, base = old.view, old.base
            if old.can_remake() and arrival(view, run.request(view)) == (base.device, base.dtype):
                run.stand_ins[id(view)] = view, old.remake()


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


def has_overrides(module: Module) -> bool:
    own = vars(module).get(private.PARAMETERS)
    return overrides_moves(type(module)) or bool(
        own and any(map(has_own_to, own_tensors(module).values()))
    )


def run_all(root: Module, run: OverrideRun) -> None:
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
    undo.keep_attributes(modules, run.journal)
    undo.keep_for_overrides(list({id(p): p for _, _, p in held}.values()), ties, run)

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


def _managed(module: Module, before: dict[str, Any]) -> Iterator[Any]:
    """Yield the module's parameters and buffers, and the attributes that its overrides have set."""
    yield from own_tensors(module).values()
    yield from own_tensors(module, private.BUFFERS).values()
    yield from (value for name, value in vars(module).items() if value is not before.get(name))


def _keep_whole(modules: list[Module], asked: dict[int, tuple[Any, Any]], run: OverrideRun) -> None:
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

    def __init__(self, root: Module, run: OverrideRun, convert: Converter) -> None:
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

    def tell_submodule(self, module: Module) -> None:
        """Call the `to` of a submodule whose tensors have arrived, for whatever else it does."""
        if _overrides(type(module), "to"):
            first = next(iter(all_tensors(module)), None)
            if first is None or (first.device, first.dtype) == arrival(first, self._convert.usual):
                self._try_to(module, lambda x: x)

    def _try_to(self, module: Module, convert: Callable[[Any], Any]) -> bool:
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

    def _call_to(self, module: Module, convert: Callable[[Any], Any]) -> bool:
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
    def _in_apply(self, root: Module, chosen: Callable[[Any], Any]) -> Iterator[None]:
        """Note whose `_apply` is running, and give an outermost call `chosen(fn)` for its `fn`."""
        convert, calling, depth = self._convert, self._run.calling, 0

        def apply(module: Module, fn: Any, *args: Any, **kwargs: Any) -> Any:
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


def _arguments(module: Module, request: Request) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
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
        new: Tensor = store[name] if name in store else None  # noqa: SIM401 - a script's has no `get`
        stand_in = type(new) is torch.nn.Parameter and new is not old
        if stand_in and new.shape == old.shape and not is_wrapper(old):
            parameters.assign(old, new.data, None if new.grad is None else new.grad.to(new.dtype))
            store[name], run.stand_ins[id(new)] = old, (new, old)
