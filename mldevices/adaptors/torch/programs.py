"""TorchScript, fx and exported programs, which keep tensors and devices in their graphs."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mldevices.adaptors.arrays import Array
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.modules import MODULE_ATTRIBUTES, REGISTERS, ModuleNode
from mldevices.adaptors.torch.tensors import MOVER
from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.walk.kinds import OPAQUE, Attr, InPlace, Kind, Slot, Steps
from mldevices.errors import LeafError

_NAMES_A_DEVICE = (
    "has a device in its graph, which still makes or sends tensors there. Trace it on the new "
    "device, or take the device from one of its tensors."
)


class GraphModuleNode(ModuleNode):
    """A module of `torch.fx`."""

    heeds_changes = True

    def warning_on_leaving(self, obj: Module) -> str:
        for node in obj.graph.nodes:
            names_one = any(
                isinstance(x, torch.device) for x in (*node.args, *node.kwargs.values())
            )
            if names_one or isinstance(node.kwargs.get("device"), str):
                return _NAMES_A_DEVICE
        return ""


class _Attribute:
    """The tensors in one attribute of a scripted module, whose lists are copied on each read."""

    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name

    def flatten(self) -> Any:
        return private.flatten(self._module.getattr(self._name))

    def __getitem__(self, index: int) -> Any:
        return self.flatten()[0][index]

    def __setitem__(self, index: int, value: object) -> None:
        leaves, spec = self.flatten()
        leaves[index] = value
        self._module.setattr(self._name, private.unflatten(leaves, spec))


class ScriptNode(ModuleNode):
    heeds_changes = True
    caches_arrays = True  # Its C++ side doesn't see a tensor's contents being swapped.

    # Its registers are no dicts, and it has attributes that Python doesn't see.
    split, slot = InPlace.split, InPlace.slot

    def slots(self, obj: Module) -> Iterator[Slot]:
        state = vars(obj)
        for register in filter(None, map(state.get, REGISTERS)):
            yield from ((Attr(name), register, name) for name, _ in register.items())
        yield from ((Attr(name), state, name) for name in state if name not in MODULE_ATTRIBUTES)
        module = next((v for v in vars(obj).values() if isinstance(v, torch.ScriptModule)), None)
        if module is None:
            return
        for name in private.script_attributes(module):
            if name in vars(obj)[private.PARAMETERS] or name in vars(obj)[private.BUFFERS]:
                continue
            store = _Attribute(module, name)
            leaves = store.flatten()[0]
            for i, leaf in enumerate(leaves):
                if isinstance(leaf, torch.Tensor):
                    yield Attr(name) if len(leaves) == 1 else Steps((Attr(name), i)), store, i

    def deepcopy(self, obj: Module) -> Any:
        with torch.no_grad():  # Or its parameters would pass their gradients on to the source's.
            new = copy.deepcopy(obj)
        for old, p in zip(obj.parameters(), new.parameters(), strict=True):
            p.requires_grad_(old.requires_grad)
            p.grad = None if old.grad is None else old.grad.detach().clone()
        return new

    def warning_on_leaving(self, obj: Module) -> str:
        types = {str(node.output().type()) for node in _constants(obj)}
        return _NAMES_A_DEVICE if "Device" in types else ""

    def why_immovable(self, obj: Module) -> str:
        if not private.LISTS_SCRIPT_ATTRIBUTES:
            return (
                f"is a scripted module, whose tensors mldevices can't all find with torch "
                f"{torch.__version__}. Call its .to, or upgrade mldevices."
            )
        for node in _constants(obj):
            if node.hasAttribute("value") and node.kindOf("value") == "t" and node.t("value").dim():
                return (
                    "has a tensor as a constant in its graph, which would be left behind. Trace it "
                    "on the new device, or open its file with torch.jit.load(map_location=)."
                )
        return ""


def _constants(module: Module) -> Iterator[Any]:
    graph = getattr(module, "inlined_graph", None)  # It has none without a `forward`.
    if graph is not None:
        yield from graph.findAllNodes("prim::Constant")  # They live only as long as `graph`.


def _tensors(program: "torch.export.ExportedProgram") -> list[Tensor]:
    values = (*program.state_dict.values(), *program.constants.values())
    return [x for x in values if isinstance(x, torch.Tensor)]


class Exported(Array):
    """An `ExportedProgram`, which moves whole, by torch's own pass."""

    def refine(self, x: "torch.export.ExportedProgram", owned: bool = False) -> Kind:
        return self if _tensors(x) else OPAQUE

    def dense_part(self, x: "torch.export.ExportedProgram") -> tuple[Mover, Tensor]:
        return MOVER, _tensors(x)[0]

    def summary(self, x: "torch.export.ExportedProgram") -> tuple[str, Shape, int]:
        return "program", (), sum(t.nbytes for t in _tensors(x))

    def plan(
        self, x: "torch.export.ExportedProgram", request: Request, plan: Plan
    ) -> Result | None:
        from torch.export.passes import move_to_device_pass

        routes = [plan.route(MOVER, t, request._replace(copy=False)) for t in _tensors(x)]
        if any(route.cast or route.dst is not MOVER for route in routes):
            raise LeafError(
                "is an exported program, whose graph fixes its dtypes and its library. Change the "
                "model and export it again, or leave it out with skip=."
            )
        if plan.dry:
            for t in _tensors(x):
                plan.add_dense(MOVER, t, request)
        if all(route.idle for route in routes):
            return None
        return lambda: move_to_device_pass(copy.deepcopy(x), MOVER.native(request.target))
