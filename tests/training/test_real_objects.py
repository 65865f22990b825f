"""What users' objects have in them, beyond the reach of the laws' generator."""

import copy
import dataclasses
import threading
import types

import numpy as np
import pytest
from support import need, script

import mldevices as md
from mldevices.adaptors import history

torch = need("torch")
nn = torch.nn
HALF, BRAIN = md.cpu_device(dtype="float16"), md.cpu_device(dtype="bfloat16")


def form(x):
    return x.device, x.dtype


def test_an_override_may_compute_with_a_cast_integer():
    class Table(nn.Linear):
        def to(self, *args, **kwargs):
            self.steps = self.steps.to(*args, **kwargs)
            self.table = self.steps.to(*args, **kwargs) / 2
            self.as_floats = self.mask.to(*args, **kwargs)
            return super().to(*args, **kwargs)

    layer = Table(1, 1)
    layer.steps, layer.mask = torch.tensor([2049]), torch.tensor([True])
    nn.Sequential(layer) | HALF
    assert (layer.steps.tolist(), layer.mask.dtype) == ([2049], torch.bool)
    assert layer.table.dtype == layer.as_floats.dtype == torch.float16


def test_an_override_that_sets_data_obeys_skip():
    class ByData(nn.Linear):
        def to(self, *args, **kwargs):
            for p in self.parameters():
                p.data = p.data.to(*args, **kwargs)
            return self

    layer = ByData(1, 1)
    bias = layer.bias.item()
    HALF(nn.Sequential(layer), skip=lambda path, leaf: "bias" in path)
    assert (layer.weight.dtype, layer.bias.item()) == (torch.float16, bias)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("takes_dtype", [False, True])
def test_a_to_that_is_written_with_the_pipe(wide, nested, takes_dtype):
    class Piping(nn.Linear):
        def to(self, device):
            return self | md.as_device(device)

    class Casting(nn.Linear):
        def to(self, device, dtype=None):
            return self | md.as_device(device, dtype=dtype)

    cls = Casting if takes_dtype else Piping
    layer, expected = cls(2, 2), form(torch.ones(1) | wide)
    wide(nn.Sequential(layer) if nested else layer, skip=lambda path, leaf: "bias" in path)
    assert (form(layer.weight), form(layer.bias)) == (expected, form(torch.ones(1)))
    assert cls(2, 2).to(expected[0]).weight.device == expected[0]


def test_a_to_that_always_raises_is_no_error_with_nothing_to_do():
    class Fixed(nn.Linear):
        def to(self, *args, **kwargs):
            raise RuntimeError("it can't be moved")

    layer = Fixed(1, 1)
    assert (layer | md.cpu_device()) is layer
    assert (nn.Sequential(layer) | md.cpu_device(dtype="float32"))[0] is layer
    with pytest.raises(md.DeviceError, match="can't be moved"):
        layer | HALF


def test_a_to_that_does_nothing_leaves_all_or_nothing(place):
    class Deaf(nn.Linear):
        def to(self, *args, **kwargs):
            return self

    if place == md.cpu_device():
        pytest.skip("the place does not change")
    alone, inner = Deaf(1, 1), Deaf(1, 1)
    alone.scales, inner.scales = {"s": torch.ones(1)}, {"s": torch.ones(1)}
    with pytest.warns(md.DeviceWarning, match=r"x \(Deaf\) stays on cpu"):
        alone | place
    nn.Sequential(inner) | place
    assert md.get_device([alone.weight, alone.scales]) == md.cpu_device()
    assert md.get_device([inner.weight, inner.scales]) == place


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


def test_an_object_that_holds_a_model_keeps_its_numpy_data(place):
    dev = place.with_options(library=None, dtype="float64")
    helper = types.SimpleNamespace(device=torch.device("cpu"), dtype="float32", log=[np.ones(1)])
    agent = types.SimpleNamespace(nets=[nn.Linear(1, 1)], scratch=np.ones(1, "f4"), helper=helper)
    apart = types.SimpleNamespace(device="cpu")
    moved, data, same = (agent, np.ones(1, "f4"), apart) | dev
    assert moved.scratch is agent.scratch and moved.helper.log[0] is helper.log[0]
    assert (moved.helper.device, moved.helper.dtype) == (place, "float32")
    assert "float64" in str(data.dtype) and same is apart and helper.device == torch.device("cpu")
    assert torch.is_tensor(dev(agent, library="torch").scratch)
    agent.nets[0].cpu()
    assert dev(agent, skip="helper").helper.device == torch.device("cpu")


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


class Result:
    def __init__(self, boxes):
        self.picture, self.boxes = np.ones(2), boxes

    def to(self, device):
        raise NotImplementedError


def test_numpy_data_beside_tensors_stays_unless_a_library_is_asked_for(wide, either_path):
    dev, source = wide.with_options(library=None), Result([torch.ones(1)])
    out = source | dev
    assert out.picture is source.picture
    assert md.get_device(out) == dev
    assert form((source | wide).picture) == form(out.boxes[0])
    assert md.get_device(Result(np.ones(1)) | dev) == dev


def test_a_copied_object_has_its_own_lists_sets_and_dicts(either_path):
    Sample = dataclasses.make_dataclass("Sample", ["x", "names", "fields", "info", "again"])
    for make in (Sample, lambda *values: types.SimpleNamespace(**vars(Sample(*values)))):
        for is_shared in (False, True):
            names = ["a"]
            source = make(np.ones(1), names, {"x"}, {"sizes": [1]}, names if is_shared else None)
            before, out = copy.deepcopy(vars(source)), source | HALF
            out.names.append("b"), out.fields.add("y"), out.info["sizes"].append(2)
            assert str(vars(source)) == str(before)
            assert out.again is (out.names if is_shared else None)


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


def test_a_field_that_is_kept_on_the_host_comes_home(place):
    Scan = dataclasses.make_dataclass("Scan", ["voxels", "affine"])
    md.register_fields(Scan, keep_on_host="affine")
    home = Scan(torch.ones(1) | place, torch.ones(1) | place) | HALF
    assert (home.voxels.dtype, form(home.affine)) == (torch.float16, form(torch.ones(1)))


def test_strict_asks_a_dtype_function_about_a_hidden_array():
    hidden = type("Hidden", (), {"__del__": lambda self: None})()
    hidden.x = np.ones(1)
    md.cpu_device(dtype=lambda path, leaf: None, strict=True)([hidden])
    with pytest.raises(md.DeviceError, match=r"x\[0\] \(Hidden\) holds an array"):
        md.cpu_device(dtype=lambda path, leaf: "float16", strict=True)([hidden])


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
