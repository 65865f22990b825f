"""Moves inside `torch.compile`."""

import collections
import dataclasses

import pytest
from support import need

import mldevices as md

torch = need("torch")


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Box:
    x: object


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers trace less Python")
def test_a_move_and_get_device_compile_to_one_graph(wide):
    def function(x):
        moved = {"pair": Pair(x, 2), "box": [Box(x)]} | wide
        ones = torch.ones(2) | md.get_device(moved)
        return moved["pair"].a * moved["box"][0].x + ones, md.get_device_type(ones)

    torch._dynamo.reset()
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    out, kind = torch.compile(function, backend="eager", fullgraph=True)(x)
    out.sum().backward()
    assert (out.cpu().tolist(), x.grad.tolist(), kind) == ([2, 5], [2, 4], type(wide))
    assert out.dtype == (x | wide).dtype


def test_other_structures_compile_with_a_graph_break(wide):
    torch._dynamo.reset()
    function = torch.compile(lambda x: (collections.deque([x + 1]) | wide)[0] * 2, backend="eager")
    out = function(torch.ones(1))
    assert (out.cpu().tolist(), md.get_device(out)) == ([4], wide)
