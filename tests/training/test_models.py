"""Modules and optimizers change in place, and all or nothing."""

import copy
import itertools
import sys
import weakref

import numpy as np
import pytest
from support import need, script

import mldevices as md

torch = need("torch")
nn = torch.nn
CPU = md.cpu_device()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
        self.register_buffer("inv_freq", torch.ones(3), persistent=False)
        self.cache = torch.ones(3)
        self.extras = {"gain": [nn.Parameter(torch.ones(3))]}

    def forward(self):
        hidden = self.embed(torch.tensor([0, 3]) | md.get_device(self))
        hidden = self.mix(hidden) * self.cache * self.inv_freq * self.extras["gain"][0]
        return self.head(hidden).square().mean()


def step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model()
        loss.backward()
        return loss

    return optimizer.step(closure)


def trained(cls=torch.optim.Adam, **options):
    model = Net()
    optimizer = cls([*model.parameters(), *model.extras["gain"]], lr=0.01, **options)
    model.last_loss = [step(model, optimizer)].pop().detach()
    return model, optimizer


def state(model, optimizer):
    """Return each tensor's identity, place, dtype and values."""
    tensors = [*model.parameters(), *model.buffers(), model.cache, *model.extras["gain"]]
    tensors += [p.grad for p in model.parameters()]
    tensors += [t for entry in optimizer.state.values() for t in entry.values()]
    return [(id(t), t.device, t.dtype, t.cpu().tolist()) for t in tensors]


ORDERS = {
    "together": lambda m, o, dev: (m, o) | dev,
    "reversed": lambda m, o, dev: ((o, m) | dev)[::-1],
    "model first": lambda m, o, dev: (m | dev, o | dev),
    "optimizer first": lambda m, o, dev: (o | dev, m | dev)[::-1],
}


@pytest.mark.parametrize("order", ORDERS)
def test_training_goes_on_with_the_same_weights(wide, order):
    (model, optimizer), reference = trained(), trained()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    parameters, live_graph = list(model.parameters()), model()
    watcher = weakref.ref(model.head.bias)

    assert ORDERS[order](model, optimizer, wide) == (model, optimizer)
    assert (schedule | wide) is schedule
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight
    assert watcher() is model.head.bias
    assert md.get_device((model, optimizer, model.cache, model.extras)) == wide
    for p in parameters:
        entry = optimizer.state[p]
        assert {(t.device, t.dtype) for t in (p.grad, entry["exp_avg"])} == {(p.device, p.dtype)}
        assert (entry["step"].device.type, entry["step"].dtype) == ("cpu", torch.float32)

    for pair in ((model, optimizer), reference):
        step(*pair)
    schedule.step()
    narrow = md.cpu_device(dtype="float32")
    torch.testing.assert_close(model.state_dict() | narrow, reference[0].state_dict())
    torch.testing.assert_close(model.extras | narrow, reference[0].extras)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    del live_graph


@pytest.mark.parametrize(
    "name",
    [
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "AdamW",
        "Adamax",
        "ASGD",
        "LBFGS",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    ],
)
def test_each_optimizer_follows_its_unmoved_twin(wide, name):
    options = {"max_iter": 3} if name == "LBFGS" else {}
    moved, reference = (trained(getattr(torch.optim, name), **options) for _ in range(2))
    moved | wide
    for pair in (moved, reference):
        step(*pair)
    assert moved[0]().item() == pytest.approx(reference[0]().item(), rel=1e-3)


def test_a_fused_step_follows_but_is_never_cast(place):
    model, optimizer = trained(fused=True)
    (model, optimizer) | place.with_options(dtype="bfloat16")
    count = optimizer.state[model.head.bias]["step"]
    assert (md.get_device(count), count.dtype) == (place, torch.float32)


def test_paths_are_the_models_and_state_follows_its_parameter(place):
    model, optimizer = trained()
    exempt = ("inv_freq", "bias")
    (optimizer, model) | place.with_options(
        dtype=lambda path, _: None if path[-1] in exempt else "bfloat16",
        skip=lambda path, _: "embed" in path,
        scalars=True,
    )
    assert model.inv_freq.dtype == model.head.bias.dtype == torch.float32
    assert model.cache.dtype == torch.bfloat16
    assert model.embed.weight.is_cpu
    assert (type(model.head.in_features), type(optimizer.param_groups[0]["lr"])) == (int, float)
    for p, entry in optimizer.state.items():
        assert (entry["exp_avg"].dtype, entry["exp_avg"].device) == (p.dtype, p.device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last),
        lambda: torch.rand(2, 3, 1, 1).to(memory_format=torch.channels_last),
        lambda: torch.rand(3, 4).T,
        lambda: torch.rand(4, 6)[:, ::2],
    ],
)
def test_strides_survive_and_steps_reach_the_weight(wide, make):
    model = nn.ParameterList([make()])
    weight, optimizer = model[0], torch.optim.Adam(model.parameters(), lr=0.1)
    weight.sum().backward()
    optimizer.step()
    strides = weight.stride(), optimizer.state[weight]["exp_avg"].stride()
    before = weight.detach().clone()
    (model, optimizer) | wide
    assert (weight.stride(), optimizer.state[weight]["exp_avg"].stride()) == strides
    optimizer.step()
    torch.testing.assert_close(weight.detach().cpu().float(), before - 0.1)


def test_weights_that_are_tied_by_a_transpose_stay_tied(wide):
    a = torch.rand(2, 3)
    model = nn.ParameterList([a, a.T]) | wide
    assert model[0].data_ptr() == model[1].data_ptr() != a.data_ptr()
    assert torch.equal(model[0].T.cpu(), model[1].cpu())


def test_hooks_still_reach_the_users_objects(wide):
    layer, seen = nn.Linear(2, 2), {"output": torch.ones(1)}
    layer.register_forward_hook(lambda _, inputs, output: seen.update(output=output))
    layer.weight.register_hook(lambda grad: seen.update(grad=grad))
    layer.weight.register_post_accumulate_grad_hook(lambda p: seen.update(done=p))
    (layer | wide)(torch.ones(2) | wide).sum().backward()
    assert [x.shape for x in seen.values()] == [(2,), (2, 2), (2, 2)]


def test_a_bare_parameter(wide):
    p = nn.Parameter(torch.ones(2))
    p.grad, p.tag = torch.ones(2), "gain"
    out = p | wide
    assert (type(out), out.is_leaf, out.requires_grad, out.tag) == (
        nn.Parameter,
        True,
        True,
        "gain",
    )
    assert md.get_device([out, out.grad]) == wide
    assert out is not p
    assert (p.dtype, p.is_cpu) == (torch.float32, True)


def test_unusual_modules():
    double, x = md.cpu_device(dtype="float64"), torch.ones(1, 2).double()
    lazy, recurrent, scripted = [
        nn.LazyLinear(2),
        nn.GRU(2, 2),
        script(nn.Linear(2, 2)),
    ] | double
    assert lazy(x).dtype == recurrent(x)[0].dtype == scripted(x).dtype == torch.float64
    sparse = nn.ParameterList([torch.eye(2).to_sparse()])
    original = sparse[0]
    assert (sparse | double)[0] is original
    assert (original.dtype, original.is_sparse) == (torch.float64, True)


def test_a_model_cannot_leave_torch():
    model, optimizer = trained()
    before = state(model, optimizer)
    with pytest.raises(md.DeviceError, match=r"x\[0\]\.\w+ belongs .*state_dict"):
        (model, optimizer) | md.cpu_device(library="numpy")
    assert state(model, optimizer) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["dtype", "skip", "move", "unflatten", "leaf"])
def test_a_failure_leaves_everything_as_it_was(wide, where, error):
    model, optimizer = trained()
    before = state(model, optimizer)

    def fail(*args):
        if not isinstance(args[0], tuple) or "cache" in args[0]:
            raise error

    last = type("Last", (), {})()
    if where == "move":
        md.register_leaf(type(last), fail)
    elif where == "unflatten":
        md.register_node(type(last), lambda _: ([torch.ones(1)], None), fail)
    elif where == "leaf":
        last, error = torch.ones(1, device="meta"), md.DeviceError
    else:
        wide = wide.with_options(**{where: fail})
    with pytest.raises(error):
        (model, optimizer, last) | wide
    assert state(model, optimizer) == before


def test_ctrl_c_at_any_line_of_the_edits(wide):
    template = nn.BatchNorm1d(2)

    def interrupt_at(line):
        count = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_name not in ("commit", "_assign", "_swap", "_restore"):
                return None
            if event == "line" and frame.f_code.co_name != "commit" and next(count) == line:
                raise KeyboardInterrupt
            return trace

        return trace

    for line in itertools.count():
        model = copy.deepcopy(template)
        model.weight.grad = grad = torch.ones(2)
        sys.settrace(interrupt_at(line))
        try:
            model | wide
            break
        except KeyboardInterrupt:
            torch.testing.assert_close(model.state_dict(), template.state_dict())
            assert model.weight.grad is grad
            assert model.weight.requires_grad
        finally:
            sys.settrace(None)
    assert line > 5


def test_numpy_in_a_model_joins_torch(place):
    model = nn.Linear(1, 1)
    model.table = np.ones(2, "float32")
    model | md.as_device(str(place))
    assert md.get_device(model.table) == place
    assert md.get_device(model).adaptor.library == "torch"


def test_views_of_a_parameter_still_train_it(wide):
    model = nn.ParameterDict({"mu": torch.ones(2)})
    model.__dict__["q"] = torch.distributions.Normal(model["mu"], torch.ones(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    _, _, tail = (model, optimizer, model["mu"][1:]) | wide
    for _ in range(2):
        optimizer.zero_grad()
        model.q.loc.sum().backward()
        optimizer.step()
    assert model.q.loc.cpu().tolist() == [[-0.5, -0.5]] * 3
    assert tail.cpu().tolist() == [-0.5]


@pytest.mark.parametrize("named", [False, True])
def test_two_calls_agree_on_what_a_function_exempts(place, named):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.named_parameters() if named else model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    dev = place.with_options(dtype=lambda path, _: None if "bias" in path else "float16")
    for part in (optimizer, model) if named else (model, optimizer):
        part | dev
    assert model.weight.dtype == optimizer.state[model.weight]["exp_avg"].dtype == torch.float16
    assert model.bias.dtype == optimizer.state[model.bias]["exp_avg"].dtype == torch.float32


def test_counters_and_scales_are_never_cast(place):
    _, optimizer = trained()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(1))
    checkpoint = {"optimizer": optimizer.state_dict(), "scaler": scaler}
    out = checkpoint | place.with_options(dtype="bfloat16")
    entry = out["optimizer"]["state"][0]
    assert (entry["step"].dtype, entry["step"].is_cpu) == (torch.float32, True)
    assert (entry["exp_avg"].dtype, md.get_device(out)) == (torch.bfloat16, place)
    assert scaler.get_scale() == 65536


def test_a_model_keeps_the_trainer_that_refers_to_it(wide):
    trainer = type("Trainer", (), {})()
    trainer.models, trainer.scale = [nn.Linear(1, 1)], torch.ones(1)
    (model,) = trainer.models
    model.trainer = trainer
    model | wide
    assert model.trainer is trainer
    assert (trainer.scale.dtype, trainer.scale.device) == (model.bias.dtype, model.bias.device)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_a_gradients_own_dtype_is_kept(wide):
    model = nn.Linear(1, 1).bfloat16()
    model.weight.grad_dtype = torch.float32
    model(torch.ones(1).bfloat16()).sum().backward()
    model | wide
    assert model.weight.grad_dtype == model.weight.grad.dtype == torch.float32
    assert md.get_device([model, model.weight.grad]) == wide


def form(x):
    return x.device, x.dtype


def test_a_module_on_a_parameter_moves_but_not_the_model_that_holds_it(wide):
    class OnManifold(nn.Parameter):
        pass

    model, other = nn.Linear(1, 1), nn.Linear(1, 1)
    model.point = OnManifold(torch.ones(1))
    model.point.manifold, model.point.model = nn.Sequential(nn.Linear(1, 1)), model
    other.point = model.point
    assert "manifold" in str(md.describe(other))
    other | wide
    assert form(model.point.manifold[0].weight) == form(model.point) == form(other.weight)
    assert form(model.weight) == form(torch.ones(1))


def test_a_parameter_dict_is_piped(wide):
    parameters = nn.ParameterDict({"w": torch.ones(1)})
    assert form((parameters | wide)["w"]) == form(torch.ones(1) | wide)
    assert list(parameters | nn.ParameterDict({"v": torch.ones(1)})) == ["w", "v"]
