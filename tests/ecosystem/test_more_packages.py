"""More packages that the catalog says nothing of."""

import pytest
from support import device_or_skip, need, python
from support.twins import agree, trained

import mldevices as md

torch = need("torch")
nn = torch.nn


def test_torchrl(way):
    rl, td = need("torchrl.modules"), need("tensordict")

    def make():
        head = td.nn.NormalParamExtractor()
        net = td.nn.TensorDictModule(nn.Sequential(nn.Linear(3, 4), head), ["x"], ["loc", "scale"])
        spec = need("torchrl.data").Bounded(-1, 1, (2,))
        return rl.ProbabilisticActor(
            net, in_keys=["loc", "scale"], spec=spec, distribution_class=rl.TanhNormal
        )

    def use(actor):
        batch = td.TensorDict(x=way(torch.rand(5, 3)), batch_size=[5])
        return trained(actor, actor.get_dist(batch).deterministic_sample.sum())

    agree(make, use, way, own=lambda actor: actor.to(way.dtype or way.device))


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


def test_snntorch(way):
    def make():
        net = nn.Sequential(nn.Linear(3, 3), need("snntorch").Leaky(0.9, init_hidden=True))
        with torch.no_grad():
            net(torch.rand(2, 3))
        return net

    agree(make, lambda net: (net(way(torch.rand(2, 3))), net[1].mem), way)


def test_x_transformers(way):
    xt = need("x_transformers")

    def make():
        layers = xt.Decoder(dim=16, depth=1, heads=2, rotary_pos_emb=True)
        return xt.TransformerWrapper(num_tokens=9, max_seq_len=8, attn_layers=layers)

    agree(make, lambda net: trained(net, net(way(torch.randint(9, (2, 5)))).square().sum()), way)


def test_vector_quantize(way):
    vq = need("vector_quantize_pytorch")
    agree(lambda: vq.FSQ([3, 5], dim=4), lambda layer: layer(way(torch.rand(1, 6, 4))), way)


JAX = {"cast": {"dtype": "bfloat16"}, "device": {}}


def own_way(name, tree):
    jax = need("jax")
    if name == "device":
        return jax.device_put(tree, jax.devices()[1])
    return jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, tree)


def assert_agree_in_jax(name, make, use):
    dev = device_or_skip("jax@xla:1" if name == "device" else "jax@cpu").with_options(**JAX[name])
    got, expected = (need("jax").tree.leaves(use(x)) for x in (make() | dev, own_way(name, make())))
    for x, y in zip(got, expected, strict=True):
        assert (x.devices(), x.dtype, x.tolist()) == (y.devices(), y.dtype, y.tolist())


@pytest.mark.parametrize("name", JAX)
def test_haiku(name):
    hk, jax = need("haiku"), need("jax")
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(x), True))
    x = jax.numpy.arange(6.0).reshape(2, 3)
    assert_agree_in_jax(
        name,
        lambda: (*net.init(jax.random.key(0), x), x),
        lambda parts: net.apply(parts[0], parts[1], None, parts[2]),
    )


@pytest.mark.parametrize("name", JAX)
def test_jraph(name):
    jraph, jnp = need("jraph"), need("jax.numpy")

    def make():
        edges = {"senders": jnp.array([0, 1]), "receivers": jnp.array([1, 2]), "edges": None}
        counts = {"n_node": jnp.array([3]), "n_edge": jnp.array([2])}
        return jraph.GraphsTuple(nodes={"h": jnp.eye(3) / 3}, globals=None, **edges, **counts)

    assert_agree_in_jax(
        name, make, jraph.GraphConvolution(lambda nodes: nodes, add_self_edges=True)
    )


def test_dtensor():
    python("""
        import copy, torch, mldevices as md
        from torch.distributed import FileStore, init_process_group
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        init_process_group("gloo", store=FileStore("store", 1), rank=0, world_size=1)
        mesh, dev = init_device_mesh("cpu", (1,)), md.cpu_device(dtype="float64")
        x = distribute_tensor(torch.rand(4, 2), mesh, [Shard(0)])
        out = {"x": x} | dev
        assert out["x"].placements == x.placements
        assert torch.equal(out["x"].full_tensor(), x.double().full_tensor())
        layer = torch.nn.Linear(2, 4)
        twins = layer, copy.deepcopy(layer)
        ours, theirs = (parallelize_module(twin, mesh, ColwiseParallel()) for twin in twins)
        ours | dev, theirs.double()
        for model in (ours, theirs):
            model(torch.ones(3, 2).double()).sum().backward()
        assert torch.equal(ours.weight.grad.full_tensor(), theirs.weight.grad.full_tensor())
    """)
