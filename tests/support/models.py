"""Random models and optimizers, with what users put in theirs, and all that can be seen of them."""

import os
import random
import zlib

import mldevices as md
from support import need, other_float, script

torch = need("torch")
nn = torch.nn
# Set TEST_SEEDS for a longer search. Such a one found the last three to matter.
SEEDS = sorted({*range(int(os.environ.get("TEST_SEEDS", "40"))), 129, 446, 691})


def trained():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    for p in model.parameters():
        p.data.fill_(0.5)
        p.grad = torch.ones_like(p)
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    return model, optimizer


class Layer(nn.Module):
    def __init__(self, rng, children):
        super().__init__()
        self.weight, self.inner = nn.Parameter(torch.rand(3, 3) / 3), nn.ModuleList(children)
        self.device, self.dtype = rng.choice([torch.device("cpu"), "cpu"]), torch.float32
        self.register_buffer("count", torch.tensor([2049]))
        self.register_buffer("mean", torch.rand(3))
        extras = {
            "index": torch.tensor([2049, 3]),
            "mask": torch.tensor([True, False]),
            "table": torch.rand(3),
            "kept": torch.rand(3),
            "free": torch.rand(3, requires_grad=True),
            "tables": {"a": torch.rand(2), "n": torch.tensor([4097])},
            "log": [],
        }
        for name, value in extras.items():
            if rng.random() < 0.5:
                setattr(self, name, value)

    def forward(self, x):
        x = x @ self.weight + self.mean + torch.ones(1, device=self.device, dtype=self.dtype)
        for child in self.inner:
            if not isinstance(child, nn.modules.lazy.LazyModuleMixin):
                x = child(x)
        return x.tanh() + getattr(self, "table", 0)

    def convert_own(self, convert):
        for name, value in [*vars(self).items(), *self.named_buffers(recurse=False)]:
            if isinstance(value, torch.Tensor):
                setattr(self, name, convert(value))
        if hasattr(self, "tables"):
            self.tables = {key: convert(value) for key, value in self.tables.items()}


md.register_fields(Layer, keep_dtype="kept")


class Bare(nn.Module):
    """All its tensors are parameters, so its optimizer's move leaves only `device` to do."""

    def __init__(self):
        super().__init__()
        self.gain, self.device = nn.Parameter(torch.ones(3)), torch.device("cpu")

    def forward(self, x):
        return x * self.gain * torch.ones(1, device=self.device, dtype=x.dtype)


class ToSuper(Layer):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


class ToOwnFirst(Layer):
    def to(self, *args, **kwargs):
        self.convert_own(lambda x: x.to(*args, **kwargs))
        return super().to(*args, **kwargs)


class ToOwnLast(Layer):
    def to(self, device=None, dtype=None):
        super().to(device, dtype)
        self.convert_own(lambda x: x.to(device=device, dtype=dtype))
        return self


class ToChildren(Layer):
    def to(self, *args, **kwargs):
        for child in self.inner:
            child.to(*args, **kwargs)
        return super().to(*args, **kwargs)


class ApplySuper(Layer):
    def _apply(self, fn, recurse=True):
        return super()._apply(fn, recurse)


class ApplyOwn(Layer):
    def _apply(self, fn, recurse=True):
        self.convert_own(fn)
        return super()._apply(fn, recurse)


class Both(ToOwnFirst, ApplyOwn):
    pass


OVERRIDING = [ToSuper, ToOwnFirst, ToOwnLast, ToChildren, ApplySuper, ApplyOwn, Both]


LEAVES = {
    "linear": lambda: nn.Linear(3, 3),
    "norm": lambda: nn.BatchNorm1d(3),
    "lazy": lambda: nn.LazyBatchNorm1d(),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.Tanh())),
    "scripted": lambda: script(nn.Linear(3, 3)),
}
TIES = ("object", "data", "buffer", "attribute", "view")


def model(seed, overrides=False, leaves=tuple(LEAVES), ties=TIES):
    """The same seed gives the same tensors, with `overrides` or without."""
    rng, classes, layers = random.Random(seed), random.Random(seed + 1), []
    torch.manual_seed(seed)

    def make(depth):
        if depth and (depth == 3 or rng.random() < 0.4):
            return LEAVES[rng.choice(leaves)]()
        children = [make(depth + 1) for _ in range(rng.randint(0, 2) if depth else 2)]
        cls = classes.choice([Layer] * 4 + OVERRIDING) if overrides else Layer
        layers.append(cls(rng, children))
        return layers[-1]

    root = make(0)
    for tie in rng.sample(ties, min(len(ties), rng.randint(0, 2))):
        first, second = rng.choice(layers), rng.choice(layers)
        if tie == "object" and not any(hasattr(layer, "turned") for layer in layers):
            second.weight = first.weight
        elif tie == "data" and not any(hasattr(layer, "turned") for layer in layers):
            second.weight.data = first.weight.data
        elif tie == "buffer":
            second.mean = first.weight.data[1]
        elif tie == "attribute":
            second.other_count, second.other_mean = first.count, first.mean
        elif tie == "view":
            second.turned = first.weight.t()
    return root


# It must be able to go to each of the devices.
_OWN_DTYPE = torch.float16 if torch.backends.mps.is_available() else torch.float64


class Mixed(torch.optim.Optimizer):
    """Its momentum has its parameter's dtype. Its other state has dtypes of its own."""

    def __init__(self, parameters, quantized):
        super().__init__(parameters, {"quantized": quantized})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is None:
                continue
            state = self.state[p]
            if not state and self.defaults["quantized"]:
                state["codes"] = torch.zeros_like(p, dtype=torch.uint8)
                state["scale"] = torch.full((2,), 0.1, device=p.device)
            elif not state:
                state["momentum"] = torch.zeros_like(p)
                state["total"] = torch.full((2,), 0.1, dtype=_OWN_DTYPE, device=p.device)
            p.sub_(state["momentum"].lerp_(p.grad, 0.5) if "momentum" in state else p.grad)


def optimizer(seed, net):
    parameters = [p for p in net.parameters() if not nn.parameter.is_lazy(p)]
    return [
        lambda: torch.optim.Adam(parameters),
        lambda: torch.optim.SGD(parameters, momentum=0.5),
        lambda: Mixed(parameters, quantized=False),
        lambda: Mixed(parameters, quantized=True),
    ][seed % 4]()


def step(net, trainer=None):
    net.zero_grad()
    x = torch.linspace(0, 1, 12).view(4, 3).to(net.weight.device, net.weight.dtype)
    loss = net(x).square().sum()
    loss.backward()
    if trainer:
        trainer.step()
    return loss.item()


def options(place, seed, by_path=True, dtypes=(None, "float16", "bfloat16", "float64")):
    """Return the options of a move to `place`. Their functions go by the path alone."""
    rng, other = random.Random(seed), other_float(place)
    dtype = rng.choice([other if name == "float64" else name for name in dtypes])

    def chance(path):
        return zlib.crc32(repr((seed, *map(str, path))).encode()) % 3

    chosen = [
        {"dtype": dtype},
        {"dtype": dtype, "skip": lambda path, leaf: chance(path) == 0},
        {"dtype": lambda path, leaf: (None, dtype, other)[chance(path)]},
    ]
    return rng.choice(chosen) if by_path else chosen[0]


def tensors(x, name=""):
    """Yield each tensor and each device attribute, with its name, by every path."""
    if isinstance(x, torch.Tensor):
        yield name, x
        if x.is_leaf and x.grad is not None:
            yield f"{name}.grad", x.grad
    elif isinstance(x, nn.Module):
        own = {k: v for k, v in vars(x).items() if not k.startswith("_")}
        for store in (x._parameters, x._buffers, x._modules):
            own.update(store.items())
        yield from tensors(own, name)
    elif isinstance(x, torch.optim.Optimizer):
        yield from tensors([x.state.get(p) for p in x.param_groups[0]["params"]], name)
    elif isinstance(x, dict):
        for key in sorted(x):
            yield from tensors(x[key], f"{name}.{key}")
    elif isinstance(x, list | tuple):
        yield from tensors(dict(enumerate(x)), name)
    elif name.endswith((".device", ".dtype")):
        yield name, x


def looks(x):
    """Return, by name, each tensor's form and values, and the first name of its memory."""
    seen, objects, memories = {}, {}, {}
    for name, t in list(tensors(x)):
        if not isinstance(t, torch.Tensor):
            seen[name] = str(t)
        elif nn.parameter.is_lazy(t):
            seen[name] = type(t), t.device, t.dtype
        else:
            same = objects.setdefault(id(t), (name, t))[0]
            memory = memories.setdefault(t.untyped_storage().data_ptr(), name)
            values = str(t.detach().cpu().tolist())
            seen[name] = t.device, t.dtype, t.requires_grad, t.is_leaf, values, same, memory
    return seen


def places(x):
    return {name: str(getattr(t, "device", t)) for name, t in tensors(x)}
