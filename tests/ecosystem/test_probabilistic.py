"""GPyTorch, BoTorch, Pyro and normalizing flows."""

from support import need
from support.twins import WAYS, agree, assert_close, fresh, moved, plain, trained

torch = need("torch")


def test_gpytorch(way):
    gpytorch = need("gpytorch")

    class Process(gpytorch.models.ExactGP):
        def __init__(self):
            x = torch.linspace(0, 1, 5)
            super().__init__(x, x.sin(), gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x[:, 0] * 0, self.kernel(x))

    def use(model):
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        result = trained(model, likelihood(model(*model.train_inputs), model.train_targets))
        return result, model.eval()(way(torch.tensor([0.3]))).mean

    agree(Process, use, way)


def test_a_gaussian_process_that_has_predicted():
    """Its caches follow too, where its own `to` leaves them behind."""
    gpytorch, x = need("gpytorch"), torch.linspace(0, 1, 5)

    class Process(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x[:, 0] * 0, self.kernel(x))

    model = Process(x, x.sin(), gpytorch.likelihoods.GaussianLikelihood())
    model.kernel = gpytorch.kernels.RBFKernel()
    before = model.eval()(x[:2] + 0.1).mean
    after = (model | WAYS["cast"].dev)(x[:2].double() + 0.1).mean
    torch.testing.assert_close(after.float(), before)


def test_pyro(way):
    pyro = need("pyro")

    def make():
        pyro.clear_param_store()
        module = pyro.nn.PyroModule[torch.nn.Linear](2, 1)
        module.noise = pyro.nn.PyroParam(torch.ones(1), pyro.distributions.constraints.positive)
        return module

    def use(module):
        x = way(torch.rand(3, 2))
        return trained(module, pyro.distributions.Normal(module(x), module.noise).log_prob(x).sum())

    agree(make, use, way)


def test_botorch(way):
    botorch = need("botorch")

    def make():
        x = torch.rand(5, 2)
        scaling = botorch.models.transforms.Normalize(2)
        model = botorch.models.SingleTaskGP(x, x.sum(1, keepdim=True), input_transform=scaling)
        return botorch.acquisition.UpperConfidenceBound(model.eval(), 0.2)

    def use(acquisition):
        x = way(torch.rand(3, 1, 2)).requires_grad_()
        value = acquisition(x)
        return value, torch.autograd.grad(value.sum(), x)

    agree(make, use, way)
    # `train` brings back the unscaled inputs, which its own `.to` leaves behind.
    (inputs,) = moved(make, way.dev).model.train().train_inputs
    assert_close(plain(inputs), plain(way(fresh(make).model.train().train_inputs[0])))


def test_zuko(way):
    def use(flow):
        return trained(flow, flow(way(torch.rand(2))).log_prob(way(torch.rand(4, 3))).sum())

    agree(lambda: need("zuko").flows.MAF(3, 2, transforms=2), use, way)


def test_normflows(way):
    nf = need("normflows")

    def make():
        steps = [nf.flows.Planar((2,), act="leaky_relu"), nf.flows.ActNorm(2), nf.flows.Permute(2)]
        return nf.NormalizingFlow(nf.distributions.DiagGaussian(2), steps)

    agree(make, lambda flow: trained(flow, flow.forward_kld(way(torch.rand(6, 2)))), way)
