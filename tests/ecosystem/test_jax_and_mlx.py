"""Flax NNX, Equinox, Optax, Diffrax, NumPyro, Haiku, Jraph and MLX, beside a map over the tree."""

import io

import numpy as np
import pytest
from support import device_or_skip, need
from support.twins import moved

import mldevices as md

jax, jnp, optax = need("jax"), need("jax.numpy"), need("optax")
X = np.linspace(-1, 1, 6, dtype="float32").reshape(3, 2)


@pytest.fixture(params=["cast", "device"])
def ways(request):
    """Our device, and the own way for one array."""
    if request.param == "device":
        return md.xla_device(1), lambda x: jax.device_put(x, jax.devices()[1])
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)  # noqa: E731
    return md.xla_device(0, dtype="bfloat16"), lambda x: x.astype("bfloat16") if is_float(x) else x


def mapped(one, tree):
    return jax.tree.map(lambda x: one(x) if isinstance(x, jax.Array) else x, tree)


def plain(tree):
    return [(x.dtype, x.devices(), x.tolist()) for x in jax.tree.leaves(tree)]


def agree(make, use, ways):
    dev, one = ways
    expected = plain(use(mapped(one, make())))
    assert expected
    assert "nan" not in str(expected)
    assert plain(use(moved(make, dev))) == expected


def nnx_model():
    nnx = need("flax.nnx")
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


def test_flax_nnx(ways):
    nnx = need("flax.nnx")

    def make():
        model = nnx_model()
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def use(pair):
        model, optimizer = pair
        x = ways[1](jnp.asarray(X))
        loss, grads = nnx.value_and_grad(lambda m: m(x).sum())(model)
        optimizer.update(model, grads)
        nnx.update(model, nnx.state(model, nnx.Param))
        model.eval()
        return loss, nnx.jit(lambda m: m(x))(model)

    agree(make, use, ways)


def test_changing_an_nnx_result_leaves_its_source(ways):
    source = nnx_model()
    result = source | ways[0]
    result(ways[1](jnp.asarray(X)))
    result.eval()
    result.layers[0].kernel.set_metadata(note="changed")
    dropout = source.layers[2]
    assert (dropout.deterministic, int(dropout.rngs.count[...])) == (False, 0)
    assert not source.layers[0].kernel.has_metadata("note")
    assert "x.layers[0].kernel" in [row.path for row in md.describe(source).rows]


def test_equinox(ways):
    eqx = need("equinox")

    def use(model):
        x, file = ways[1](jnp.asarray(X)), io.BytesIO()
        eqx.tree_serialise_leaves(file, model)
        loaded = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), model)
        loss = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: jax.vmap(m)(x).sum()))
        return loss(model), eqx.filter(loaded, eqx.is_array)

    agree(lambda: eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0)), use, ways)


def test_optax(ways):
    params = {"w": jnp.asarray(X)}
    grads = mapped(ways[1], params)
    adam = optax.adam(0.1)
    agree(lambda: adam.init(params), lambda state: adam.update(grads, state), ways)

    injected = optax.inject_hyperparams(optax.adam, hyperparam_dtype=jnp.float32)(0.1)
    state = moved(lambda: injected.init(params), ways[0])
    assert (state.hyperparams["b2"].dtype, md.get_device(state)) == ("float32", ways[0])
    assert state.inner_state[0].mu["w"].dtype == grads["w"].dtype
    updates, _ = injected.update(grads, state)
    np.testing.assert_allclose(updates["w"].astype("float32"), -0.1 * np.sign(X), 0.02)


def test_diffrax(ways):
    diffrax = need("diffrax")

    def make():
        return diffrax.LinearInterpolation(jnp.arange(3.0), jnp.asarray(X))

    def use(path):
        term = diffrax.ODETerm(lambda t, y, _: path.evaluate(t).astype(y.dtype) - y)
        return path.evaluate(0.5), diffrax.diffeqsolve(
            term, diffrax.Euler(), 0, 1, 0.5, jnp.ones(2)
        ).ys

    agree(make, use, ways)


def test_numpyro(ways):
    distributions = need("numpyro.distributions")

    def make():
        normal = distributions.Normal(jnp.asarray(X), jnp.ones(2))
        scaling = distributions.transforms.AffineTransform(jnp.ones(2), jnp.full(2, 2.0))
        return distributions.TransformedDistribution(normal, scaling).to_event(1)

    def use(prior):
        sample = prior.sample(ways[1](jax.random.key(0)))
        return sample, jax.jit(lambda d: d.log_prob(sample))(prior)

    agree(make, use, ways)


def test_mlx(tmp_path):
    mx, nn, optimizers = need("mlx.core"), need("mlx.nn"), need("mlx.optimizers")

    def step(model, optimizer, x):
        loss, grads = nn.value_and_grad(model, lambda: model(x).square().sum())()
        optimizer.update(model, grads)
        return loss.item()

    def make():
        mx.random.seed(0)
        model, optimizer = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5)), optimizers.Adam(0.001)
        step(model, optimizer, mx.array(X))
        return model, optimizer

    def use(model, optimizer):
        model.eval()
        loss = step(model, optimizer, mx.array(X, mx.bfloat16))
        model.save_weights(str(tmp_path / "weights.safetensors"))
        weight = model.load_weights(str(tmp_path / "weights.safetensors")).layers[0].weight
        return loss, weight.dtype, weight.tolist(), optimizer.learning_rate.item()

    model, optimizer = make()
    model.set_dtype(mx.bfloat16)
    optimizer.state["layers"] = need("mlx.utils").tree_map(
        lambda x: x.astype(mx.bfloat16), optimizer.state["layers"]
    )
    half = md.cpu_device(dtype="bfloat16")
    assert use(*moved(make, half)) == use(model, optimizer)
    source = make()
    use(*(source | half))
    assert (source[0].layers[1].training, source[1].step.item()) == (True, 1)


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
