"""Each feature equals a plain move. The laws are in CONTRIBUTING.md."""

import copy
import dataclasses
import random
import sys
import types
import warnings

import numpy as np
import pytest
from support import models, need, other_float, widest
from support.models import SEEDS, looks, places, step

import mldevices as md

torch = need("torch")
nn, prune = torch.nn, need("torch.nn.utils.prune")
pytestmark = pytest.mark.parametrize("seed", SEEDS)
WIDE = (None, "bfloat16", "float64")


def test_a_copy_is_a_moved_deepcopy_and_shares_nothing(place, seed):
    # deepcopy unties parameters that share `.data`, refuses a view, and leaves gradients behind.
    def make():
        return models.model(seed, seed % 2, ties=("object", "attribute"))

    dev, source = place.with_options(**models.options(place, seed, by_path=seed % 3 == 0)), make()
    other = make()
    if seed % 4 < 2:  # It has gradients.
        step(source), step(other)
    before, loss = looks(source), step(make())
    twin = dev(source, copy=True)
    assert looks(twin) == looks(other | dev)

    if seed % 3:
        step(twin, torch.optim.SGD([twin.weight], 0.1))
    for module in list(twin.modules()):
        getattr(module, "log", []).append(1)
        if seed % 3 and nn.utils.parametrize.is_parametrized(module):
            nn.utils.parametrize.remove_parametrizations(module, "weight")
        if isinstance(module, torch.fx.GraphModule):
            *_, output = module.graph.nodes
            output.args = (next(iter(module.graph.nodes)),)
            module.recompile()
    for _, x in models.tensors(twin):
        if isinstance(x, torch.Tensor) and not nn.parameter.is_lazy(x):
            x.detach().zero_()
    assert looks(source) == before
    assert not any(getattr(module, "log", []) for module in source.modules())
    assert step(source) == loss


def test_an_override_that_passes_its_arguments_on_changes_nothing(place, seed, request):
    dev = place.with_options(**models.options(place, seed))
    # With this setting torch replaces parameters, as it does for some devices, and cuts ties.
    replaces = seed % 8 == 2
    simple = {"leaves": ["linear", "norm"], "ties": ()} if replaces else {}
    plain, overriding = models.model(seed, **simple), models.model(seed, True, **simple)
    if seed % 2:
        step(plain), step(overriding)
    parameters = list(overriding.parameters())
    if replaces:
        overwrite = torch.__future__.set_overwrite_module_params_on_conversion
        overwrite(True), request.addfinalizer(lambda: overwrite(False))
    assert looks(overriding | dev) == looks(plain | dev)
    assert all(a is b for a, b in zip(overriding.parameters(), parameters, strict=True))


def test_the_order_of_a_model_and_its_optimizer_changes_nothing(place, seed):
    dev = place.with_options(**models.options(place, seed, by_path=False, dtypes=WIDE))
    results = []
    for order in ("m o", "o m", "mo", "om", "m mo", "o om", "o o m"):
        net = models.model(seed, seed % 3 == 0, ties=("object", "data", "attribute"))
        net.inner.append(models.Bare())
        parts = {"m": net, "o": models.optimizer(seed, net)}
        step(net, parts["o"])
        own = {k: v.dtype for k, v in models.tensors(parts["o"]) if k.endswith(("total", "scale"))}
        for names in order.split():
            {name: parts[name] for name in names} | dev
        results.append((looks(parts), step(net, parts["o"])))
        assert own.items() <= {k: v.dtype for k, v in models.tensors(parts["o"])}.items()
    assert results[1:] == results[:-1]


def test_a_rule_by_name_gives_one_result_in_any_order_or_is_refused(place, seed):
    rng = random.Random(seed)
    layer = rng.choice(["inner.0", "inner.1", "*.inner", "*.weight", "weight"])
    other = other_float(place)
    by_pattern = [{"dtype": {layer: None, "*": other}}, {"dtype": other, "skip": layer}]
    by_path = {"dtype": lambda path, _: None if "inner" in path else other}
    dev, results = place.with_options(**[*by_pattern, by_path][seed % 3]), []
    for order in ("mo", "om", "m o", "o m", "named o m"):
        net = models.model(seed, leaves=["linear", "norm", "fx"], ties=("attribute",))
        parameters = net.named_parameters() if "named" in order else net.parameters()
        parts = {"m": net, "o": torch.optim.Adam(parameters)}
        step(net, parts["o"])
        if order == "o m":
            before = looks(parts)
            with pytest.raises(md.DeviceError, match="has no name"):
                parts["o"] | dev
            assert looks(parts) == before
            continue
        for names in order.removeprefix("named").split():
            tuple(parts[name] for name in names) | dev
        results.append({k: v for k, v in looks(parts).items() if not isinstance(v, str)})
    assert results[1:] == results[:-1]


def test_the_order_of_a_dicts_keys_changes_nothing(place, seed):
    rng, results = random.Random(seed), []
    options = models.options(place, seed, by_path=False, dtypes=WIDE)
    dev = place.with_options(**options, share=seed % 2 == 0, copy=seed % 3 == 0)
    for _ in range(3):
        net = models.model(seed, seed % 5 == 0, leaves=["linear", "norm"], ties=("object", "data"))
        trainer = models.optimizer(seed, net)
        step(net, trainer)
        parts = [("m", net), ("o", trainer), ("ema", net.state_dict()), ("mean", [net.mean])]
        rng.shuffle(parts)
        results.append(looks(dict(parts) | dev))
    assert results[1:] == results[:-1]


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(3, 1)

    def forward(self, x):
        return self.base(x)


def is_whole(trainer):
    """A move of a layer alone leaves its state behind, with no parking too."""
    return not hasattr(trainer, "is_split")


def is_plain(module):
    """torch's own move would cut a tie that a parked tensor keeps."""
    return type(module) not in models.OVERRIDING and not hasattr(module, "other_mean")


ACTIONS = ["wrap", "add", "delete", "step", "load", "replace", "prune", "norm", "pipe", "cpu"]


def body(seed, net, trainer, saved):
    """Do a few things to a model, and return the layers that were taken out of it."""
    rng, removed = random.Random(seed), []
    for action in rng.choices(ACTIONS, k=4):
        layer = rng.choice([m for m in net.modules() if isinstance(m, models.Layer)])
        if action == "wrap" and layer.inner:
            layer.inner[0] = LoRA(layer.inner[0])
        elif action == "add":
            layer.inner.insert(0, LoRA(nn.Identity()))
        elif action == "delete" and layer.inner:
            removed.append(layer.inner.pop(0))
        elif action == "step" and is_whole(trainer):
            for p in trainer.param_groups[0]["params"]:
                p.grad = torch.ones_like(p)
            trainer.step()
        elif action == "load":
            net.load_state_dict({"weight": torch.ones(3, 3)}, strict=False)
            trainer.load_state_dict(copy.deepcopy(saved))
        elif action == "replace":
            layer.mean = layer.mean + 1
        elif action == "prune" and "weight" in layer._parameters:
            prune.identity(layer, "weight")
        elif action == "norm" and "weight" in layer._parameters:
            nn.utils.parametrizations.weight_norm(layer)
        elif action == "pipe":
            rng.choice([layer, (net, trainer)]) | md.cpu_device()
            trainer.is_split = True
        elif action == "cpu" and all(map(is_plain, net.modules())):
            layer.cpu()
            trainer.is_split = True
    return removed


def test_after_parking_each_tensor_is_where_the_body_would_leave_it(place, seed):
    # A tie across a skipped layer would give its `device` no right value.
    stays, ties = (("inner", "1"), ()) if seed % 5 == 0 else (None, ("attribute",))

    def start():
        net = models.model(seed, seed % 3 == 0, leaves=["linear", "norm", "fx"], ties=ties)
        trainer = models.optimizer(seed, net)
        step(net, trainer)
        saved = copy.deepcopy(trainer.state_dict())
        if seed % 2:
            trainer.state.clear()
        (net, trainer) | place.with_options(skip=lambda path, leaf: path[1:3] == stays)
        net.on_host, net.buffer_device = torch.ones(1), torch.device("cpu")
        return net, trainer, saved

    plain, parked = start(), start()
    expected = body(seed, *plain)
    with md.offloaded(parked[:2]):
        assert md.get_device(parked[0]) == md.cpu_device()
        removed = body(seed, *parked)
    assert places([*parked[:2], removed]) == places([*plain[:2], expected])
    assert parked[0].buffer_device == plain[0].buffer_device


class Sample:
    """It has a picture for the host, and keeps the names of its fields in a set."""

    def __init__(self):
        self.picture, self.boxes, self.names = np.ones((2, 2), "uint8"), torch.ones(3), {"boxes"}

    def to(self, device):
        raise NotImplementedError

    def __call__(self, x):
        assert self.picture.astype("float32").sum() == 4
        return x + sum(getattr(self, name) for name in self.names)


class Finalized:
    def __init__(self, inner):
        self.inner = inner

    def __del__(self):
        pass

    def __call__(self, x):
        return self.inner(x)


class Deaf(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.scales = {"all": torch.ones(3)}

    def to(self, *args, **kwargs):
        return self

    def forward(self, x):
        return super().forward(x) * self.scales["all"]


@dataclasses.dataclass
class Chain:
    steps: list

    def __call__(self, x):
        for part in self.steps:
            x = part(x)
        return x


def with_a_device_in_its_graph():
    graph = torch.fx.Graph()
    scale = graph.call_function(torch.mul, (graph.placeholder("x"), graph.get_attr("weight")))
    ones = graph.call_function(torch.ones, (3,), {"device": torch.device("cpu")})
    graph.output(graph.call_function(torch.add, (scale, ones)))
    return torch.fx.GraphModule({"weight": nn.Parameter(torch.ones(3))}, graph)


def test_an_object_works_after_a_change_of_place_or_the_move_has_said_so(place, seed):
    rng = random.Random(seed)

    def make(depth):
        wrappers = [
            lambda: Chain([make(depth + 1) for _ in range(2)]),
            lambda: Finalized(make(depth + 1)),
            lambda: (lambda held: lambda x: held.part(x))(
                types.SimpleNamespace(part=make(depth + 1))
            ),
        ]
        leaves = [Sample, Deaf, with_a_device_in_its_graph, lambda: nn.Sequential(Deaf())]
        leaves += [lambda: models.model(seed, overrides=True).eval()] * 2
        return rng.choice(leaves + (wrappers * 2 if depth < 2 else []))()

    source, x = Chain([make(0)]), torch.ones(2, 3)
    expected = source(x)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        moved = source | place.with_options(library=None)
    told = [str(w.message) for w in told if w.category is md.DeviceWarning]
    assert all(message.startswith("x.steps[0]") for message in told)
    assert not told or place != md.cpu_device()
    if not told:
        torch.testing.assert_close(moved(x | place).cpu(), expected)


def parked(x):
    with md.offloaded(x):
        pass


def test_no_move_between_two_steps_changes_a_later_step(place, seed):
    def run(moves):
        # A move of the optimizer alone doesn't reach views of its parameters.
        net = models.model(seed, seed % 2, ties=("object", "data", "attribute"))
        net, trainer = (net, models.optimizer(seed, net)) | place
        is_compiled = seed % 20 == 2 and sys.version_info < (3, 15)
        forward = torch.compile(net, backend="aot_eager") if is_compiled else net
        losses = []
        for move in moves:
            move(net, trainer)
            losses.append(step(forward, trainer))
        return losses, {name: seen[:5] for name, seen in looks([net, trainer]).items()}

    cpu, wide = md.cpu_device(), place.with_options(dtype=widest(place))
    choices = [
        lambda net, trainer: (net, trainer) | place,
        lambda net, trainer: (net, trainer) | cpu | place,
        lambda net, trainer: (trainer | cpu, net | cpu, trainer | place, net | place),
        lambda net, trainer: net | wide | place.with_options(dtype="float32"),
        lambda net, trainer: parked(net),
        lambda net, trainer: parked(trainer),
        lambda net, trainer: parked((trainer, net)),
        lambda net, trainer: cpu((net, trainer), copy=True, dtype="bfloat16"),
    ]
    assert run(random.Random(seed).choices(choices, k=4)) == run([lambda *_: None] * 4)
