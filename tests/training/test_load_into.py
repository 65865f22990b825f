"""`load(path, dev, into=model)`."""

import contextlib
import copy
import gc
import os

import numpy as np
import pytest
from support import models, need, needs_the_old_format
from support.models import SEEDS, looks, step

import mldevices as md

torch, safetensors = need("torch"), need("safetensors.torch")
nn = torch.nn


@pytest.fixture(params=["real", "meta", "accelerate"])
def building(request):
    """The ways to build a model that is to be filled."""
    if request.param == "accelerate":
        return need("accelerate").init_empty_weights
    return contextlib.nullcontext if request.param == "real" else lambda: torch.device("meta")


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, width), nn.BatchNorm1d(width)
        self.rnn, self.head = nn.GRU(width, width), nn.Linear(width, 5)
        self.head.weight = self.embed.weight
        self.device = self.norm.running_mean.device

    def forward(self, ids):
        return self.head(self.rnn(self.norm(self.embed(ids.to(self.device))))[0])


def trained():
    net = Net()
    net(torch.arange(5))
    return net.eval()


def assert_works_as(model, source, dev):
    expected = copy.deepcopy(source) | dev
    assert looks(model) == looks(expected)
    assert torch.equal(model.eval()(torch.arange(5)), expected(torch.arange(5)))


SAVERS = {
    "torch": lambda net: torch.save(net.state_dict(), "file"),
    "old torch": lambda net: torch.save(
        net.state_dict(), "file", _use_new_zipfile_serialization=False
    ),
    "one of two names": lambda net: safetensors.save_model(net, "file"),
    "the other name": lambda net: safetensors.save_file(
        {k: x for k, x in net.state_dict().items() if k != "embed.weight"}, "file"
    ),
    "training": lambda net: torch.save(
        {
            "epoch": 3,
            "all": [{"net": net.state_dict()}],
            "optimizer": torch.optim.Adam(net.parameters()).state_dict(),
        },
        "file",
    ),
    "prefix": lambda net: torch.save(net.state_dict(prefix="module."), "file"),
    "npz": lambda net: (np.savez("a.npz", **net.state_dict()), os.replace("a.npz", "file")),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_model_is_filled(wide, building, saver):
    if saver == "old torch":
        needs_the_old_format()
    source = trained()
    SAVERS[saver](source)
    with building():
        model = Net()
    weight = model.embed.weight
    assert md.load("file", wide, into=model) is model
    open("file", "w").close()
    assert model.head.weight is model.embed.weight is weight
    assert_works_as(model, source, wide)
    model.train()(torch.arange(5)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("seed", SEEDS)
def test_it_is_load_state_dict_and_then_a_move(place, seed):
    def make():
        return models.model(seed, seed % 2, ("linear", "norm", "parametrized", "fx", "scripted"))

    source, model, expected = make(), make(), make()
    for x in source.state_dict().values():
        x.add_(1)
    torch.save(source.state_dict(), "file")
    dev = place.with_options(**models.options(place, seed, dtypes=(None, "bfloat16")))
    expected.load_state_dict(source.state_dict())
    assert looks(md.load("file", dev, into=model)) == looks(expected | dev)
    if not (dev.adaptor.skip or callable(dev.adaptor.dtype)):
        assert step(model) == step(expected)


def test_options_go_by_the_models_paths(place, building):
    source = trained()
    SAVERS["prefix"](source)
    dev = place.with_options(
        dtype=lambda path, _: None if path[0] == "norm" else "bfloat16",
        skip=lambda path, _: path == ("head", "bias"),
    )
    with building():
        model = Net()
    assert looks(md.load("file", dev, into=model).state_dict()) == looks(
        (source | dev).state_dict()
    )


def test_the_models_dtype_holds_unless_the_device_has_one(place, building):
    torch.save({"weight": torch.tensor([[1e5]], dtype=torch.bfloat16)}, "file")
    with building():
        model, other = nn.Linear(1, 1, False), nn.Linear(1, 1, False)
    assert md.load("file", place, into=model).weight.dtype == torch.float32
    with pytest.raises(md.DeviceError, match=r"x.weight has the value .* not be finite"):
        md.load("file", place.with_options(dtype="float16", strict=True), into=other)
    assert other.weight.is_meta or other.weight.item() < 2


@pytest.mark.parametrize("ours", ["", "_orig_mod.", "transformer."])
@pytest.mark.parametrize("theirs", ["", "module.", "module._orig_mod."])
def test_a_prefix_is_bridged(ours, theirs):
    source, model = trained(), Net()
    torch.save(source.state_dict(prefix=theirs), "file")
    md.load("file", "cpu", into=nn.ModuleDict({ours[:-1]: model}) if ours else model)
    assert_works_as(model, source, md.cpu_device())


def edited(**changes):
    state = trained().state_dict() | {k.replace("__", "."): x for k, x in changes.items()}
    return {name: x for name, x in state.items() if x is not None}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: edited(head__bias=None, norm__bias=None), "needs: 'norm.bias', 'head.bias'"),
        (lambda: Net(3).state_dict(), r"size mismatch for embed.weight: .*\[5, 3\].*\[5, 4\]"),
        (lambda: edited(head__weight=torch.ones(5, 4)), "differs from 'embed.weight'"),
        (lambda: edited(head__bias="text"), "head.bias.*'str'"),
        (lambda: edited(head__bias=torch.ones(5, device="meta")), "with no values"),
        (lambda: edited(norm__num_batches_tracked=torch.tensor(0.5)), "model's int64 lacks"),
        (lambda: {"net": edited(), "ema": edited()}, "key=, from 'net', 'ema'"),
        (
            lambda: {f"module.{k}": x for k, x in edited(head__bias=None).items()},
            "needs: 'head.bias'. That is with the file's prefix 'module.'",
        ),
        (
            lambda: Net().state_dict(prefix="net.") | {"loss.weight": torch.ones(1)},
            "lacks: 'loss.weight'.* key='net'",
        ),
        (lambda: {"w": torch.ones(1)}, "Its own names begin with 'w'"),
        (lambda: torch.ones(1), "what the model needs"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(place, building, make, message):
    torch.save(make(), "file")
    with building():
        model = Net()
    before = str(model.state_dict())
    with pytest.raises(md.DeviceError, match=message) as caught:
        md.load("file", place, into=model)
    assert str(model.state_dict()) == before and "strict" not in str(caught.value)


def test_shapes_tell_two_state_dicts_apart():
    source = trained()
    torch.save({"small": Net(3).state_dict(), "large": source.state_dict()}, "file")
    assert_works_as(md.load("file", "cpu", into=Net()), source, md.cpu_device())


def test_other_entries_are_refused_and_old_files_lack_counters(building):
    torch.save(edited(a=torch.ones(1), b=3), "file")
    with building():
        model = Net()
    with pytest.raises(md.DeviceError, match="the model lacks: 'a', 'b'"):
        md.load("file", "cpu", into=model)
    torch.save(edited(norm__num_batches_tracked=None), "file")
    md.load("file", "cpu", into=model)
    assert model.norm.num_batches_tracked.item() == 0


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("inv_freq", torch.tensor([1, 0.1]), persistent=False)


def test_a_buffer_that_is_never_saved(place):
    torch.save(Rotary().state_dict(), "file")
    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(md.DeviceError, match=r"'inv_freq'.* init_empty_weights"):
        md.load("file", place, into=model)
    with pytest.raises(md.DeviceError, match="into=model"):
        model | place
    assert model.weight.is_meta

    with need("accelerate").init_empty_weights():
        empty = Rotary()
    torch.testing.assert_close(
        md.load("file", place, into=empty).inv_freq, Rotary().inv_freq | place
    )
    torch.save({**Rotary().state_dict(), "inv_freq": torch.ones(2)}, "file")
    with pytest.raises(md.DeviceError, match="the model lacks: 'inv_freq'"):
        md.load("file", place, into=empty)


def test_a_slice_follows_its_base(place):
    def make():
        fused = nn.ModuleDict({"qkv": nn.Linear(2, 6, False), "v": nn.Linear(2, 2, False)})
        fused.v.weight = nn.Parameter(fused.qkv.weight.data[4:])
        return fused

    source = make()
    safetensors.save_model(source, "file")
    with torch.device("meta"):
        model = make()
    assert looks(md.load("file", place, into=model)) == looks(source | place)


class WithHooks(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy, self.extra, self.total = nn.LazyLinear(2), {"n": torch.zeros(1)}, None
        self.register_load_state_dict_post_hook(WithHooks.add_up)

    def add_up(self, _):
        self.total = self.lazy.weight.sum().item()

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def test_hooks_extra_state_and_lazy_layers(place):
    source = WithHooks()
    source.lazy(torch.ones(3)), source.extra["n"].add_(7), torch.save(source.state_dict(), "file")
    model = md.load("file", place, into=WithHooks())
    open("file", "w").close()
    assert looks(model) == looks(source | place)
    assert model.total == source.lazy.weight.sum().item()


def test_a_failure_leaves_an_empty_model_empty(place, monkeypatch):
    SAVERS["torch"](source := trained())
    with need("accelerate").init_empty_weights():
        model = Net()
    before = str(model.norm.state_dict())
    hook = model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(md.DeviceError, match="ZeroDivisionError"):
        md.load("file", place, into=model)
    assert str(model.norm.state_dict()) == before
    assert all(p.is_meta for p in model.parameters()) and gc.isenabled()
    hook.remove()
    assert_works_as(md.load("file", place, into=model), source, place)


def test_only_a_torch_module_on_a_device_of_torchs(opencl, building):
    SAVERS["torch"](trained())
    with pytest.raises(md.DeviceError, match="takes a torch module, not a dict"):
        md.load("file", "cpu", into={})
    with building():
        model = Net()
    before = str(model.state_dict())
    with pytest.raises(md.DeviceError, match=r"x\.embed\.weight"):
        md.load("file", opencl, into=model)
    assert str(model.state_dict()) == before
