"""JAX's transformations, shardings and compiled uploads."""

import pickle

import numpy as np
import pytest
from support import HOME, assert_same, need

import mldevices as md

jax, jnp = need("jax"), need("jax.numpy")
uploads = need("mldevices.adaptors.jax")
P = jax.sharding.PartitionSpec
A = np.arange(8, dtype="float32").reshape(4, 2)


@pytest.fixture
def second():
    return md.xla_device(jax.devices("cpu")[1])


def sharding(*spec, devices=2):
    return jax.sharding.NamedSharding(
        jax.sharding.Mesh(jax.devices("cpu")[:devices], "data"), P(*spec)
    )


def test_the_first_cpu_device_is_the_cpu():
    dev = md.xla_device(jax.devices("cpu")[0])
    assert dev == md.cpu_device()
    assert isinstance(dev, md.XLADevice)
    assert isinstance(A | dev, jax.Array)
    assert md.as_device(str(dev)) == dev


def test_gradients_pass_through_a_move_and_a_cast(second):
    x = A | md.cpu_device(library="jax")

    def loss(x):
        moved = {"x": x} | second.with_options(dtype="float16")
        assert moved["x"].dtype == "float16"
        return (moved["x"] ** 2).sum()

    for gradient in (jax.grad(loss), jax.vmap(jax.grad(loss)), jax.jit(jax.grad(loss))):
        assert_same(gradient(x), 2 * A)
    assert md.get_device(jax.grad(loss)(x)) == md.cpu_device()


def test_get_device_under_transformations(second):
    found = []

    def scale(x):
        found.append(md.get_device({"x": x, "key": jax.random.key(0) | md.get_device(x)}))
        return (x * (np.float32(2) * np.ones(2, "float32") | found[-1])).sum()

    x = A | second
    assert jax.jit(scale)(x) == jax.vmap(scale)(x).sum() == 2 * A.sum()
    assert_same(jax.grad(scale)(x), np.full_like(A, 2))
    assert found == [md.UnknownDevice(), md.UnknownDevice(), second]


def test_a_conversion_that_would_cut_the_trace_is_refused():
    with pytest.raises(md.DeviceError, match=r"x\[0\] is being traced.*Detach"):
        jax.grad(lambda x: ([x] | HOME)[0].sum())(jnp.ones(2))


def test_a_draw_is_a_constant_to_grad_and_is_refused_under_jit(second):
    rng = md.default_device_rng(second, 0)
    on_host, x = md.default_device_rng("cpu", 0), np.ones(3, "float32")
    for noisy in (lambda x: x * rng.normal(3), lambda x: x * on_host.uniform(3)):
        with pytest.raises(md.DeviceError, match="each call would get the same numbers"):
            jax.jit(noisy)(x)
    with pytest.raises(md.DeviceError, match="same numbers"):
        jax.lax.fori_loop(0, 2, lambda i, x: x + rng.integers(0, 9), x)
    gradient = jax.grad(lambda x: (x * rng.normal(3)).sum())(x)
    np.testing.assert_allclose(gradient, md.default_device_rng(second, 0).normal(3), rtol=1e-6)
    assert not np.allclose(rng.normal(3), gradient)


def test_64_bits_follow_jaxs_switch(second):
    with jax.enable_x64(True):
        assert_same(np.array([0.1]) | second, np.array([0.1]))
        (batch,) = md.DeviceIterator(second, [np.array([2**40])], prefetch=1)
        assert batch.tolist() == [2**40]
    with pytest.raises(md.DeviceError, match="does not fit"):
        batch | md.cpu_device()


@pytest.mark.parametrize("devices", [1, 2])
def test_a_sharding(source, devices):
    split = sharding("data", devices=devices)
    dev = md.xla_device(split)
    out = A | source | dev
    assert out.sharding == split == dev.sharding
    assert md.get_device(out) == dev
    assert (out | dev) is out
    assert_same(out | HOME, A)


def test_a_sharded_device_is_a_value():
    dev = md.xla_device(sharding("data"), dtype="float16")
    bare = dev.with_options(dtype=None)
    assert bare == md.xla_device(sharding("data", None)) != md.xla_device(sharding())
    assert md.get_device(A | dev).sharding == sharding("data")
    for copy in (pickle.loads(pickle.dumps(dev)), md.as_device(str(dev), dtype="float16")):
        assert copy == dev
        assert (A | copy).sharding == sharding("data")
    assert md.default_device_rng(dev).normal((4, 2)).sharding == sharding("data")


def test_a_function_gives_each_leaf_its_sharding():
    dev = md.xla_device(lambda path, leaf: sharding("data") if path == ("x",) else sharding())
    (out,) = iter([{"x": A, "n": np.array(3)}]) | dev
    assert (out["x"].sharding, out["n"].sharding) == (sharding("data"), sharding())
    assert md.get_device_type(out) is md.XLADevice
    with pytest.raises(md.DeviceError, match=r"x\[0\] got None"):
        [A] | md.xla_device(lambda path, leaf: None)


@pytest.mark.parametrize("bad", [A[:3], jnp.ones(3)])
def test_an_axis_that_does_not_divide(bad):
    with pytest.raises(md.DeviceError, match=r"x\['bad'\] has shape .* does not divide"):
        {"good": A, "bad": bad} | md.xla_device(sharding("data"))


def test_only_shapes_that_repeat_are_compiled(second):
    second.empty_cache()
    for n in range(1, 40):
        [np.ones(n, "float32") for _ in range(20)] | second
    assert not uploads._compiled
    state = [np.zeros((2, 16), "float32") for _ in range(20)] + [A.copy().T]
    results = []
    for _ in range(5):
        results.append(state | second)
        state[0] += 1
    assert len(uploads._compiled) == 1
    assert [int(out[0][0, 0]) for out in results] == list(range(5))
    assert_same(results[-1][-1], A.T)
    assert md.get_device(results) == second
    assert jax.jit(lambda: sum(x.sum() for x in state | second))() == 5 * 32 + A.sum()
    second.empty_cache()
    assert not uploads._compiled


def test_donating_the_source_does_not_delete_the_result():
    replicated = np.ones(1000, "float32") | md.xla_device(sharding())
    copy = replicated | md.cpu_device()
    jax.jit(lambda x: x + 1, donate_argnums=0)(replicated)
    assert copy.sum() == 1000


def test_a_fill_value_never_wraps(second):
    with pytest.raises(md.DeviceError, match="fill value"):
        np.ma.array([1], mask=[True], fill_value=2**40) | second | HOME


def test_an_array_comes_back_from_pinned_host_memory(second):
    for dev in (md.cpu_device(library="jax"), second):
        pinned = jax.sharding.SingleDeviceSharding(dev.native("jax"), memory_kind="pinned_host")
        parked = jax.device_put(A, pinned)
        assert_same((parked | dev) + 1, A + 1)
        assert (parked | dev).sharding.memory_kind == "device"
        assert_same(parked | dev.with_options(dtype="float16"), A.astype("float16"))
        assert_same(parked | HOME, A)


@pytest.mark.parametrize("odd", ["device", "memory", "mesh", "dtype"])
def test_one_odd_array_among_many_is_noticed(second, odd):
    native = second.native("jax")
    stray = {
        "device": jax.device_put(A, jax.devices("cpu")[0]),
        "memory": jax.device_put(
            A, jax.sharding.SingleDeviceSharding(native, memory_kind="pinned_host")
        ),
        "mesh": jax.device_put(A, sharding("data")),
        "dtype": jax.device_put(A.astype("float16"), native),
    }[odd]
    xs = [jax.device_put(A, native) for _ in range(20)]
    xs[10] = stray
    for dev in (second, second.with_options(dtype="float32")):
        moved = xs | dev
        assert moved[0] is xs[0]
        assert_same(sum(moved), 20 * A)
        assert {x.sharding for x in moved} == {xs[0].sharding}
    assert moved[10].dtype == "float32"


def test_a_named_sharding_that_only_means_one_device_is_no_mesh(second, monkeypatch):
    def successor(device, *, memory_kind=None):
        return jax.NamedSharding(
            jax.sharding.Mesh(np.array(device), ()), jax.P(), memory_kind=memory_kind
        )

    monkeypatch.setattr(jax.sharding, "make_single_device_sharding", successor, raising=False)
    x = A | second
    assert isinstance(x.sharding, jax.NamedSharding) and (x | second) is x
    assert md.like(x).native() == md.xla_device(x.sharding).native() == second.native("jax")
