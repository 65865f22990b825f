"""Tensors that are more than their values.

Above all these are parameters. A model's keep their identity, which optimizers rely on.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from mldevices.adaptors.arrays import Array, Dense
from mldevices.adaptors.plan import Edit, Job, Plan, Request, Result
from mldevices.adaptors.torch import gradients, private, replicas
from mldevices.adaptors.torch.sparse import LAYOUTS, SPARSE
from mldevices.adaptors.torch.tensors import MOVER, is_wrapper, plain_to
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.transfer.routes import Route, cast_dtype
from mldevices.adaptors.walk.graph import Visit
from mldevices.adaptors.walk.kinds import Kind
from mldevices.devices.places import NOWHERE
from mldevices.errors import LeafError
from mldevices.interrupts import raise_if_interrupt

_GRAD = attrgetter("grad")
_PLAIN = (Tensor, Parameter)
_SPARSE_LAYOUTS = frozenset(LAYOUTS.values())


class TensorKind(Dense):
    def refine(self, x: Tensor, owned: bool = False) -> Kind:
        if type(x) is Parameter:
            return TRAINABLE
        is_subclass = type(x) is not Tensor
        if is_subclass and isinstance(x, Parameter):
            return TRAINABLE
        if owned and x.requires_grad and x.is_leaf:
            return TRAINABLE
        if x.layout in _SPARSE_LAYOUTS:
            return SPARSE
        if is_subclass:
            if isinstance(x, torch.nn.UninitializedBuffer):
                return LAZY_BUFFER
            # As with a parameter, `to` then gives a plain tensor.
            forgets = type(x).__torch_function__ is Parameter.__torch_function__
            return TAGGED if (vars(x) or forgets) and not is_wrapper(x) else self
        if _is_freed(x):
            return FREED
        base = private.base_of(x) if x.grad_fn else None
        if base is None or not base.is_leaf or (base.dtype, base.layout) != (x.dtype, x.layout):
            return self
        return VIEW_OF_TRAINABLE if MOVER.layout(x) else self

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        # `torch.load` and `deepcopy` keep attributes, which `to` drops.
        if (request.loaded or request.copy) and vars(x) and not is_wrapper(x):
            return TAGGED.plan(x, request, plan)
        return super().plan(x, request, plan)

    def are_there(self, xs: list[Tensor], request: Request) -> bool:
        target = request.target
        if type(xs[0]) not in _PLAIN or request.copy or target.asks_for_layout:
            return False
        leaves = xs if type(xs[0]) is Parameter else [x for x in xs if x.is_leaf]
        xs = xs + [grad for grad in map(_GRAD, leaves) if grad is not None]
        for dtype in MOVER.dtypes(xs) if request.dtype else ():
            if cast_dtype(dtype, request.dtype) != dtype:
                return False
        is_there = target.place == NOWHERE or MOVER.places(xs) == {target.place}
        return is_there and target.library in (None, MOVER.name)

    def has_own_to(self, cls: type[Tensor]) -> bool:
        return cls.to is not Tensor.to

    def attachments(self, x: Tensor) -> dict[str, Any] | None:
        # On a plain tensor or parameter, attributes are other code's notes.
        return None if type(x) in _PLAIN or is_wrapper(x) else vars(x)

    def are_plain(self, xs: Sequence[Tensor]) -> bool:
        # A view of a parameter is special only beside a model, which no plain tree holds.
        return type(xs[0]) is Tensor or all(self.refine(x) is self for x in xs)


class _Special(Array):
    def dense_part(self, x: Tensor) -> tuple[Mover, Tensor]:
        return MOVER, x

    def summary(self, x: Tensor) -> tuple[str, Shape, int]:
        return MOVER.summary(x.data)


def _is_freed(x: Tensor) -> bool:
    try:
        return not x.untyped_storage().nbytes() and x.numel() > 0 and not private.is_zero_tensor(x)
    except RuntimeError as error:  # It has no storage of its own.
        raise_if_interrupt(error)
        return False


class Freed(_Special):
    """Sharded training frees the memory under a tensor. To read it would crash the process."""

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        if plan.route(MOVER, x, request).idle:
            return None
        raise LeafError("is a tensor whose memory was freed. Leave it out with skip=.")


class LazyBuffer(Array):
    """A lazy layer's buffer has only a device and a dtype. Most of a tensor's methods raise."""

    def dense_part(self, x: Tensor) -> tuple[Mover, Tensor]:
        return MOVER, torch.empty(0, dtype=x.dtype, device=x.device)

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        _, blank = self.dense_part(x)
        if plan.route(MOVER, blank, request).dst is not MOVER:
            raise LeafError("is a lazy layer's buffer, with no values yet. Call the layer first.")
        moved = plan.add_dense(MOVER, blank, request)
        return moved and (lambda: _new_like(x, moved()))


class _Contents(Edit):
    """A parameter's values and gradient, before and after a move."""

    # Where the user has fixed a dtype for the gradient, which is not the policy's to change.
    _settings: Mapping[str, object] = {}
    _grad: Result | None = None
    _old_grad: Tensor | None = None

    def __init__(self, x: Tensor, route: Route, request: Request, plan: Plan) -> None:
        self.visit, self._x, self._keeps_strides = plan.visit, x, not route.changes_layout
        data, grad = x.data, x.grad
        dtype = data.dtype
        if (grad_dtype := getattr(x, "grad_dtype", dtype)) is not dtype:
            self._settings = {"grad_dtype": grad_dtype}
        is_dense = type(x) is Parameter and data.layout is torch.strided and not _is_freed(data)
        if is_dense and not route.idle:
            self._data: Result = plan.add_job(route, data)
        else:
            self._data = plan.add(data, request)
        # Where there is a job, only that may refer to the source, so that a batch can free it.
        self._old_data = None if isinstance(self._data, Job) else data
        if grad is not None:
            self._grad = plan.add(grad, request._replace(dtype=None) if self._settings else request)
            self._old_grad = None if isinstance(self._grad, Job) else grad

    def as_new_parameter(self) -> Tensor:
        return self._finish(_new_like)

    def do(self) -> None:
        self._finish(_assign)

    def _finish(self, give: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        data = self._data()
        if self._keeps_strides:
            data = _with_strides(data, _source(self._data, self._old_data))
        x = give(self._x, data)  # It has no gradient now.
        if self._grad or self._settings:
            _restore(x, self._settings, self._grad and self._grad())
        return x

    def undo(self) -> None:
        data, grad = _source(self._data, self._old_data), _source(self._grad, self._old_grad)
        if data is not None:
            try:
                _assign(self._x, data)
            finally:  # If torch refuses this, it has refused the change too.
                _restore(self._x, self._settings, grad)


def _source(result: Result | None, kept: Tensor | None) -> Tensor | None:
    return result.source if isinstance(result, Job) else kept


class Trainable(_Special):
    def alias(self, x: Tensor, made: dict[int, Any]) -> Tensor:
        if id(x) not in made:
            lazy = torch.nn.parameter.is_lazy(x)
            made[id(x)] = new = copy.deepcopy(x) if lazy else _new_like(x, x.data)
            if hasattr(x, "grad_dtype") and x.grad_dtype != x.dtype:
                new.grad_dtype = x.grad_dtype
            new.grad = None if x.grad is None else x.grad.detach()
        return made[id(x)]

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        route = plan.route(MOVER, x, request)
        if route.idle and (x.grad is None or plan.route(MOVER, x.grad, request).idle):
            return None
        if route.dst is not MOVER or (request.keeps_graph and not request.owned):
            x = x.detach() if request.loaded and route.dst is not MOVER else x
            return (DENSE if x.layout == torch.strided else SPARSE).plan(x, request, plan)
        contents = _Contents(x, route, request, plan)
        if not request.owned:
            if request.copy or request.loaded:
                return contents.as_new_parameter
            return lambda: gradients.link(contents.as_new_parameter(), x)
        if replicas not in plan.done and replicas.look_for_wrappers(x):
            plan.done.add(replicas)
        plan.edits.append(contents)
        return None


class ViewOfBase:
    """Where a view lies in its base, noted before that is edited."""

    def __init__(self, view: Tensor) -> None:
        self.view, self.base = view, private.base_of(view)
        self._address, self._strides = self.base.data_ptr(), self.base.stride()
        self._offset = view.storage_offset() - self.base.storage_offset()

    def can_remake(self) -> bool:
        """Return whether the base has new memory, in the same layout."""
        return bool(self.base.data_ptr() != self._address and self.base.stride() == self._strides)

    def remake(self) -> Tensor:
        offset = self.base.storage_offset() + self._offset
        with torch.enable_grad():
            return self.base.as_strided(self.view.shape, self.view.stride(), offset)


class ViewOfTrainable(_Special):
    """A view of a parameter, such as its transpose. It is made anew if the parameter is edited."""

    def alias(self, x: Tensor, made: dict[int, Any]) -> Tensor:
        with torch.enable_grad():
            return TRAINABLE.alias(private.base_of(x), made).as_strided(
                x.shape, x.stride(), x.storage_offset()
            )

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        moved = plan.add_dense(MOVER, x, request)
        if moved:
            plan.last_edits.append(_FollowBase(plan.visit, ViewOfBase(x), moved))
        return moved


class _FollowBase(Edit):
    """Makes a view's result a view again, of its edited base. There is nothing to undo."""

    def __init__(self, visit: Visit, old: ViewOfBase, moved: Result) -> None:
        self.visit, self._old, self._moved = visit, old, moved

    def do(self) -> None:
        old, result = self._old, self._moved()
        if old.can_remake() and type(result) is Tensor:
            if (old.base.dtype, old.base.device) == (result.dtype, result.device):
                private.swap(result, old.remake())


class Tagged(_Special):
    """An instance of a subclass, whose attributes `Tensor.to` would drop."""

    def plan(self, x: Tensor, request: Request, plan: Plan) -> Result | None:
        moved = plan.add_dense(MOVER, x, request)

        def finish() -> Any:
            result = moved() if moved else x
            if type(result) is Tensor:
                result = result.as_subclass(type(x))
            if type(result) is type(x):
                result.__dict__.update(x.__dict__ | result.__dict__)
            return result

        return moved and finish


def _with_strides(new: Tensor, old: Tensor) -> Tensor:
    """Restore the gaps between elements, which `Tensor.to` closes."""
    if old.layout is not torch.strided or new.stride() == old.stride():
        return new
    reach = 1
    for stride, size in sorted(zip(old.stride(), old.shape, strict=True)):
        if size > 1 and stride < reach:  # Its elements overlap, so it can't be copied into.
            return new
        reach += (size - 1) * stride
    if host.is_dense(old.shape, old.stride(), 1):  # Only the strides of unit axes differ.
        return new.as_strided(old.shape, old.stride())
    return new.new_empty_strided(old.shape, old.stride()).copy_(new)


def _new_like(x: Tensor, data: Tensor) -> Tensor:
    if type(data) is not Tensor:
        return Parameter(data, x.requires_grad)
    new = Parameter.__new__(type(x), data, x.requires_grad)
    vars(new).update(vars(x))
    return new


def _assign(x: Tensor, data: Tensor) -> Tensor:
    if x.grad is not None:
        x.grad = None
    replicas.leave(x)
    if type(data) is not Tensor:  # A wrapper subclass keeps its state in attributes.
        torch.utils.swap_tensors(x, Parameter(data, x.requires_grad))
    elif x.layout is not torch.strided or not _set_data(x, data):
        private.swap(x, data.detach().requires_grad_(x.requires_grad))
    replicas.come_home(x)
    return x


def assign(x: Tensor, data: Tensor, grad: Tensor) -> Tensor:
    """Give `x` other contents, and keep its identity."""
    return _restore(_assign(x, data), {}, grad)


def assign_with_grad(x: Tensor, data: Tensor) -> None:
    """Give `x` other contents, and bring its gradient to their device and dtype."""
    assign(x, data, None if x.grad is None else plain_to(x.grad, data.device, data.dtype))


def _restore(x: Tensor, settings: Mapping[str, object], grad: Tensor) -> Tensor:
    for name, value in settings.items():
        setattr(x, name, value)
    x.grad = grad
    return x


def _set_data(x: Tensor, data: Tensor) -> bool:
    try:
        x.data = data
    except RuntimeError as error:  # torch refuses that between some devices.
        raise_if_interrupt(error)
        return False
    return True


DENSE, FREED, LAZY_BUFFER = TensorKind(MOVER), Freed(), LazyBuffer()
TRAINABLE, VIEW_OF_TRAINABLE, TAGGED = Trainable(), ViewOfTrainable(), Tagged()
