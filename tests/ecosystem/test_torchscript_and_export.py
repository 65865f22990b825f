"""Scripted, traced and exported programs."""

import io

import pytest
from support import need
from support.twins import WAYS, Way, agree, fresh, moved, trained

import mldevices as md

torch = need("torch")
nn = torch.nn
CAST, DEVICE, HALF = WAYS["cast"], WAYS["device"], Way("cpu", torch.bfloat16)
X = torch.linspace(-1, 1, 128).reshape(2, 64)


def net():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.table, self.gains = net(), torch.eye(64), [torch.ones(2), torch.ones(2) * 2]

    def forward(self, x):
        return self.net(x @ self.table) * self.gains[1]


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


SCRIPTS = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, X),
    "loaded": lambda model: reloaded(torch.jit.script(model)),
}


@pytest.mark.usefixtures("like_cuda")
@pytest.mark.parametrize("how", SCRIPTS)
def test_torchscript(way, how):
    agree(lambda: SCRIPTS[how](net()), lambda model: trained(model, model(way(X)).sum()), way)


@pytest.mark.parametrize("how", ["script", "loaded"])
def test_torchscript_with_plain_tensors(way, how):
    model = moved(lambda: SCRIPTS[how](WithTables()), way.dev)
    torch.testing.assert_close(model(way(X)).cpu().float(), fresh(WithTables)(X))


def test_a_trace_with_constants_is_refused():
    model = SCRIPTS["trace"](fresh(WithTables))
    with pytest.raises(md.DeviceError, match="constant in its graph"):
        model | DEVICE.dev
    assert torch.equal(model(X), fresh(WithTables)(X))


def test_an_exported_program():
    def make():
        return torch.export.export(WithTables(), (X,))

    def own(program):
        return need("torch.export.passes").move_to_device_pass(program, DEVICE.device)

    agree(make, lambda program: program.module()(DEVICE(X)), DEVICE, own)
    program = fresh(make)
    assert md.get_device(program | DEVICE.dev) == DEVICE.dev
    with pytest.raises(md.DeviceError, match="export it again"):
        program | CAST.dev
    assert torch.equal(program.module()(X), fresh(WithTables)(X))


def test_the_module_of_an_exported_program(way):
    agree(lambda: torch.export.export(net(), (X,)).module(), lambda model: model(way(X)), way)
