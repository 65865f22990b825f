"""The dtypes of an optimizer's state, and finding the model that it follows."""

import threading

import pytest
from support import need

import mldevices as md
from mldevices.adaptors import history

torch = need("torch")
nn = torch.nn
HALF, BRAIN = md.cpu_device(dtype="float16"), md.cpu_device(dtype="bfloat16")


def trained(cls=torch.optim.Adam):
    model = nn.Linear(2, 2)
    optimizer = cls(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("grad", [1e-4, 0, 1e4])
def test_a_cast_that_would_ruin_adams_state_is_refused(place, grad):
    model = nn.Linear(2, 2) | place
    optimizer, half = torch.optim.Adam(model.parameters()), place.with_options(dtype="float16")
    model.weight.grad = torch.full_like(model.weight, grad)
    optimizer.step()
    for x in ((model, optimizer), optimizer, optimizer.state_dict()):
        with pytest.raises(md.DeviceError, match=r"exp_avg.*autocast"):
            x | half
    assert model.weight.dtype == optimizer.state[model.weight]["exp_avg"].dtype == torch.float32
    (model, optimizer) | BRAIN


@pytest.mark.parametrize("cls", [torch.optim.Adam, lambda ps: torch.optim.SGD(ps, momentum=0.5)])
def test_state_that_fits_in_float16_is_cast(cls):
    model, optimizer = trained(cls) | HALF
    optimizer.step()
    assert model.weight.dtype == torch.float16 and model.weight.isfinite().all()


def test_master_weights_that_were_made_after_a_cast_keep_their_dtype():
    class Master(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.copy_(self.state[p].setdefault("master", p.float()).sub_(1e-4))

    model = nn.Linear(2, 2) | BRAIN
    optimizer = Master(model.parameters(), {})
    optimizer.step()
    optimizer | BRAIN
    (model, optimizer) | HALF
    assert optimizer.state[model.weight]["master"].dtype == torch.float32


def test_an_optimizers_move_walks_only_its_own_model(monkeypatch):
    def rule(path, leaf):
        return None if "bias" in path else "float64"

    dev = md.cpu_device(dtype=rule)
    pairs = [trained() for _ in range(20)]
    for model, _ in pairs:
        model | dev
    walked, real = [], history.Graph
    monkeypatch.setattr(history, "Graph", lambda x: walked.append(x) or real(x))
    model, optimizer = pairs[7]
    optimizer | dev
    assert walked == [model]
    assert [optimizer.state[p]["exp_avg"].dtype for p in model.parameters()] == [
        torch.float64,
        torch.float32,
    ]


def test_four_threads_move_models_and_then_their_optimizers():
    def work():
        for _ in range(60):
            model, optimizer = trained()
            model | dev, optimizer | dev
            found.append(optimizer.state[model.bias]["exp_avg"].dtype)

    dev, found = md.cpu_device(dtype=lambda path, _: None if "bias" in path else "float64"), []
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [torch.float32] * 240
