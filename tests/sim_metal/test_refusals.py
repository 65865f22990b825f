"""What a Mac refuses and the CPU allows, and what it allows though CUDA does not."""

import re
import warnings

import numpy as np
import pytest
import torch
from support import need
from torch import nn
from torch.nn import functional

from mldevices.sim.metal import texts


def rand(device, *shape, dtype=torch.float32):
    return torch.rand(shape).to(dtype).to(device)


def attend(x, dropout):
    return functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)


def encode_with_padding(d):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).to(d).eval()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        encoder(rand(d, 1, 2, 4), src_key_padding_mask=torch.tensor([[False, True]], device=d))


@torch.library.custom_op("tests::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


FLOAT8, COMPLEX = torch.float8_e5m2, torch.complex64
# By a name in `texts`: the class of the error, and calls that give it.
REFUSED = {
    "MAKES_FLOAT64": (
        TypeError,
        lambda d: torch.tensor(np.ones(2), device=d),
        lambda d: torch.zeros(2, dtype=torch.complex128, device=d),
        lambda d: rand(d, 2).double(),
        lambda d: rand(d, 2).sum(dtype=torch.float64),
        lambda d: nn.Linear(1, 1).double().to(d),
    ),
    "GIVEN_FLOAT64": (
        TypeError,
        lambda d: rand(d, 2).to("cpu", torch.float64),
        lambda d: torch.zeros(2, dtype=torch.float64).copy_(rand(d, 2)),
        lambda d: rand(d, 2).view(torch.float64).gt(1),
    ),
    "GIVEN_FLOAT8": (
        TypeError,
        lambda d: rand(d, 2).to(FLOAT8),
        lambda d: rand(d, 2, dtype=FLOAT8).float(),
        lambda d: torch.cat([rand(d, 2, dtype=FLOAT8)] * 2),
    ),
    "DIMENSIONS": (RuntimeError, lambda d: rand(d, *[1] * 17)),
    "NO_KERNEL": (
        NotImplementedError,
        lambda d: torch.special.ndtri(rand(d, 2)),
        lambda d: twice(rand(d, 2)),
        encode_with_padding,
    ),
    "HOST_IN_A_GRAPH": (RuntimeError, lambda d: nn.Embedding(2, 2).to(d)(torch.tensor([1]))),
    "HOST_IN_A_KERNEL": (RuntimeError, lambda d: torch.cat([rand(d, 2), torch.ones(2)])),
    "HOST_IN_LINEAR": (
        RuntimeError,
        lambda d: nn.Linear(2, 2).to(d)(torch.ones(2)),
        lambda d: nn.Linear(2, 2)(rand(d, 2)),
    ),
    "HOST_INPUT_OF_CONVOLUTION": (
        RuntimeError,
        lambda d: nn.Conv2d(1, 1, 1).to(d)(torch.ones(1, 1, 2, 2)),
    ),
    "HOST_WEIGHT_OF_CONVOLUTION": (RuntimeError, lambda d: nn.Conv2d(1, 1, 1)(rand(d, 1, 1, 2, 2))),
    "HOST_IN_ELEMENTWISE": (
        RuntimeError,
        lambda d: rand(d, 2) + torch.ones(2),
        lambda d: torch.zeros(()).add_(rand(d)),
    ),
    "HOST_INDEXED": (RuntimeError, lambda d: torch.ones(2)[torch.tensor([0], device=d)]),
    "HOST_GENERATOR": (
        RuntimeError,
        lambda d: torch.rand(2, device=d, generator=torch.Generator()),
    ),
    "HOST_GENERATOR_OF_RANDPERM": (
        RuntimeError,
        lambda d: torch.randperm(2, device=d, generator=torch.Generator()),
    ),
    "POOL_OF_TWO_MINDS": (
        RuntimeError,
        lambda d: functional.adaptive_max_pool2d(rand(d, 1, 4, 4), (2, 8)),
    ),
    "POOL_DOWN": (
        RuntimeError,
        lambda d: functional.adaptive_avg_pool1d(rand(d, 1, 4), 3),
        lambda d: functional.interpolate(rand(d, 1, 1, 5, 5), 2, mode="area"),
    ),
    "POOL_UP": (RuntimeError, lambda d: functional.adaptive_avg_pool2d(rand(d, 1, 2, 2), 3)),
    "CONVOLUTION_OF_INTEGERS": (
        RuntimeError,
        lambda d: functional.conv2d(*[rand(d, 1, 1, 2, 2, dtype=torch.int64)] * 2),
    ),
    "CONVOLUTION_OF_HALVES": (
        RuntimeError,
        lambda d: functional.conv_transpose3d(*[rand(d, 1, 1, 2, 2, 2, dtype=torch.half)] * 2),
    ),
    "LINEAR_OF_INTEGERS": (
        RuntimeError,
        lambda d: functional.linear(*[rand(d, 2, 2, dtype=torch.int64)] * 2),
    ),
    "LSTM_WITH_PROJECTIONS": (
        RuntimeError,
        lambda d: nn.LSTM(2, 2, proj_size=1).to(d)(rand(d, 1, 1, 2)),
    ),
    "ATTENTION_WITH_DROPOUT": (NotImplementedError, lambda d: attend(rand(d, 1, 1, 2, 2), 0.1)),
    "FFT_DIMENSIONS": (RuntimeError, lambda d: torch.fft.fftn(rand(d, *[2] * 5))),
    "COMPLEX_CHOLESKY_INVERSE": (
        RuntimeError,
        lambda d: torch.cholesky_inverse(torch.eye(2, dtype=COMPLEX, device=d)),
    ),
    "COMPLEX_LU": (RuntimeError, lambda d: torch.linalg.lu_factor(rand(d, 2, 2, dtype=COMPLEX))),
    "COMPLEX_QR": (RuntimeError, lambda d: torch.linalg.qr(rand(d, 2, 2, dtype=COMPLEX))),
    "COMPLEX_TRIANGULAR": (
        RuntimeError,
        lambda d: torch.linalg.solve_triangular(*[rand(d, 2, 2, dtype=COMPLEX)] * 2, upper=True),
    ),
}
CASES = [(name, i) for name, entry in REFUSED.items() for i in range(1, len(entry))]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("name", "index"), CASES)
def test_refused_in_torchs_words_though_the_cpu_allows_it(name, index):
    text, cls, call = getattr(texts, name), REFUSED[name][0], REFUSED[name][index]
    call("cpu")
    if not texts.is_in(torch.__version__, text):
        call("mps")
        return
    with pytest.raises(cls) as caught:
        call("mps")
    assert caught.type is cls
    assert re.fullmatch(".+".join(map(re.escape, text.split("{}"))), str(caught.value))


def test_an_error_ends_at_the_users_line_and_names_the_argument():
    with pytest.raises(RuntimeError) as caught:
        torch.ones(2, device="mps") * torch.ones(2)
    assert caught.traceback[-1].name.startswith("test_an_error")
    assert caught.value.__notes__ == ["In mul, other is on cpu and others are on mps:0."]


ALLOWED = {
    "a host scalar, of float64 too": lambda x: x.clamp(max=torch.tensor(0.5)) * np.float64(2),
    "float64 that the host casts": lambda x: x.clone().copy_(torch.ones(4, dtype=torch.float64)),
    "a host index": lambda x: x[torch.tensor([0])],
    "a product of integers": lambda x: (9 * x).long() @ (9 * x).long(),
    "counts with integer weights": lambda x: x.long()[0].bincount((9 * x).long()[0]).long(),
    "a pool that divides": lambda x: functional.adaptive_avg_pool2d(x[None], (2, 1)),
    "a special function of halves": lambda x: torch.special.erfcx(x if x.is_cpu else x.half()),
    "distances of halves": lambda x: torch.cdist(*[x if x.is_cpu else x.half()] * 2),
    "dropout in attention that trains": lambda x: attend(x.requires_grad_()[None], 1e-9),
    "float8 that is only held": lambda x: x.cpu().to(FLOAT8).to(x.device).clone().view(torch.uint8),
    "a sparse product": lambda x: torch.sparse.mm(x.to_sparse(), x),
}


@pytest.mark.parametrize("name", ALLOWED)
def test_allowed(name):
    x = torch.linspace(0, 1, 16).view(4, 4)
    got = ALLOWED[name](x.to("mps"))
    assert got.device == torch.device("mps:0")
    torch.testing.assert_close(got.cpu(), ALLOWED[name](x), atol=0.01, rtol=0, check_dtype=False)


def test_a_softmax_cannot_widen():
    with pytest.raises(RuntimeError, match=texts.SOFTMAX_TO_FLOAT):
        torch._softmax(rand("mps", 2, dtype=torch.half), 0, True)


def test_autocast_has_metals_policy():
    x = rand("mps", 2, 2)
    with torch.autocast("mps"):
        assert ((x @ x).dtype, x.half().exp().dtype) == (torch.float16, torch.float32)
        functional.binary_cross_entropy(x, x)  # CUDA bans this.
    with torch.autocast("mps", torch.bfloat16):
        assert nn.Linear(2, 2).to("mps")(x).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fused", [False, True])
def test_a_language_model_trains_as_on_the_cpu(fused):
    hf, results = need("transformers"), []
    config = hf.LlamaConfig(
        vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    for device in ("cpu", "mps"):
        torch.manual_seed(0)
        model, ids = hf.LlamaForCausalLM(config).to(device), torch.arange(8, device=device)[None]
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(device)
        for _ in range(2):
            scaler.scale(loss := model(ids, labels=ids).loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        results.append([loss, model.generate(ids, max_new_tokens=2, do_sample=False)])
    torch.testing.assert_close(*results, check_device=False)


def test_a_compiled_model_trains():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(2, 1)).to("mps")
    x = rand("mps", 3, 1, 2, 2)
    grads = [
        torch.autograd.grad(forward(x).square().sum(), list(model.parameters()))
        for forward in (model, torch.compile(model, fullgraph=True))
    ]
    torch.testing.assert_close(*grads)
