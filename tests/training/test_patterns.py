"""Patterns in `skip=` and `dtype=`."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from support import dtype_of, need, succeed

import mldevices as md

torch = need("torch")
nn = torch.nn
RULES = {"skip": "*.inv_freq", "dtype": {"norm.*": "float32", "head.*": None, "*": "bfloat16"}}
EXPECTED = {
    "embed.weight": "float32",  # It is tied to the head.
    "blocks.0.weight": "bfloat16",
    "blocks.0.inv_freq": "float32",
    "norm.weight": "float32",
    "head.weight": "float32",
}


def make():
    model = nn.Module()
    model.embed, model.blocks = nn.Embedding(2, 2), nn.Sequential(nn.Linear(2, 2, False))
    model.norm, model.head = nn.RMSNorm(2, dtype=torch.float16), nn.Linear(2, 2, False)
    model.head.weight = model.embed.weight
    model.blocks[0].register_buffer("inv_freq", torch.ones(2))
    return model


def stepped(parameters):
    optimizer = torch.optim.SGD(parameters, momentum=0.5)
    for p in optimizer.param_groups[0]["params"]:
        p.grad = torch.ones_like(p)
    optimizer.step()
    return optimizer


def forms(state):
    return {name: (dtype_of(x), x.device) for name, x in state.items()}


def test_one_pattern_for_a_module_its_state_dict_and_its_file(place):
    dev = place.with_options(**RULES)
    expected = {
        name: (dtype, torch.device("cpu" if "inv_freq" in name else place))
        for name, dtype in EXPECTED.items()
    }
    torch.save(make().state_dict(), "a.pt")
    with torch.device("meta"):
        empty = make()
    results = [
        (make() | dev).state_dict(),
        ((make(), "other") | dev)[0].state_dict(),
        ([[make()]] | dev)[0][0].state_dict(),
        make().state_dict() | dev,
        ((make().state_dict(),) | dev)[0],
        md.load("a.pt", dev),
        md.load("a.pt", dev, into=make()).state_dict(),
        md.load("a.pt", dev, into=empty).state_dict(),
    ]
    assert list(map(forms, results)) == [expected] * len(results)


@pytest.mark.parametrize("order", ["mo", "om", "m o", "named"])
def test_an_optimizer_follows(place, order):
    model = make()
    optimizer = stepped(model.named_parameters() if order == "named" else model.parameters())
    parts = {"m": model, "o": optimizer}
    for names in ["o"] if order == "named" else order.split():
        tuple(parts[name] for name in names) | place.with_options(**RULES)
    for name, p in model.named_parameters():
        wanted = EXPECTED[name] if (name, order) != ("embed.weight", "named") else "bfloat16"
        assert dtype_of(p) == dtype_of(optimizer.state[p]["momentum_buffer"]) == wanted


@pytest.mark.parametrize(
    "rules",
    [
        RULES,
        {"dtype": "bfloat16", "skip": lambda path, _: "norm" in path},
        {"dtype": "bfloat16", "skip": lambda path, _: path[0] == "norm"},
        {"dtype": lambda path, _: None if "norm" in ".".join(map(str, path)) else "bfloat16"},
    ],
)
def test_a_rule_by_name_is_refused_for_an_optimizer_with_no_names(rules):
    model = make()
    with pytest.raises(md.DeviceError, match=r"has no name.*named_parameters"):
        stepped(model.parameters()) | md.cpu_device(**rules)
    assert forms(model.state_dict()) == forms(make().state_dict())


@pytest.mark.parametrize(
    "rules",
    [
        {"dtype": {"*": "float64"}},
        {"dtype": "float64", "skip": lambda path, leaf: path[0] == "data" or leaf.ndim > 2},
    ],
)
def test_a_rule_that_needs_no_names_is_not(rules):
    model = make()
    {"optimizer": stepped(model.parameters())} | md.cpu_device(**rules)
    assert set(map(dtype_of, model.parameters())) == {"float64"}


@pytest.mark.parametrize("is_in_model", [False, True])
def test_new_layers_do_not_get_the_names_of_deleted_ones(is_in_model):
    dev = md.cpu_device(dtype="float64", skip="head.*")
    model = nn.ModuleDict({"head": nn.Sequential(*(nn.Linear(1, 1) for _ in range(50)))}) | dev
    dead = set(map(id, model.parameters()))
    del model["head"]
    new = nn.ParameterList([nn.Parameter(torch.ones(1)) for _ in range(300)])
    assert not dead.isdisjoint(map(id, new))
    if is_in_model:
        model["new"] = new
    stepped(new.parameters() if is_in_model else new.named_parameters()) | dev
    assert set(map(dtype_of, new)) == {"float64"}


def test_a_layers_name_covers_all_that_is_under_it():
    dev = md.cpu_device(dtype={"blocks.0": "float32", "*": "float64"}, skip=["norm", "emb"])
    for state in ((make() | dev).state_dict(), make().state_dict() | dev):
        assert (
            list(map(dtype_of, state.values())) == "float64 float32 float32 float16 float64".split()
        )


def checkpoint(named):
    model = nn.ModuleDict({"fc": nn.Linear(2, 2), "norm": nn.RMSNorm(2)})
    optimizer = stepped(model.named_parameters() if named else model.parameters())
    return {"optimizer": optimizer.state_dict(), "model": model.state_dict()}


@pytest.mark.parametrize("pattern", ["*norm*", "model.norm"])
def test_saved_state_gets_the_dtype_of_its_weight(pattern):
    dev = md.cpu_device(dtype={pattern: "float32", "*": "bfloat16"})
    torch.save(checkpoint(named=True), "run.pt")
    for out in (checkpoint(named=True) | dev, md.load("run.pt", dev)):
        state = [entry["momentum_buffer"] for entry in out["optimizer"]["state"].values()]
        assert list(map(dtype_of, state)) == list(map(dtype_of, out["model"].values()))
        assert list(map(dtype_of, state)) == ["bfloat16", "bfloat16", "float32"]


def test_saved_state_with_no_names_is_refused_only_where_they_matter():
    run, patterns = checkpoint(named=False), {"*norm*": "float32", "*": "bfloat16"}
    with pytest.raises(md.DeviceError, match=r"x\['optimizer'\].* has no name"):
        run | md.cpu_device(dtype=patterns)
    kept = run | md.cpu_device(dtype={"optimizer": None, **patterns})
    assert kept["optimizer"] is run["optimizer"]
    run["ema"] = {name: x.clone() for name, x in run["model"].items()}
    out = run | md.cpu_device(dtype="bfloat16", skip="ema")
    assert dtype_of(out["optimizer"]["state"][2]["momentum_buffer"]) == "bfloat16"


@pytest.mark.parametrize("tie", [lambda x: x, torch.Tensor.detach])
def test_the_last_of_many_tied_names_counts_and_each_is_read_once(tie, monkeypatch):
    dev, weight, read = md.cpu_device(dtype="float64", skip="w499"), torch.ones(1), []
    real = type(dev.adaptor.skip).first_match
    monkeypatch.setattr(
        type(dev.adaptor.skip), "first_match", lambda *args: read.extend(args[1]) or real(*args)
    )
    state = {f"w{i}": tie(weight) for i in range(500)}
    assert (state | dev) is state
    assert len(read) == 500


def test_more_names_than_the_limit_are_refused():
    x = np.ones(1)
    for _ in range(40):
        x = {"a": x, "b": x}
    with pytest.raises(md.DeviceError, match="over 10,000 names"):
        x | md.cpu_device(skip="*.c")


def test_a_key_is_part_of_the_name():
    model = make()
    dev = md.cpu_device(dtype="float64", skip=["ema.*", "batches.1.x"])
    batches = [{"x": np.ones(1, "float32")} for _ in range(2)]
    out = {"model": model, "ema": model.state_dict(), "batches": batches} | dev
    assert (dtype_of(model.head.weight), dtype_of(out["ema"]["head.weight"])) == (
        "float64",
        "float32",
    )
    assert [dtype_of(batch["x"]) for batch in out["batches"]] == ["float64", "float32"]


def test_flax_and_equinox():
    jax, nnx, eqx, optax = map(need, ("jax", "flax.nnx", "equinox", "optax"))
    dev = md.cpu_device(dtype={"layers.1.*": "float32", "*": "bfloat16"}, skip="*.0.bias")

    def cast(tree):
        return [x.shape for x in jax.tree.leaves(tree) if getattr(x, "dtype", None) == "bfloat16"]

    net = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.LayerNorm(3, rngs=nnx.Rngs(0)))
    pair = net, nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
    assert cast(nnx.state(net | dev)) == cast(nnx.state(net) | dev) == [(2, 3)]
    assert cast(nnx.state(pair | dev)) == [(2, 3)] * 3
    assert cast(nnx.state(pair[1] | dev)) == [(2, 3)] * 2

    mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    moments = optax.adam(0.1).init(eqx.filter(mlp, eqx.is_array))
    assert cast((mlp, moments) | dev) == [(3, 2)] * 3


def test_describe_names_the_pattern():
    model = make()
    pair = model, stepped(model.parameters())
    actions = {step.path: step.action for step in md.describe(pair, md.cpu_device(**RULES)).steps}
    assert actions["x[0].blocks[0].inv_freq"] == "skipped, by the pattern '*.inv_freq'"
    assert actions["x[0].embed.weight"] == "nothing, by the pattern 'head.*'"
    assert actions["x[1].state[2]['momentum_buffer']"] == "cast to float32, by the pattern 'norm.*'"


def test_a_pattern_beside_a_function_and_over_a_loader():
    def dtype(path, leaf):
        assert path == ("b",)
        return "float16"

    data = {"a": np.ones(1), "b": np.ones(1), "loader": iter([])}
    out = data | md.cpu_device(skip=["a", "load*"], dtype=dtype, strict=True)
    assert (out["a"].dtype, out["b"].dtype) == ("float64", "float16")


def test_patterns_are_values():
    dev = md.cpu_device(**RULES)
    assert repr(dev).endswith("'*': 'bfloat16'}, skip=['*.inv_freq'])")
    assert b"patterns" not in pickle.dumps(dev) + pickle.dumps(md.Adaptor(**RULES))
    assert pickle.loads(pickle.dumps(dev)).adaptor == dev.adaptor == md.Adaptor(**RULES)
    assert md.Adaptor(dtype={"a": "half", "*": None}) != md.Adaptor(dtype={"*": None, "a": "half"})
    for bad, message in (({"*": "flaot16"}, "Did you mean"), ({0: "half"}, "not a pattern")):
        with pytest.raises(md.DeviceError, match=message):
            md.cpu_device(dtype=bad)


def test_patterns_in_a_config(fresh, monkeypatch):
    expected = md.Adaptor(skip=["*.A", "[ab]*"], dtype={"*Norm*": None, "*": "bfloat16"})
    table = '{"*Norm*" = "none", "*" = "bf16"}'
    file = Path("mldevices.toml")
    file.write_text(f'backend = "cpu"\nskip = ["*.A", "[ab]*"]\ndtype = {table}')
    assert md.gpu_device().adaptor == expected

    file.write_text('backend = "cpu"\n[dtype]\n"*" = "half"\n')
    command = sys.executable, "-m", "mldevices", "config"
    succeed(*command, "set", "--project", "skip", '["*.A", "[ab]*"]')
    succeed(*command, "set", "--project", "dtype", table)
    md.reset_gpu_device()
    assert md.gpu_device().adaptor == expected and "*Norm*" in succeed(*command)
    assert json.loads(succeed(*command, "--json"))["settings"]["skip"]["value"] == ["*.A", "[ab]*"]

    monkeypatch.setenv("MLDEVICES_SKIP", "[ab]*")
    assert md.gpu_device().adaptor.skip == md.Adaptor(skip="[ab]*").skip
    file.write_text('dtype = {norm.weight = "float32"}'), md.reset_gpu_device()
    with pytest.raises(md.DeviceError, match="needs its quotes"):
        md.gpu_device()
