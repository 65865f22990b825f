"""TensorDicts, as data and as parameters."""

from support import need
from support.twins import agree

torch = need("torch")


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
