"""What CUDA refuses and the CPU allows, and the reverse."""

import pytest
import torch
from support import script
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader


def rand(device, *shape, dtype=torch.float32):
    return torch.rand(shape, device=device).to(dtype)


def deterministically(function):
    torch.use_deterministic_algorithms(True)
    try:
        return function()
    finally:
        torch.use_deterministic_algorithms(False)


def pooled_backward(d):
    functional.adaptive_avg_pool2d(rand(d, 1, 4, 4).requires_grad_(), 3).sum().backward()


ZERO, HALF = torch.tensor(0), torch.tensor(0.5)
REFUSED = {
    "clamp": lambda d: rand(d, 2).clamp(max=HALF),
    "gather": lambda d: rand(d, 2).gather(0, ZERO),
    "index_select": lambda d: rand(d, 2).index_select(0, ZERO),
    "nll_loss": lambda d: functional.nll_loss(rand(d, 2), ZERO),
    "equal": lambda d: rand(d).equal(HALF),
    "searchsorted": lambda d: torch.searchsorted(rand(d, 1), HALF),
    "its generator on the host": lambda d: torch.rand(1, generator=torch.Generator(d)),
    "its generator in a loader": lambda d: list(DataLoader([1], generator=torch.Generator(d))),
    "a host generator's state": lambda d: torch.Generator(d).set_state(torch.get_rng_state()),
    "its state on the host": lambda d: torch.Generator().set_state(torch.Generator(d).get_state()),
    "histogram": lambda d: torch.histogram(rand(d, 2), 2),
    "pooling of integers": lambda d: functional.avg_pool2d(rand(d, 1, 2, 2, dtype=torch.int64), 2),
    "layer_norm": lambda d: nn.LayerNorm(2, device=d)(rand(d, 2, dtype=torch.bfloat16)),
    "a nondeterministic backward": lambda d: deterministically(lambda: pooled_backward(d)),
    "a nondeterministic median": lambda d: deterministically(lambda: rand(d, 3).median(0)),
    "a host mask in attention": lambda d: functional.scaled_dot_product_attention(
        *[rand(d, 1, 1, 2, 2)] * 3, torch.ones(2, 2, dtype=torch.bool)
    ),
}
ALLOWED = {
    "arithmetic": lambda x: torch.maximum(HALF * x - HALF, HALF),
    "where": lambda x: torch.where(x > 0.5, x, HALF),
    "masked_fill": lambda x: x.masked_fill(x > 0.5, HALF),
    "bernoulli_": lambda x: x.clone().bernoulli_(torch.ones(x.shape)),
    "a float16 FFT": lambda x: torch.fft.irfft(torch.fft.rfft(x if x.is_cpu else x.half())),
    "avg_pool3d": lambda x: functional.avg_pool3d(x if x.is_cpu else x.bfloat16(), 2),
    "a deterministic median": lambda x: deterministically(x.median),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_though_the_cpu_allows_it(name, sim):
    REFUSED[name]("cpu")
    with pytest.raises(RuntimeError, match=f"{sim.type}|RNG state|state size"):
        REFUSED[name](sim)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", ALLOWED)
def test_allowed(name, sim):
    x = torch.linspace(0, 1, 16).view(1, 2, 2, 4)
    got = ALLOWED[name](x.to(sim))
    assert got.device == sim
    torch.testing.assert_close(got.cpu().float(), ALLOWED[name](x), atol=0.01, rtol=0)


def test_a_lazy_layers_state_loads(sim):
    source = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).to(sim)
    for move in (lambda m: m.to(sim), sim):
        lazy = move(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
        lazy.load_state_dict(source.state_dict())
        x = rand(sim, 4, 2)
        assert lazy(x).equal(source(x))


@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_attention_with_masks_and_groups(sim, dropout):
    def results(device):
        torch.manual_seed(0)
        q, k, v = (torch.rand(2, n, 5, 4).to(device).requires_grad_() for n in (4, 2, 2))
        for options in ({"is_causal": True}, {"attn_mask": (torch.rand(5, 5) > 0.3).to(device)}):
            y = functional.scaled_dot_product_attention(
                q, k, v, dropout_p=dropout, enable_gqa=True, **options
            )
            yield [x.cpu() for x in (y, *torch.autograd.grad(y.square().sum(), (q, k, v)))]

    # Dropout draws between the two masks, and not from the same generator on every device.
    count = 1 if dropout else 2
    torch.testing.assert_close([*results(sim)][:count], [*results("cpu")][:count])


def test_a_traced_convolution_follows_its_input(sim):
    model = nn.Conv2d(1, 1, 1).to(sim)
    traced, x = script(model, rand(sim, 1, 1, 2, 2)), rand(sim, 1, 1, 2, 2)
    assert traced(x).equal(model(x)) and traced(x).requires_grad


def test_events(sim):
    start, end = (torch.Event(sim, enable_timing=True) for _ in range(2))
    start.record(), rand(sim, 100), end.record(), end.synchronize()
    assert 0 < start.elapsed_time(end) < 60_000 and isinstance(start, torch.Event)
