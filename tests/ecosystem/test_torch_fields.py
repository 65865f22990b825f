"""Graphs, images, Gaussian processes and TensorDicts."""

import pickle

import pytest
from support import need
from support.twins import WAYS, agree, trained

import mldevices as md

torch = need("torch")
EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])


def by_apply(way):
    """PyG's own `to` takes no dtype."""
    return lambda data: data.apply(way)


@pytest.mark.parametrize("batched", [False, True])
def test_a_graph(way, batched):
    pyg = need("torch_geometric")

    def make():
        data = pyg.data.Data(x=torch.rand(3, 2), edge_index=EDGES)
        return pyg.data.Batch.from_data_list([data, data.clone()]) if batched else data

    def use(data):
        conv = way(pyg.nn.SAGEConv(2, 2))
        saved = pickle.loads(pickle.dumps(data.clone().cpu())) if way.dtype else data
        return data.num_nodes, saved.num_edges, trained(conv, conv(data.x, data.edge_index).sum())

    agree(make, use, way, by_apply(way))
    source = make()
    (source | way.dev).label = 1
    assert "label" not in source


def test_a_heterogeneous_graph(way):
    def make():
        data = need("torch_geometric").data.HeteroData()
        data["paper"].x, data["author"].num_nodes = torch.rand(3, 2), 3
        data["author", "writes", "paper"].edge_index = EDGES
        return data

    def use(data):
        return data.num_nodes, data["writes"].size(), data["author"]._parent() is data, data.x_dict

    agree(make, use, way, by_apply(way))
    assert md.describe(make()).rows[0].path == "x['paper']['x']"


def test_tensordict(way):
    tensordict = need("tensordict")

    def make():
        content = {"x": torch.rand(3, 2), "next": {"reward": torch.rand(3)}}
        return tensordict.TensorDict(content, [3], device="cpu")

    def use(td):
        module = way(tensordict.nn.TensorDictModule(torch.nn.Linear(2, 1), ["x"], ["y"]))
        td["z"] = torch.zeros(3)
        return module(td[1:]).to_dict(), td.device, td["next"].device

    agree(make, use, way)


def test_tensordict_parameters(way):
    tensordict = need("tensordict")

    def make():
        return torch.nn.ModuleList(
            [tensordict.TensorDictParams(tensordict.TensorDict(w=torch.rand(2)))]
        )

    def use(model):
        model[0]["w"].square().sum().backward()
        return model[0]["w"], [p.grad for p in model.parameters()]

    agree(make, use, way)


def test_monai(way):
    monai = need("monai")

    def make():
        affine = torch.diag(torch.tensor([0.1, 0.2, 1], dtype=torch.float64))
        return monai.data.MetaTensor(torch.rand(1, 4, 4), affine, {"name": "scan"})

    def use(image):
        flipped = monai.transforms.Flip(0)(image)
        return type(flipped), flipped.as_tensor(), flipped.affine, image.meta["name"], image.pixdim

    agree(make, use, way)
    half = make() | md.cpu_device(dtype="float16")
    half.meta["name"] = "other"
    assert (half.dtype, half.affine.dtype) == (torch.float16, torch.float64)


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
