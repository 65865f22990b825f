"""`load(into=)` runs the module's own loader, and a failure leaves the module as it was."""

import contextlib
import copy
import warnings

import pytest
from support import need
from support.models import looks

import mldevices as md
from mldevices.adaptors import batches

torch = need("torch")
nn = torch.nn
X = torch.ones(3, 2)


@pytest.fixture(params=["small", "big", "empty"])
def building(request, monkeypatch):
    """A big model has no room for its old values."""
    if request.param == "big":
        monkeypatch.setattr(batches, "WHOLE", 0)
    return lambda: torch.device("meta") if request.param == "empty" else contextlib.nullcontext()


@pytest.fixture
def big(monkeypatch):
    monkeypatch.setattr(batches, "WHOLE", 0)


class Upgrading(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") == 1:
            state[f"{prefix}weight"] = state[f"{prefix}weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def hooked(pre=None, post=None):
    layer = nn.Linear(2, 2)
    if pre:
        layer.register_load_state_dict_pre_hook(lambda m, state, prefix, *_: pre(m, state, prefix))
    if post:
        layer.register_load_state_dict_post_hook(lambda m, _: (post(m), None)[1])
    return nn.Sequential(layer)


def scale(_, state, prefix):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * state.pop(f"{prefix}weight_scale")


def flip(_, state, prefix):
    state[f"{prefix}weight"] = state.pop(f"{prefix}old.weight").T
    state[f"{prefix}bias"] = state.pop(f"{prefix}old.bias")


def by_hand(module, state, prefix):
    module.bias.data.copy_(state[f"{prefix}bias"] + 1)
    state[f"{prefix}bias"] = module.bias


def replace(module, state, prefix):
    module.weight = nn.Parameter(state[f"{prefix}weight"])


def plain(**more):
    return nn.Sequential(nn.Linear(2, 2)).state_dict() | more


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2))).state_dict()


def new_weight_norm():
    return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))


CASES = {
    "version": (
        lambda: nn.Sequential(Upgrading(2, 2)),
        lambda: nn.Sequential(nn.Linear(2, 2)).state_dict(),
    ),
    "scale": (lambda: hooked(scale), lambda: plain(**{"0.weight_scale": torch.tensor(3.0)})),
    "its own prefix": (lambda: hooked(flip)[0], lambda: nn.Linear(2, 2).state_dict(prefix="old.")),
    "by hand": (lambda: hooked(by_hand), plain),
    "replaced": (lambda: hooked(replace), plain),
    "afterwards": (lambda: hooked(post=lambda m: m.weight.data.mul_(m.bias.data)), plain),
    "weight_norm": (new_weight_norm, old_weight_norm),
}


@pytest.mark.parametrize("case", CASES)
def test_hooks_get_the_files_keys_and_metadata(place, building, case):
    make, state = CASES[case]
    torch.save(state(), "file")
    expected = make()
    expected.load_state_dict(torch.load("file"))
    with building():
        model = make()
    md.load("file", place, into=model)
    open("file", "w").close()
    torch.testing.assert_close(model(X | place).cpu(), expected(X))


def test_metadata_follows_a_prefix_and_a_key(building):
    source = nn.ModuleDict({"net": nn.Sequential(nn.Linear(2, 2))})
    torch.save({"state": source.state_dict()}, "file")
    for key in (None, "state.net"):
        with building():
            model = nn.Sequential(Upgrading(2, 2))
        assert md.load("file", "cpu", into=model, key=key)[0].weight.equal(source.net[0].weight.T)


def test_two_old_state_dicts_are_not_guessed_between():
    torch.save({"model": old_weight_norm(), "ema": old_weight_norm()}, "file")
    with pytest.raises(md.DeviceError, match="key=, from 'model', 'ema'"):
        md.load("file", "cpu", into=new_weight_norm())


def reject(module):
    module.seen = True
    module.register_buffer("new", torch.ones(1))
    raise ValueError("not this file")


def test_a_hook_that_rejects_the_file_changes_nothing(wide, building):
    torch.save(plain(), "file")
    with building():
        model = hooked(post=reject)
    before = str(model.state_dict())
    with pytest.raises(md.DeviceError, match="ValueError: not this file"):
        md.load("file", wide, into=model)
    assert str(model.state_dict()) == before and not hasattr(model[0], "seen")


def edit_and_reject(module):
    module.weight.data.zero_()
    module.weight.data = torch.ones(7)
    raise KeyboardInterrupt


def test_what_a_hook_has_changed_is_put_back():
    torch.save(plain(), "file")
    model = hooked(post=edit_and_reject)
    before = looks(copy.deepcopy(model))
    with pytest.raises(KeyboardInterrupt):
        md.load("file", "cpu", into=model)
    assert looks(model) == before


def test_a_lazy_layer_is_lazy_again():
    torch.save(plain(extra=X), "file")
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(md.DeviceError, match="lacks: 'extra'"):
        md.load("file", "cpu", into=model)
    assert model(torch.ones(5)).shape == (2,)


def test_a_big_models_error_names_what_changed(big):
    torch.save(state := plain(), "file")
    model = hooked(post=lambda module: module.weight.sum().item() / 0)
    bias = model[0].bias.clone()
    with pytest.raises(md.DeviceError, match=r"These 1 tensors had changed.*: 0\.weight\.$"):
        md.load("file", "cpu", into=model)
    assert model[0].weight.equal(state["0.weight"]) and model[0].bias.equal(bias)


def test_a_hook_cannot_pass_off_empty_memory_as_values():
    torch.save({"0.weight": torch.ones(2, 2)}, "file")
    with torch.device("meta"):
        model = hooked(lambda m, state, prefix: state.setdefault(f"{prefix}bias", m.bias))
    with pytest.raises(md.DeviceError, match=r"no values to '\[0\].bias'"):
        md.load("file", "cpu", into=model)
    assert model[0].weight.is_meta


def test_nothing_is_rounded_on_the_way(place, building):
    source = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    source(torch.rand(3, 2)), torch.save(source.state_dict(), "file")
    with building():
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    md.load("file", place.with_options(dtype="float32"), into=model)
    torch.testing.assert_close(model.cpu().state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_file_of_more_layers_is_refused(building):
    torch.save(nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))).state_dict(), "file")
    with building():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    with pytest.raises(md.DeviceError, match=r"the model lacks: '2\.weight'"):
        md.load("file", "cpu", into=model)


@pytest.mark.parametrize(("saved", "filled"), [((0, 1), ()), ((), (0, 1)), ((0,), (1,))])
def test_blocks_that_were_compiled_one_by_one(saved, filled):
    def make(compiled):
        layers = [nn.Linear(2, 2), nn.BatchNorm1d(2)]
        layers = [
            torch.compile(x, backend="eager") if i in compiled else x for i, x in enumerate(layers)
        ]
        return nn.Sequential(*layers)

    source = make(saved)
    torch.save(source.state_dict(), "file")
    model = md.load("file", "cpu", into=make(filled))
    assert all(map(torch.equal, model.state_dict().values(), source.state_dict().values()))


def test_a_layer_that_is_shared_is_copied_once(monkeypatch, building):
    source = nn.Sequential(*[nn.Linear(2, 2)] * 50)
    torch.save(source.state_dict(), "file")
    with building():
        model = nn.Sequential(*[nn.Linear(2, 2)] * 50)
    sizes = []
    monkeypatch.setattr(md.checkpoints.transaction, "UNWATCHED", sizes.append)
    md.load("file", "cpu", into=model)
    assert model(X).equal(source(X)) and sum(sizes) == 24


def test_an_empty_sharded_tensor_is_named():
    two = need("torch.testing._internal.two_tensor").TwoTensor
    torch.save(plain(), "file")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model[0].bias = nn.Parameter(two(torch.ones(2), torch.ones(2)))
    with pytest.raises(md.DeviceError, match=r"bias is an empty TwoTensor.*before you shard"):
        md.load("file", "cpu", into=model)
