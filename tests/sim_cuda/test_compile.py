"""Dynamo traces as it does beside a GPU. Only the kernels that Inductor would write are eager."""

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def breaking(x):
    y = x.sin()
    print(end="")
    return y.cos()


@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}, {"dynamic": True}], ids=str)
def test_a_compiled_model_gives_the_cpus_gradients(options):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()), torch.rand(3, 4)
    wanted = torch.autograd.grad(model(x).sum(), model.parameters())
    torch.compile(model.cuda(), fullgraph=True, **options)(x.cuda()).sum().backward()
    torch.testing.assert_close(tuple(p.grad.cpu() for p in model.parameters()), wanted)


def test_graph_breaks_show():
    x = torch.ones(2, device="cuda")
    assert torch._dynamo.explain(breaking)(x).graph_break_count == 1
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(breaking, fullgraph=True)(x)


def test_a_users_backend_sees_each_recompile():
    devices = []

    def backend(graph, inputs):
        devices.append(str(inputs[-1].device))
        return graph

    double = torch.compile(lambda x: x * 2, backend=backend)
    for device in ("cuda:0", "cuda:0", "cpu", "cuda:1"):
        assert double(torch.ones(1, device=device)).item() == 2
    assert devices == ["cuda:0", "cpu", "cuda:1"]


def test_a_mix_of_devices_is_still_refused():
    with pytest.raises(Exception, match=r"(?i)same device|different devices"):
        torch.compile(torch.add)(torch.ones(2, device="cuda"), torch.ones(2))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("decompose", [torch.linalg.svd, torch.linalg.eig])
def test_a_view_of_a_result_that_cuda_lays_out_otherwise(backend, decompose):
    def flat(x):
        return decompose(x)[-1].flatten().abs()

    x = torch.rand(2, 3, 3, device="cuda")
    torch.testing.assert_close(torch.compile(flat, fullgraph=True, backend=backend)(x), flat(x))
