"""Tensors that are trained. A model's keep their identity, which optimizers rely on."""

from __future__ import annotations

from typing import Any

import torch

from mldevices.adaptors import host
from mldevices.adaptors.kinds import Leaf, Request, Result
from mldevices.adaptors.mover import Mover, mover_for
from mldevices.adaptors.plan import Edit, Plan


class Trainable(Leaf):
    def carrier(self, x: Any) -> tuple[Mover, Any]:
        return mover_for("torch"), x

    def summary(self, x: Any) -> tuple[str, tuple[Any, ...], int]:
        return mover_for("torch").summary(x.data)

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        mover = mover_for("torch")
        route = plan.route(mover, x, request)
        if route.dst is not mover:
            kind = mover.sparse() if x.layout != torch.strided else None
            return (kind or mover).plan(x, request, plan)
        old_data, old_grad = x.data, x.grad
        if route.idle and (old_grad is None or plan.route(mover, old_grad, request).idle):
            return None
        data, grad = plan.add(old_data, request), plan.add(old_grad, request)
        if not request.owned:
            return lambda: _new_like(x, _with_strides(data(), old_data), grad())
        plan.edits.append(
            Edit(
                lambda: _assign(x, _with_strides(data(), old_data), grad()),
                lambda: _assign(x, old_data, old_grad),
                plan.visit,
            )
        )
        return None


def _with_strides(new: Any, old: Any) -> Any:
    """Restore the gaps between elements, which `Tensor.to` closes."""
    if old.layout != torch.strided or new.stride() == old.stride() or 0 in old.stride():
        return new
    reach = 1
    for stride, size in sorted(zip(old.stride(), old.shape, strict=True)):
        if size > 1 and stride < reach:  # Its elements overlap, so it can't be copied into.
            return new
        reach += (size - 1) * stride
    if host.is_dense(old.shape, old.stride(), 1):  # Only the strides of unit axes differ.
        return new.as_strided(old.shape, old.stride())
    return new.new_empty_strided(old.shape, old.stride()).copy_(new)


def _new_like(x: Any, data: Any, grad: Any) -> Any:
    if type(data) is torch.Tensor:
        new = torch.Tensor._make_subclass(type(x), data, x.requires_grad)
        vars(new).update(vars(x))
    else:
        new = torch.nn.Parameter(data, x.requires_grad)
    new.grad = grad
    return new


def _assign(x: Any, data: Any, grad: Any) -> None:
    x.grad = None
    if type(data) is not torch.Tensor:  # A wrapper subclass keeps its state in attributes.
        torch.utils.swap_tensors(x, torch.nn.Parameter(data, x.requires_grad))
    elif x.layout == torch.strided and torch._has_compatible_shallow_copy_type(x, data):
        x.data = data
    else:
        _swap(x, data.detach().requires_grad_(x.requires_grad))
    x.grad = grad


def _swap(x: Any, fresh: Any) -> None:
    """Give `x` the contents of `fresh`, where `x.data = ...` refuses the change of device."""
    # The public `swap_tensors` refuses a tensor that has a weak reference or a live graph.
    swap = getattr(torch._C, "_swap_tensor_impl", None)
    hooks = {name: getattr(x, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    if swap:
        swap(x, fresh)
    else:
        fresh.__class__, fresh.__dict__ = type(x), vars(x)
        torch.utils.swap_tensors(x, fresh)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(x, name, registered)  # Assigning them registers them with the new contents.


TRAINABLE = Trainable()
