"""torchao, bitsandbytes, HQQ and Quanto."""

import pytest
from support import need
from support.twins import WAYS, Way, agree, fresh, moved, plain

import mldevices as md

torch = need("torch")
nn = torch.nn
CAST, DEVICE, HALF = WAYS["cast"], WAYS["device"], Way("cpu", torch.bfloat16)
X = torch.linspace(-1, 1, 128).reshape(2, 64)
BRAIN = md.cpu_device(dtype="bfloat16")


def net():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


@pytest.mark.parametrize("way", [HALF, DEVICE], ids=str)
def test_torchao(way):
    quantization = need("torchao.quantization")

    def make():
        quantization.quantize_(model := net(), quantization.Int8WeightOnlyConfig())
        return model

    agree(make, lambda model: (model(way(X)), type(model[0].weight)), way)


def bnb(layer, quantized):
    options = {} if layer == "Linear4bit" else {"has_fp16_weights": False}
    model = nn.Sequential(getattr(need("bitsandbytes").nn, layer)(64, 64, **options))
    return model.to("cpu") if quantized else model


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("layer", ["Linear4bit", "Linear8bitLt"])
def test_bitsandbytes_is_cast(layer, quantized):
    def use(model):
        return model(HALF(X)), type(model[0].weight), model[0].weight.dtype

    agree(lambda: bnb(layer, quantized), use, HALF)


@pytest.mark.usefixtures("like_cuda")
@pytest.mark.parametrize("quantized", [False, True])
def test_eight_bit_weights_compute_on_a_device(quantized):
    """Once they are quantized, their own `to` leaves a copy behind on such a device."""
    got = moved(lambda: bnb("Linear8bitLt", quantized), DEVICE.dev)(DEVICE(X))
    expected = fresh(lambda: bnb("Linear8bitLt", True))(X)
    torch.testing.assert_close(got.cpu(), expected, atol=1e-4, rtol=0)  # The kernels differ.


@pytest.mark.usefixtures("like_cuda")
def test_four_bit_weights_go_and_come_back():
    """Their kernels don't run on the second device."""

    def use(model):
        there = plain(dict(model.state_dict())), type(model[0].weight)
        return there, model.to("cpu")(X)

    agree(lambda: bnb("Linear4bit", True), use, DEVICE)


def test_a_bare_four_bit_weight_takes_its_scales_along():
    (layer,) = bnb("Linear4bit", True)
    weight = layer.weight | DEVICE.dev.with_options(dtype="bfloat16")
    scales = layer.weight.quant_state.absmax
    assert type(weight) is type(layer.weight)
    assert (scales.is_cpu, layer.bias.is_cpu) == (True, True)
    assert str(plain(weight.quant_state.absmax)) == str(plain(DEVICE(scales)))


def test_hqq_moves_whole_in_a_model_and_is_told_of_alone():
    hqq = need("hqq.core.quantize")

    def make():
        config = hqq.BaseQuantizeConfig(nbits=8, group_size=8)
        return hqq.HQQLinear(nn.Linear(16, 8), config, compute_dtype=torch.float32, device="cpu")

    x = torch.rand(2, 16)
    expected, model = fresh(make)(x), moved(lambda: nn.Sequential(make()), DEVICE.dev)
    torch.testing.assert_close(model(DEVICE(x)).cpu(), expected)
    with pytest.warns(md.DeviceWarning, match="HQQLinear.* stays on cpu"):
        alone = moved(make, DEVICE.dev)
    torch.testing.assert_close(alone(x), expected)


@pytest.mark.parametrize("together", [False, True])
def test_an_8_bit_optimizer_trains_on_after_a_cast(together):
    def step():
        optimizer.zero_grad()
        loss = model(torch.ones(2, 128, dtype=model.weight.dtype)).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    model = fresh(lambda: nn.Linear(128, 64))
    optimizer = need("bitsandbytes").optim.Adam8bit(model.parameters(), 1e-4)
    first = step()
    before = [
        x.dtype for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ]
    (model, optimizer) | BRAIN if together else (model | BRAIN, optimizer | BRAIN)
    assert [
        x.dtype for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ] == before
    assert [step() for _ in range(5)][-1] < first


def test_quanto(way):
    quanto = need("optimum.quanto")

    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
        quanto.quantize(model, weights=quanto.qint8)
        quanto.freeze(model)
        return model

    if way.dtype:  # Its own `to` refuses a cast too.
        model, x = make(), torch.rand(2, 8)
        before = model(x)
        with pytest.raises(md.DeviceError, match="dtype"):
            model | way.dev
        assert torch.equal(model(x), before)
    else:
        agree(make, lambda model: model[0].weight.dequantize(), way)
