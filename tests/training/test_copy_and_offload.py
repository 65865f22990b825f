"""Copies of models, and parking them."""

import copy

import pytest
from support import need, script

import mldevices as md

torch = need("torch")
nn = torch.nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(3, 3), nn.BatchNorm1d(3)
        self.a, self.b = nn.Linear(3, 3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        self.c = nn.Linear(3, 3)
        self.c.weight = self.a.weight
        self.seen, self.cache, self.device = [], torch.ones(3), torch.device("cpu")
        self.head = lambda x: self.c(x) * self.cache

    def forward(self, x):
        self.seen.append(len(x))
        return self.head(self.b(self.norm(self.a(self.rnn(x.to(self.device))[0]))))


def start(place):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    run = (model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)) | place
    train(*run)
    return run


def train(model, optimizer, scheduler):
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(torch.linspace(0, 1, 12).view(4, 3)).square().sum()).backward()
        optimizer.step(), scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("to", ["same", "cpu"])
def test_a_copy_of_a_run_goes_its_own_way(place, to):
    run, expected = start(place), train(*start(place))
    twin = (place if to == "same" else md.cpu_device())(run, copy=True)
    assert twin[0].c.weight is twin[0].a.weight is not run[0].a.weight
    assert train(*twin) == pytest.approx(expected, rel=1e-4)
    assert len(run[0].seen) == 2 and md.get_device(run[0]) == place
    assert train(*run) == expected


def test_the_best_weights_are_kept(place):
    run = start(place)
    best, expected = run[0].state_dict() | md.cpu_device(copy=True), run[0].a.weight.tolist()
    train(*run)
    assert best["a.weight"].tolist() == expected != run[0].a.weight.tolist()
    assert best["a.weight"].data_ptr() == best["c.weight"].data_ptr()


def test_a_teacher_with_its_own_way_or_a_script(place):
    class Own(nn.Linear):
        def _apply(self, fn, recurse=True):
            return super()._apply(fn, recurse)

    for student in (Own(2, 2), script(nn.Sequential(nn.Linear(2, 2)), torch.ones(2))):
        x, weights = torch.ones(2), copy.deepcopy(student.state_dict())
        for dtype in (None, "float16"):
            teacher = place(student, copy=True, dtype=dtype)
            torch.testing.assert_close(
                teacher(x | md.like(teacher)).cpu().float(), student(x), atol=0.01, rtol=0
            )
            with torch.no_grad():
                next(teacher.parameters()).zero_()
            torch.testing.assert_close(student.state_dict(), weights)


@pytest.mark.parametrize("part", [0, 1, slice(None)])
def test_training_goes_on_after_parking(place, part):
    run, expected = start(place), train(*start(place))
    model, optimizer, _ = run
    with pytest.raises(KeyError), md.offloaded(run[part]):
        moment = optimizer.state[model.a.weight]["exp_avg"]
        assert md.get_device([model.a.weight, model.a.weight.grad, model.cache]) == (
            place if part == 1 else md.cpu_device()
        )
        assert md.get_device(moment) == (place if part == 0 else md.cpu_device())
        raise KeyError
    assert train(*run) == expected


def test_each_tensor_returns_to_its_own_device(place):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2) | place)
    for to in ("cpu", place):
        with md.offloaded(model, to) as parked:
            assert md.get_device(parked) == md.as_device(to)
        assert [md.get_device(layer) for layer in model] == [md.cpu_device(), place]
    with pytest.raises(md.DeviceError, match="no torch module"), md.offloaded(model.state_dict()):
        pass
    with pytest.raises(md.DeviceError, match="only parks"):
        md.offloaded(model, md.cpu_device(dtype="half")).__enter__()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_copy_of_a_scripted_or_compiled_module_has_its_own_weights(place):
    for wrap in (script, lambda module: torch.compile(module, backend="eager")):
        source = wrap(nn.Sequential(nn.Linear(2, 1)))
        twin = md.cpu_device(copy=True)(source)
        twin(torch.ones(2)).backward()
        assert [p.grad for p in source.parameters()] == [None, None]
        assert [p.grad.sum() for p in twin.parameters()] == [2, 1]


@pytest.mark.parametrize("order", [("ema", "model"), ("model", "ema")])
def test_a_state_dict_beside_its_model_gets_memory_of_its_own(order):
    model = nn.Linear(1, 1)
    parts = {"ema": model.state_dict(), "model": model}
    out = md.cpu_device(share=False)({key: parts[key] for key in order})
    assert out["ema"]["weight"].data_ptr() != model.weight.data_ptr()


def test_a_copy_of_a_model_has_its_own_lists_of_settings():
    model = torch.nn.Linear(1, 1)
    model.sizes = model.again = [1, 2]
    model.labels = {0: "cat"}
    new, outside = (model, {"sizes": model.sizes}) | md.cpu_device(copy=True)
    new.sizes.append(3), new.labels.clear()
    assert (model.sizes, model.labels) == ([1, 2], {0: "cat"})
    assert new.again == outside["sizes"] == [1, 2, 3]
