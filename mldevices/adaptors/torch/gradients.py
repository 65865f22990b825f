"""The gradient of a `Parameter` that is piped on its own.

The result must be a leaf, to serve in ``self.w = nn.Parameter(t) | dev``. But for
``self.weight | like(x)``, the source must get its gradient. So the result passes that on for as
long as the source lives, and doesn't keep it alive.
"""

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.tensors import plain_to


class _Link:
    """Only the hooks on the result keep it."""

    def __init__(self, result: Tensor, sources: list[Tensor]) -> None:
        # The nearest source comes first. After `w | a | b` it is gone, and the next one counts.
        self._result, self._sources = TensorWeakRef(result), list(map(TensorWeakRef, sources))
        self._last = weakref.ref(sources[-1], partial(_on_death, weakref.ref(self)))
        self._grad: Any = None
        self._hooks = [
            result.register_hook(self._note),
            result.register_post_accumulate_grad_hook(self._pass_on),
        ]

    def result(self) -> Tensor:
        return self._result()

    def sources(self) -> list[Tensor]:
        return [x for reference in self._sources if (x := reference()) is not None]

    def _note(self, grad: Tensor) -> None:
        self._grad = grad

    def _pass_on(self, result: Tensor) -> None:
        grad, self._grad = self._grad, None
        for source in self.sources()[:1]:
            if grad is not None and source.requires_grad:
                source.backward(_as_for(source, grad), create_graph=torch.is_grad_enabled())

    def end(self) -> None:
        """torch can't swap a tensor that has a weak reference, so a new parameter keeps none."""
        if not self.sources():
            for hook in self._hooks:
                hook.remove()


def _on_death(link: Callable[[], _Link | None], _: object) -> None:
    if found := link():
        found.end()


# By the id of each result.
_links: weakref.WeakValueDictionary[int, _Link] = weakref.WeakValueDictionary()


def link(result: Tensor, source: Tensor) -> Tensor:
    """Return `result`, which now passes its gradients on to `source`."""
    if source.requires_grad and torch.is_grad_enabled() and not result.is_meta:
        _watch_the_engine()
        earlier = _links.get(id(source))
        _links[id(result)] = _Link(result, [source, *(earlier.sources() if earlier else ())])
    return result


def _as_for(source: Tensor, grad: Tensor) -> Tensor:
    return plain_to(grad, source.device, source.dtype)


@cache
def _watch_the_engine() -> None:
    private.wrap_backward(_run)


def _run(engine: Callable[..., Any], inputs: tuple[Any, ...], may_be_unused: bool) -> Any:
    """Serve `autograd.grad` and `backward(inputs=)`, which stop short of a result's hooks."""
    wanted = set(map(id, inputs))
    links = list(_links.values()) if inputs and _links else []
    pairs = [(x.result(), s) for x in links for s in x.sources() if id(s) in wanted]
    pairs = [(result, source) for result, source in pairs if result.requires_grad]
    if not pairs:
        return engine(inputs, may_be_unused)
    grads = engine((*inputs, *(result for result, _ in pairs)), True)
    if not grads:  # They were accumulated, which runs the hooks.
        return grads
    totals = dict(zip(map(id, inputs), grads))
    for (_, source), grad in zip(pairs, grads[len(inputs) :]):
        if grad is not None:
            total, grad = totals[id(source)], _as_for(source, grad)
            totals[id(source)] = grad if total is None else total + grad
    if not may_be_unused and any(total is None for total in totals.values()):
        raise RuntimeError(
            "One of the differentiated tensors was not used in the graph. Set allow_unused=True if "
            "that is meant."
        )
    return tuple(totals[id(x)] for x in inputs)
