"""Lightning, torchmetrics, skorch, Opacus and Keras."""

import numpy as np
import pytest
from support import need
from support.twins import WAYS, agree, fresh, moved, trained

import mldevices as md

torch = need("torch")
nn = torch.nn
X = torch.linspace(-1, 1, 128).reshape(2, 64)
DEVICE, BRAIN = WAYS["device"], md.cpu_device(dtype="bfloat16")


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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_metrics_sums_are_never_cast_to_16_bits(dtype):
    model = nn.ModuleDict({"net": nn.Linear(1, 1), "mean": need("torchmetrics").MeanMetric()})
    model | md.cpu_device(dtype=dtype)
    for _ in range(2):
        for value in [1.0] * 2500 + [3.0] * 2500:
            model["mean"].update(torch.tensor(value, dtype=model["net"].weight.dtype))
        assert model["mean"].compute().item() == 2
        model["mean"].reset()
    assert model["net"].weight.dtype == getattr(torch, dtype)


def test_a_fitted_skorch_net_moves_with_its_device():
    x, y = np.random.default_rng(0).random((20, 2), "float32"), np.arange(20) % 2

    def make():
        module = nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1))
        return need("skorch").NeuralNetClassifier(module, max_epochs=1, verbose=0).fit(x, y)

    net = moved(make, DEVICE.dev)
    assert (net.device, md.get_device(net.module_)) == ("sim:0", DEVICE.dev)
    np.testing.assert_allclose(net.predict_proba(x), fresh(make).predict_proba(x), rtol=1e-6)
    assert net.partial_fit(x, y).classes_.tolist() == [0, 1]


def test_opacus(way):
    opacus = need("opacus")

    def make():
        module = opacus.GradSampleModule(torch.nn.Linear(2, 3))
        sgd = torch.optim.SGD(module.parameters(), 0.1)
        private = opacus.optimizers.DPOptimizer(
            sgd, noise_multiplier=0, max_grad_norm=1, expected_batch_size=4
        )
        return module, private

    def use(pair):
        module, optimizer = pair
        module(way(torch.rand(4, 2))).square().sum().backward()
        optimizer.step()
        return [(p, p.grad_sample) for p in module.parameters()]

    agree(make, use, way, own=lambda pair: (way(pair[0]), pair[1]))


def test_keras(way, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = need("keras")

    def make():
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input((2,)), *layers])

    def use(model):
        with keras.device(way.device):
            loss = model(way(torch.rand(3, 2)), training=True).square().sum()
        loss.backward()
        return loss, [(w.value, w.value.grad) for w in model.weights], model.get_weights()

    agree(make, use, way)
