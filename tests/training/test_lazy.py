"""Layers that have no shapes until their first call."""

import pytest
from support import need

import mldevices as md

torch = need("torch")
nn = torch.nn
LAYERS = [name for name in dir(nn) if name.startswith("Lazy")]


def made(name):
    """Return a lazy layer, and the shape of an input."""
    axes = int(name[-2]) if name.endswith("d") else 0
    arguments = (2, 1) if "Conv" in name else (2,) if "Linear" in name else ()
    return getattr(nn, name)(*arguments), (2, 3, *[2] * axes)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_lazy_layer_moves_as_with_to(wide, name, copy):
    (ours, shape), (theirs, _) = made(name), made(name)
    x = torch.rand(shape) | wide
    assert md.describe(ours, wide).needed <= 8  # A norm counts its batches.
    ours = wide(ours, copy=copy)
    theirs.to(x.device, x.dtype)
    assert md.get_device(ours) == wide
    outputs = []
    for layer in (ours, theirs):
        torch.manual_seed(0)
        outputs.append(layer(x))
    assert torch.equal(*outputs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
