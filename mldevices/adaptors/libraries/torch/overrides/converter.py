"""What an override gets when it converts a tensor: the result of a plain move."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mldevices.adaptors.arrays.kinds import Array
from mldevices.adaptors.arrays.plan import Request
from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.tensors import DTYPES, MOVER, is_wrapper
from mldevices.adaptors.move.overrides import OverrideRun
from mldevices.adaptors.transfer.policy import cast_dtype
from mldevices.adaptors.walk.kinds import Constraint
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.places import NOWHERE
from mldevices.devices.libraries.torch import private

Tensor, Parameter = torch.Tensor, torch.nn.Parameter
_CONVERSIONS = {
    getattr(Tensor, name)
    for name in ("to", "cpu", "cuda", "type", "type_as", "half", "bfloat16", "float", "double")
}
_EXTRAS = {"copy", "memory_format"}
_ALIASES = {Tensor.detach, Tensor.data.__get__}


def has_own_to(x: Any) -> bool:
    return type(x).to is not Tensor.to


def own_tensors(module: Any, register: str = private.PARAMETERS) -> dict[str, Any]:
    """Return the module's own parameters or buffers, by name."""
    return {name: x for name, x in vars(module).get(register, {}).items() if x is not None}


def all_tensors(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def arrival(x: Any, request: Request | None) -> tuple[Any, Any]:
    """Return the device and dtype that `request` asks for `x`."""
    if request is None:
        return x.device, x.dtype
    stays = request.target.place == NOWHERE or detection.why_not("torch", request.target.place)
    dtype = DTYPES[cast_dtype(MOVER.dtype(x), request.dtype)]
    return x.device if stays else MOVER.native(request.target), dtype


class Converter:
    """The function that `_apply` is given. `ties` has, by id, the tensors that share memory."""

    def __init__(self, root: Any, run: OverrideRun, ties: dict[int, list[Any]]) -> None:
        self._run, self._ties = run, ties
        self._owners = {id(p.grad): p for p in root.parameters() if p.grad is not None}
        # By id: each tensor that was made from one that the walk has seen, and that one.
        self._origins: dict[int, tuple[Any, Any]] = {}
        # A tensor that the walk has not seen is treated as the module's first float is.
        floats = (x for x in all_tensors(root) if x.is_floating_point())
        self.usual = run.request(next(floats, None))
        # The module whose `_apply` is running.
        self.module = root

    def origin(self, x: Any) -> Any:
        """Return the tensor that the walk has seen, and that `x` is or was made from; or None."""
        return x if self._run.knows(x) else self._origins.get(id(x), (None, None))[1]

    def note(self, x: Any, origin: Any) -> Any:
        if origin is not None and x is not origin and not isinstance(origin, Parameter):
            self._origins[id(x)] = x, origin
        return x

    def __call__(self, x: Any) -> Any:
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

    def _convert(self, x: Any) -> None:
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
            run.binding.update(id(y) for y, _, _ in others)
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


def _by_its_own_to(x: Any, request: Request) -> Any:
    device, dtype = arrival(x, request)
    new = x.to(device, None if dtype == x.dtype else dtype)
    if new is x or is_wrapper(new) or not isinstance(x, Parameter):
        return new
    vars(x).update(vars(new))  # `_apply` keeps the parameter, and takes only the values.
    return new.as_subclass(Tensor)


class Watching(TorchFunctionMode):
    """Sees an override's own conversions, as in ``self.table = self.table.to(*args)``.

    One that passes the move's arguments on gets what the move asks for that tensor. One that has
    nothing to do would leave no trace, so it gets an alias, which the move later replaces.
    """

    def __init__(self, run: OverrideRun, convert: Converter, registered: list[Any]) -> None:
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

    def _passed_on(self, x: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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
        wanted = (end[0] if passes_device else device, end[1] if passes_dtype else x.dtype)
        is_stale = isinstance(origin, Parameter) and id(origin) in run.converted
        if wanted == end and source is origin and not is_stale:
            moved = convert(origin)
            moved = x if moved is origin else moved
        else:
            moved = convert.note(x.to(*wanted), origin)

        is_integer = not (origin.is_floating_point() or origin.is_complex())
        if dtype is None or not is_integer or isinstance(origin, Parameter):
            return moved
        # The override may compute with it, so it gets its cast.
        cast = moved.to(dtype)
        run.cast_integers[id(cast)] = cast, origin, moved
        run.binding.add(id(origin))
        return convert.note(cast, origin)
