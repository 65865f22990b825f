"""Containers from other packages."""

import dataclasses

import numpy as np
import pytest
from support import dtype_of, library_of, need, python

import mldevices as md

HALF = md.cpu_device(dtype="float16")


@pytest.mark.parametrize("slots", [True, False])
def test_attrs(dev, slots):
    attrs, checks = need("attrs"), []

    @attrs.frozen(slots=slots)
    class Sample:
        _x: object = attrs.field(validator=lambda *_: checks.append(1))

    out = Sample(np.ones(1)) | dev.with_options(dtype="float16")
    assert (type(out), dtype_of(out._x), md.get_device(out), checks) == (
        Sample,
        "float16",
        dev,
        [1],
    )


def test_pydantic(dev):
    pydantic = need("pydantic")

    class Sample(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow"):
        x: np.ndarray
        n: int = 0
        _cache: object = None
        _hits: int = 0

    sample = Sample(x=np.ones(1), more=np.ones(1))
    sample._cache = np.ones(1)
    out = sample | dev.with_options(dtype="float16")
    assert [dtype_of(x) for x in (out.x, out.more, out._cache)] == ["float16"] * 3
    out.n = out._hits = 1
    assert (sample.model_fields_set, sample._hits) == ({"x", "more"}, 0)


def test_data_frames_are_left_alone():
    pandas = need("pandas")
    for frame in (pandas.DataFrame({"a": [1.5]}), pandas.Series([1.5])):
        assert (frame | HALF) is frame


def test_model_output_and_batch_encoding(dev):
    torch, transformers = need("torch"), need("transformers")
    dev = dev.with_options(dtype="float16")
    output = need("transformers.modeling_outputs").CausalLMOutput(loss=None, logits=torch.ones(2))
    encoding = transformers.BatchEncoding({"input_ids": torch.ones(2).int(), "w": torch.ones(2)})
    out, moved = output | dev, encoding | dev
    assert (type(out), type(moved)) == (type(output), type(encoding))
    assert out.logits is out["logits"] is out[0]
    assert (out.loss, list(out), dtype_of(out.logits)) == (None, ["logits"], "float16")
    assert (dtype_of(moved.input_ids), dtype_of(moved["w"])) == ("int32", "float16")
    assert library_of(moved["w"]) == dev.adaptor.library
    assert output.logits.dtype == encoding["w"].dtype == torch.float32
    assert md.describe(encoding).rows[0].path == "x['input_ids']"


def test_equinox_and_optax(dev):
    jax, eqx, optax = need("jax"), need("equinox"), need("optax")
    model = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    state = optax.adam(0.1).init(eqx.filter(model, eqx.is_array))
    moved, moved_state = (model, state) | dev.with_options(dtype="float16")
    assert jax.tree.structure((moved, moved_state)) == jax.tree.structure((model, state))
    assert md.get_device((moved, moved_state)) == dev
    assert dtype_of(moved_state[0].mu.layers[0].weight) == "float16"
    assert dtype_of(moved_state[0].count) == "int32"
    if dev.adaptor.library == "jax":
        assert dtype_of(moved(np.ones(2, "float16"))) == "float16"


def test_flax():
    jax, nnx, flax = need("jax"), need("flax.nnx"), need("flax")
    dev = md.xla_device(1, dtype="float16", scalars=True)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    moved = model | dev
    assert md.get_device(nnx.jit(lambda m, x: m(x))(moved, np.ones(2, "float16"))) == dev
    assert dtype_of(model.layers[0].kernel[...]) == "float32"
    assert type(moved.layers[0].in_features) is int
    assert type(model.layers[0].kernel | dev) is nnx.Param
    assert md.get_device(nnx.state(model) | dev) == dev

    params = flax.core.freeze(flax.linen.Dense(2).init(jax.random.key(0), np.ones(2)))
    state = need("flax.training.train_state").TrainState.create(
        apply_fn=None, params=params, tx=need("optax").sgd(0.1)
    )
    moved = state | dev
    assert type(moved.params) is type(params)
    assert md.get_device(moved.apply_gradients(grads=moved.params)) == dev


def test_static_fields_of_a_jax_pytree_stay():
    jax = need("jax")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: object
        gain: int
        axis: int = dataclasses.field(metadata={"static": True})

    out = Layer(np.ones(1), 1, 1) | HALF.with_options(scalars=True)
    assert (dtype_of(out.weight), type(out.gain), type(out.axis)) == ("float16", np.ndarray, int)
    partial = jax.tree_util.Partial(np.add, np.ones(1)) | HALF
    assert dtype_of(jax.tree.leaves(partial)[0]) == "float16"


def test_types_that_only_a_registry_can_open():
    jax, pytree = need("jax"), need("torch.utils._pytree")

    class ForJax(Exception):
        pass

    class ForTorch(Exception):
        pass

    jax.tree_util.register_pytree_node(ForJax, lambda e: (e.args, None), lambda _, c: ForJax(*c))
    pytree.register_pytree_node(ForTorch, lambda e: (list(e.args), None), lambda c, _: ForTorch(*c))
    for cls in (ForJax, ForTorch):
        out = cls(np.ones(1)) | HALF
        assert (type(out), dtype_of(out.args[0])) == (cls, "float16")


def test_torchs_named_results():
    torch = need("torch")
    out = torch.ones(2, 2).max(0) | HALF
    assert (out.values.dtype, out.indices.dtype) == (torch.float16, torch.int64)


@pytest.mark.slow
def test_the_pipe_works_for_libraries_that_are_imported_later():
    for module in ("pyopencl", "mlx.core", "scipy", "tensordict"):
        need(module)
    python("""
        import mldevices as md, numpy as np
        half = md.cpu_device(dtype="float16")
        import mlx.core as mx, pyopencl as cl, pyopencl.array, scipy.sparse, tensordict, torch

        @tensordict.tensorclass
        class Sample:
            a: torch.Tensor

        queue = cl.CommandQueue(cl.create_some_context(interactive=False))
        for x in (
            mx.ones(2),
            cl.array.zeros(queue, 2, "float32"),
            scipy.sparse.dok_array(np.eye(2)),
            scipy.sparse.dok_matrix(np.eye(2)),
            tensordict.TensorDict(a=torch.ones(2)),
            Sample(torch.ones(2)),
            torch.ones(2),
        ):
            y = x
            y |= half
            for moved in (x | half, y):
                assert "float16" in str(getattr(moved, "a", moved).dtype), type(x)
            assert "float16" not in str(getattr(x, "a", x).dtype)
        assert (mx.array([1]) | mx.array([2])).tolist() == [3]
        assert "mldevices" not in repr((type(mx.__loader__), type(cl.array.__spec__.loader)))
    """)


def test_a_users_own_package_called_datasets():
    batch = type("Batch", (), {"__module__": "datasets.coco"})()
    batch.x = np.ones(1)
    assert (batch | HALF).x.dtype == "float16"


@pytest.mark.parametrize("transform", ["grad", "vmap", "compile"])
def test_mlx_arrays_do_not_leave_a_transformation(transform):
    mx, home = need("mlx.core"), md.cpu_device(library="numpy")
    constant, back = mx.ones(2), md.cpu_device(library="mlx")
    with pytest.raises(md.DeviceError, match="is being traced by MLX"):
        getattr(mx, transform)(lambda x: back(home(x)).sum())(mx.ones(2))
    half = md.cpu_device(dtype="float16")
    gradient = mx.grad(lambda x: (half(x) * back(home(constant))).sum())(mx.ones(2))
    assert gradient.tolist() == [1, 1]


def test_other_libraries_adam_is_not_ruined_either():
    mx, optimizers, optax, jnp = map(need, ("mlx.core", "mlx.optimizers", "optax", "jax.numpy"))
    adam, half = optax.adam(0.1), md.cpu_device(dtype="float16")
    fresh, theirs = adam.init(jnp.ones(2)), optimizers.Adam(0.1)
    theirs.apply_gradients({"w": mx.full(2, 1e-4)}, {"w": mx.ones(2)})
    for state in (adam.update(jnp.full(2, 1e-4), fresh)[1], theirs):
        with pytest.raises(md.DeviceError, match="divide by 0"):
            state | half
    assert (fresh | half)[0].nu.dtype == "float16"
