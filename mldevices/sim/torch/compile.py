"""`torch.compile` on a simulated GPU, for which Inductor can make no code."""

import sys
from typing import Any

import torch

from mldevices.sim.settings import lacking


def replace_inductor() -> None:
    """Dynamo and AOTAutograd trace as they always do. The graphs that they give run eagerly."""
    from torch._dynamo.backends.debugging import aot_eager, boxed_nop
    from torch._inductor.virtualized import V

    def as_it_is(graph: Any, inputs: object) -> object:
        # The trace has the GPU's strides, and the CPU's kernels may give others.
        aten = torch.ops.aten
        for node in graph.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        graph.recompile()
        return boxed_nop(graph, inputs)

    def compile_fx(graph: object, inputs: object, *args: object, **options: object) -> object:
        if V.aot_compilation is True:
            lacking("AOTInductor")()
        return aot_eager(graph, inputs, fw_compiler=as_it_is, bw_compiler=as_it_is)

    inductor: Any = sys.modules["torch._inductor.compile_fx"]
    inductor.compile_fx = compile_fx
