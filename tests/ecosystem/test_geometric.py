"""PyTorch Geometric, e3nn and Geoopt."""

import pickle

import pytest
from support import need
from support.twins import agree, trained

import mldevices as md

torch = need("torch")
EDGES = torch.tensor([[0, 1, 2], [1, 2, 0]])
nn = torch.nn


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


def test_e3nn(way):
    o3, gated = need("e3nn.o3"), need("e3nn.nn")

    def make():
        product = o3.FullyConnectedTensorProduct("0e + 1o", "1o", "2x0e + 1o")
        return torch.nn.ModuleList(
            [product, gated.Gate("0e", [torch.tanh], "0e", [torch.sigmoid], "1o")]
        )

    def use(layers):
        product, gate = layers
        return trained(layers, gate(product(way(torch.rand(3, 4)), way(torch.rand(3, 3)))).sum())

    agree(make, use, way)


def test_a_geoopt_manifold_moves_with_its_parameter(way):
    geoopt = need("geoopt")

    def make():
        model = nn.Module()
        model.point = geoopt.ManifoldParameter(torch.rand(2) / 4, manifold=geoopt.PoincareBall())
        return model

    def own(model):
        manifold = way(model.point.manifold)
        model.point = geoopt.ManifoldParameter(way(model.point.data), manifold=manifold)
        return model

    agree(make, lambda model: (model.point.manifold.c * model.point).sum(), way, own)
