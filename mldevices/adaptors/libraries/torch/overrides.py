"""Running a module's own `_apply` and `to`, with the move's options, so that it can be undone."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.arrays.plan import Request
from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.tensors import DTYPES, MOVER, is_wrapper
from mldevices.adaptors.move import chunks
from mldevices.adaptors.move.overrides import OverrideRun
from mldevices.adaptors.move.undo import Freed
from mldevices.adaptors.transfer.policy import cast_dtype
from mldevices.adaptors.transfer.routes import find_route
from mldevices.adaptors.walk.classify import package_module, table_name
from mldevices.adaptors.walk.kinds import Constraint
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.places import NOWHERE
from mldevices.devices.libraries.torch import private
from mldevices.errors import DeviceError, summarize, warn
from mldevices.interrupts import raise_if_interrupt

Module, Tensor = torch.nn.Module, torch.Tensor
# The ordinary move does all that these classes' methods do.
_UNDERSTOOD = (Module, torch.nn.RNNBase)
_CONVERSIONS = {
    getattr(Tensor, name)
    for name in ("to", "cpu", "cuda", "type", "type_as", "half", "bfloat16", "float", "double")
}


def _overrides(cls: type, name: str) -> list[Any]:
    """Return the definitions of a method that do more than the ordinary move."""
    return [
        vars(base)[name]
        for base in cls.__mro__
        if name in vars(base) and base not in _UNDERSTOOD
        if table_name(base) not in getattr(package_module(base), "PLAIN_TO", ())
    ]


def _has_own_to(x: Any) -> bool:
    return type(x).to is not Tensor.to


def overrides_moves(cls: Any) -> bool:
    for name in ("to", private.APPLY):
        if getattr(cls, name, None) is not getattr(Module, name, None) and _overrides(cls, name):
            return True
    return False


def _own(module: Any, register: str = private.PARAMETERS) -> dict[str, Any]:
    """Return the module's own parameters or buffers, by name."""
    return {name: x for name, x in vars(module).get(register, {}).items() if x is not None}


def has_overrides(module: Any) -> bool:
    return overrides_moves(type(module)) or any(map(_has_own_to, _own(module).values()))


def _tensors(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def _arrival(x: Any, request: Request | None) -> tuple[Any, Any]:
    """Return the device and dtype that `request` asks for `x`."""
    if request is None:
        return x.device, x.dtype
    stays = request.target.place == NOWHERE or detection.why_not("torch", request.target.place)
    dtype = DTYPES[cast_dtype(MOVER.dtype(x), request.dtype)]
    return x.device if stays else MOVER.native(request.target), dtype


class _Converter:
    """The function that `_apply` is given."""

    def __init__(self, root: Any, run: OverrideRun) -> None:
        self._run = run
        self._owners = {id(p.grad): p for p in root.parameters() if p.grad is not None}
        # A tensor that the walk has not seen is treated as the module's first float is.
        floats = (x for x in _tensors(root) if x.is_floating_point())
        self.usual = run.request(next(floats, None))

    def __call__(self, x: Any) -> Any:
        run = self._run
        if id(x) not in run.converted:
            owner = self._owners.get(id(x), x)
            known = run.knows(owner)
            request = run.request(owner) if known else self.usual
            new = x if request is None else self._convert(x, request, owner if known else None)
            run.converted[id(x)] = x, new
        return run.converted[id(x)][1]

    def _convert(self, x: Any, request: Request, known_as: Any) -> Any:
        if _has_own_to(x) and request.target.library in (None, "torch"):
            device, dtype = _arrival(x, request)
            new = x.to(device, None if dtype == x.dtype else dtype)
            if new is x or is_wrapper(new) or not isinstance(x, torch.nn.Parameter):
                return new
            vars(x).update(vars(new))  # `_apply` keeps the parameter, and takes only the values.
            return new.as_subclass(Tensor)
        values = x.data if isinstance(x, torch.nn.Parameter) else x
        kind = parameters.DENSE.refine(values)
        assert isinstance(kind, Array)
        new = self._run.convert(kind, values, request._replace(owned=True), known_as)
        return x if new is values else new


def run_all(root: Any, run: OverrideRun) -> None:
    if not private.HAS_APPLY:
        raise DeviceError(
            f"{run.branch.name()} has its own `to`, which mldevices can't run with torch "
            f"{torch.__version__}. Call that yourself, or upgrade mldevices."
        )
    modules, convert = list(root.modules()), _Converter(root, run)
    held = [(m, name, p) for m in modules for name, p in _own(m).items()]
    asked = {id(p): _arrival(p, run.request(p)) for _, _, p in held}
    before = {id(m): dict(vars(m)) for m in modules}
    _keep_for_undoing(modules, run, _freed_early([p for _, _, p in held], run))

    with _Aliasing(run, _tensors(root)):
        if not (_try_to if run.is_nested else _call_to)(root, convert.usual, convert):
            getattr(root, private.APPLY)(convert)
        _restore_identities(held, run)
        for module in modules[1:]:
            first = next(iter(_tensors(module)), None)
            if first is None or (first.device, first.dtype) == _arrival(first, convert.usual):
                _try_to(module, convert.usual, lambda x: x)

    for module in modules:
        for value in _managed(module, before[id(module)]):
            run.overridden[id(value)] = Constraint(overridden=True), value
    for _, _, p in held:
        device, dtype = asked[id(p)]
        why_on_host = "" if p.device == device else "its module keeps it there"
        run.overridden[id(p)] = (
            Constraint(why_on_host, keep_dtype=p.dtype != dtype, overridden=True),
            p,
        )


class _Aliasing(TorchFunctionMode):
    """Shows which attributes an override assigns, as in ``self.table = self.table.to(device)``.

    A conversion that has nothing to do returns its tensor, which would leave no trace. Here it
    returns an alias, and the move swaps the tensor back in wherever that was stored.
    """

    def __init__(self, run: OverrideRun, registered: list[Any]) -> None:
        super().__init__()
        self._run, self._registered = run, set(map(id, registered))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, run = func(*args, **(kwargs or {})), self._run
        if func not in _CONVERSIONS or result is not args[0]:
            return result
        if id(result) in self._registered or not run.knows(result):
            return result
        if type(result) is not Tensor or result.requires_grad or vars(result):
            run.overridden[id(result)] = Constraint(overridden=True), result
            return result
        alias = result.detach()
        run.stand_ins[id(alias)] = alias, result
        return alias


def _managed(module: Any, before: dict[str, Any]) -> Iterator[Any]:
    """Yield the module's parameters and buffers, and the attributes that its overrides have set."""
    yield from _own(module).values()
    yield from _own(module, private.BUFFERS).values()
    yield from (value for name, value in vars(module).items() if value is not before.get(name))


def _call_to(module: Any, request: Request | None, convert: Callable[[Any], Any]) -> bool:
    """Call the module's own `to`, if it has one that takes the request. Return whether it did."""
    if request is None or not _overrides(type(module), "to"):
        return False
    probe = torch.empty(0, dtype=torch.float32, device="cpu")
    device, dtype = _arrival(probe, request)
    placed = request.target.place != NOWHERE
    casts = request.dtype not in (None, "preserve")
    calls = [((device,) if placed else (), {"dtype": dtype} if casts else {}), ((device,), {})]
    if placed or casts:
        for args, kwargs in calls[: 1 + placed]:
            try:
                inspect.signature(module.to, follow_wrapped=False).bind(*args, **kwargs)
            except TypeError:
                continue
            passed = probe.to(*args, **kwargs)
            with _converting(module, convert, probe, passed):
                result = module.to(*args, **kwargs)
            return result is None or result is module
    return False


def _try_to(module: Any, request: Request | None, convert: Callable[[Any], Any]) -> bool:
    """Call a submodule's `to`. torch's own move doesn't, so one that fails mustn't stop ours."""
    try:
        return _call_to(module, request, convert)
    except DeviceError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        warn(f"{type(module).__name__}.to failed, so it was moved without: {summarize(error)}")
        return False


@contextmanager
def _converting(root: Any, convert: Any, probe: Any, passed: Any) -> Iterator[None]:
    """Have `convert` stand in for torch's own function, where a `to` passes its arguments on."""
    depth = 0

    def apply(module: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not depth and (got := fn(probe)).dtype == passed.dtype and got.device == passed.device:
            fn = convert
        depth += 1
        try:
            return getattr(type(module), private.APPLY)(module, fn, *args, **kwargs)
        finally:
            depth -= 1

    with ExitStack() as stack:
        for module in root.modules():
            if private.APPLY not in vars(module):
                stack.callback(vars(module).pop, private.APPLY, None)
                vars(module)[private.APPLY] = partial(apply, module)
        yield


def _restore_identities(held: list[tuple[Any, str, Any]], run: OverrideRun) -> None:
    """Undo torch's replacing of parameters, which it does for some devices."""
    for module, name, old in held:
        store = vars(module)[private.PARAMETERS]
        new: Any = store[name] if name in store else None  # noqa: SIM401 - a script's has no `get`
        stand_in = type(new) is torch.nn.Parameter and new is not old
        if stand_in and new.shape == old.shape and not is_wrapper(old):
            parameters.assign(old, new.data, None if new.grad is None else new.grad.to(new.dtype))
            store[name], run.stand_ins[id(new)] = old, (new, old)


def _freed_early(held: list[Any], run: OverrideRun) -> dict[int, bool]:
    """For each parameter of a big model, whose old values are freed: whether it loses nothing."""
    routes = {}
    for p in held:
        request = run.request(p)
        if request and type(p) is torch.nn.Parameter and MOVER.memory_of(p.data):
            with suppress(DeviceError):  # The conversion gives it with the path.
                route = find_route(MOVER, p.data, request.target, request.dtype)
                if route.stays_in_one_memory and not route.idle:
                    routes[id(p)] = route.size(p), route.lossless
    if sum(size for size, _ in routes.values()) <= chunks.WHOLE:
        return {}
    if not all(lossless for _, lossless in routes.values()):
        run.irreversible.hold_interrupts()
    return {key: lossless for key, (_, lossless) in routes.items()}


def _move_back(p: Any, freed: Freed, before: tuple[Any, Any]) -> None:
    if (MOVER.memory_of(p.data), p.dtype) == before:
        return
    recovered = freed.recover([p.data])
    if recovered:
        (data,) = recovered
        parameters.assign(p, data, None if p.grad is None else p.grad.to(data))


def _keep_for_undoing(modules: list[Any], run: OverrideRun, lossless: dict[int, bool]) -> None:
    """`lossless` has the parameters whose old values are not kept."""
    held = {}
    for module in modules:
        for store in (vars(module), *vars(module).values()):
            if isinstance(store, dict):
                run.on_failure(_refill, store, dict(store))
        held.update({id(p): p for p in _own(module).values()})
    for key, p in held.items():
        if key in lossless:
            names = partial(run.names, [p])
            freed = Freed(MOVER, [p.data], lossless[key], names, run.irreversible)
            run.on_failure(_move_back, p, freed, (MOVER.memory_of(p.data), p.dtype))
        else:
            grad = p.grad
            run.on_failure(_refill, vars(p), dict(vars(p)))
            run.on_failure(_put_back, p, p.data, grad, None if grad is None else grad.data)


def _refill(store: dict[Any, Any], content: dict[Any, Any]) -> None:
    if list(store) != list(content) or any(store[key] is not content[key] for key in content):
        store.clear()
        store.update(content)


def _put_back(p: Any, data: Any, grad: Any, grad_data: Any) -> None:
    if grad is not None and (grad.device, grad.dtype) != (grad_data.device, grad_data.dtype):
        parameters.assign(grad, grad_data, None)
    if (p.device, p.dtype) != (data.device, data.dtype):
        parameters.assign(p, data, grad)
