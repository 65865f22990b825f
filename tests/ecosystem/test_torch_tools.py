"""Lightning, torchmetrics, sharded training, compiled programs and quantized weights."""

import io

import pytest
from support import need
from support.twins import WAYS, Way, agree, fresh, moved, plain, trained

import mldevices as md

torch = need("torch")
nn = torch.nn
CAST, DEVICE, HALF = WAYS["cast"], WAYS["device"], Way("cpu", torch.bfloat16)
X = torch.linspace(-1, 1, 128).reshape(2, 64)


def net():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("nested", [False, True])
def test_lightning(way, nested, weights):
    class Lit(need("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net() if weights else nn.Identity()

        def forward(self, x):
            return self.net(x) + torch.ones((), device=self.device, dtype=self.dtype)

    def use(model):
        lit = model[0] if nested else model
        return trained(model, model(way(X).requires_grad_()).sum()), lit.device, lit.dtype

    def own(model):
        way(model[0] if nested else model)
        return model

    agree(lambda: nn.Sequential(Lit()) if nested else Lit(), use, way, own)


@pytest.mark.parametrize("name", ["MeanMetric", "CatMetric", "MaxMetric"])
@pytest.mark.parametrize("nested", [False, True])
def test_torchmetrics(way, name, nested):
    def make():
        metric = getattr(need("torchmetrics"), name)()
        metric.update(X[0])
        return nn.ModuleList([metric]) if nested else metric

    def use(holder):
        metric = holder[0] if nested else holder
        metric.update(way(X[1]))
        first = metric.compute()
        metric.reset()
        return type(metric), first, metric(way(X[0])), metric.device, metric.dtype

    agree(make, use, way)


@pytest.fixture(scope="module")
def group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("used", [False, True])
def test_fsdp2(used):
    fully_shard = need("torch.distributed.fsdp").fully_shard
    mesh = need("torch.distributed.device_mesh").init_device_mesh("cpu", (1,))

    def make():
        model = net()
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        if used:
            model(X).sum().backward()
        return model

    def use(model):
        state = {key: value.full_tensor() for key, value in model.state_dict().items()}
        if used:  # After its first pass, FSDP2 keeps to its first dtype, with `to` as well.
            return state, [p.grad.full_tensor() for p in model.parameters()]
        (loss := model(CAST(X)).sum()).backward()
        return state, loss, [p.grad.full_tensor() for p in model.parameters()]

    agree(make, use, CAST)


@pytest.mark.usefixtures("group")
def test_ddp_runs(way):
    agree(lambda: nn.parallel.DistributedDataParallel(net()), lambda model: model(way(X)), way)


class WithTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.table, self.gains = net(), torch.eye(64), [torch.ones(2), torch.ones(2) * 2]

    def forward(self, x):
        return self.net(x @ self.table) * self.gains[1]


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


SCRIPTS = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, X),
    "loaded": lambda model: reloaded(torch.jit.script(model)),
}


@pytest.mark.usefixtures("like_cuda")
@pytest.mark.parametrize("how", SCRIPTS)
def test_torchscript(way, how):
    agree(lambda: SCRIPTS[how](net()), lambda model: trained(model, model(way(X)).sum()), way)


@pytest.mark.parametrize("how", ["script", "loaded"])
def test_torchscript_with_plain_tensors(way, how):
    model = moved(lambda: SCRIPTS[how](WithTables()), way.dev)
    torch.testing.assert_close(model(way(X)).cpu().float(), fresh(WithTables)(X))


def test_a_trace_with_constants_is_refused():
    model = SCRIPTS["trace"](fresh(WithTables))
    with pytest.raises(md.DeviceError, match="constant in its graph"):
        model | DEVICE.dev
    assert torch.equal(model(X), fresh(WithTables)(X))


def test_an_exported_program():
    def make():
        return torch.export.export(WithTables(), (X,))

    def own(program):
        return need("torch.export.passes").move_to_device_pass(program, DEVICE.device)

    agree(make, lambda program: program.module()(DEVICE(X)), DEVICE, own)
    program = fresh(make)
    assert md.get_device(program | DEVICE.dev) == DEVICE.dev
    with pytest.raises(md.DeviceError, match="export it again"):
        program | CAST.dev
    assert torch.equal(program.module()(X), fresh(WithTables)(X))


def test_the_module_of_an_exported_program(way):
    agree(lambda: torch.export.export(net(), (X,)).module(), lambda model: model(way(X)), way)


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
