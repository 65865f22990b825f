"""Deep, shared and cyclic structures, and the limit on depth."""

import numpy as np
import pytest

import mldevices as md

HALF = md.cpu_device(dtype="float16")
OPERATIONS = [HALF, md.get_device, md.describe]


class Link:
    def __init__(self, rest):
        self.rest = rest


def nest(wrap, levels):
    x = np.ones(1)
    for _ in range(levels):
        x = wrap(x)
    return x


@pytest.mark.parametrize("levels", [200, 10_000])
@pytest.mark.parametrize("wrap", [Link, lambda x: (x,), lambda x: {"k": x}])
def test_deep_nesting(wrap, levels):
    out = nest(wrap, levels) | HALF
    assert md.get_device(out) == HALF
    assert [row.dtype for row in md.describe(out).rows] == ["float16"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_past_the_limit(operation):
    class Endless:
        pass

    md.register_node(Endless, lambda _: ([Endless()], None), lambda *_: Endless())
    for x in (nest(Link, 10_001), nest(lambda x: [x], 200_000), Endless()):
        with pytest.raises(md.DeviceError, match="10,000 levels") as caught:
            operation(x)
        assert len(str(caught.value)) < 500


def test_a_graph_that_shares_every_level_is_walked_once():
    graph = nest(lambda x: [x, x], 100)  # 2**100 paths: walking them would never end.
    out = graph | HALF
    assert out[0] is out[1] is not graph[0]
    assert md.get_device(out) == HALF
    assert [row.dtype for row in md.describe(out).rows] == ["float16"]


def test_a_cycle_that_cannot_be_rebuilt_is_refused():
    class Ring(Link):
        pass

    md.register_node(Ring, lambda r: (r.rest, None), lambda _, children: Ring(children))
    ring = Ring([np.ones(1)])
    ring.rest.append(ring)
    with pytest.raises(md.DeviceError, match="cycle"):
        ring | HALF
