"""Meshes, specs and trees of them, and abstract states."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest
from support import device_or_skip, need

import mldevices as md

jax = need("jax")
P, A = jax.P, np.ones((2, 4), "float32")


@pytest.fixture
def mesh():
    device_or_skip("jax@xla:1")
    return jax.sharding.Mesh(jax.devices(), "data")


def specs(tree):
    return [x.sharding.spec for x in jax.tree.leaves(tree)]


def test_a_mesh_replicates_and_a_spec_uses_the_current_one(mesh):
    assert (A | md.xla_device(mesh)).sharding == jax.NamedSharding(mesh, P())
    for current in (jax.set_mesh, lambda mesh: mesh):
        with current(mesh):
            dev = md.xla_device(P(None, "data"))
            with pytest.raises(md.DeviceError, match="does not fit the current mesh"):
                md.xla_device(P("model"))
        for tree in ([A, A[0], np.array(1)], jax.device_put([A, A[0], 1])):
            out = tree | dev
            assert specs(out) == [P(None, "data"), P(), P()]
            assert out | dev is out and dev(out, copy=True)[2] is not out[2]
    with pytest.raises(md.DeviceError, match="needs a current mesh"):
        md.xla_device(P("data"))


class State(NamedTuple):
    params: object
    count: object


def test_a_prefix_tree(mesh):
    state = State({"a": [A, A + 1], "b": A + 2}, np.int32([1, 2]))
    with jax.set_mesh(mesh):
        tree = State({"a": P("data"), "b": jax.NamedSharding(mesh, P(None, "data"))}, mesh)
        dev = pickle.loads(pickle.dumps(md.xla_device(tree, dtype="bfloat16")))
    out = state | dev
    assert specs(out) == [P(("data",)), P(("data",)), P(None, ("data",)), P()]
    assert out.params["b"].dtype == "bfloat16"
    with pytest.raises(md.DeviceError, match=r"x.params\['c'\] has no sharding"):
        State({"c": A}, None) | dev


def test_an_abstract_state_is_what_the_real_one_would_be(mesh):
    state = {"w": jax.numpy.ones((2, 4)), "step": jax.numpy.int32(1), "key": jax.random.key(0)}
    for target in (jax.NamedSharding(mesh, P("data")), 1):
        dev = md.xla_device(target, dtype="bfloat16")
        abstract, real = jax.eval_shape(lambda: state) | dev, state | dev
        assert abstract | dev is abstract
        for name, x in real.items():
            assert (abstract[name].dtype, abstract[name].sharding) == (x.dtype, x.sharding)


@pytest.mark.parametrize("index", [0, 1])
def test_a_donated_copy(mesh, index):
    w = jax.numpy.ones(3)
    step = jax.jit(lambda state: jax.tree.map(lambda x: x + 1, state), donate_argnums=0)
    out = step({"w": w, "ema": w} | md.xla_device(index, copy=True, share=False))
    assert (out["w"].tolist(), out["ema"].tolist(), w.tolist()) == ([2] * 3, [2] * 3, [1] * 3)


def test_an_empty_array_takes_its_new_sharding():
    jax = need("jax")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))
    whole, split = (jax.sharding.NamedSharding(mesh, jax.P(*axes)) for axes in ((), ("d",)))
    x = jax.device_put(np.ones((0, 2), "float32"), whole)
    assert (x | md.xla_device(split)).sharding == jax.device_put(x, split).sharding


def test_an_adaptor_keeps_the_shards():
    split = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
    half = jax.device_put(np.float32([1, 2]), split) | md.Adaptor(dtype="float16")
    assert (half.dtype, half.sharding, half.tolist()) == ("float16", split, [1, 2])
