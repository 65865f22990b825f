"""Tensors that share memory with an overriding module's, wherever in the structure they are."""

from typing import Any

import torch

from mldevices.adaptors.libraries.torch import parameters
from mldevices.adaptors.libraries.torch.overrides import undo
from mldevices.adaptors.libraries.torch.overrides.converter import arrival
from mldevices.adaptors.libraries.torch.tensors import MOVER
from mldevices.adaptors.move.overrides import OverrideRun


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
        for key in run.binding - run.overridden.keys():
            p, new = run.converted.get(key, (None, None))
            if isinstance(p, torch.nn.Parameter) and new is not p:  # No override has reached it.
                undo.keep_parameter(p, run)
                parameters.assign(p, new, None if p.grad is None else p.grad.to(new))
                del run.converted[key]
        for old in self._views:
            view, base = old.view, old.base
            if old.can_remake() and arrival(view, run.request(view)) == (base.device, base.dtype):
                run.stand_ins[id(view)] = view, old.remake()
