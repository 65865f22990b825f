"""Our device in code that was written for torch's."""

import pickle

import numpy as np
import pytest
from support import device_or_skip, need, python, torch_version

import mldevices as md

torch = need("torch")
SCRIPT = """
import torch
from torch import nn

device = torch.device("cpu")

def make():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)).to(device)
    return model, torch.optim.Adam(model.parameters(), 0.01), torch.amp.GradScaler(device.type)

def train(model, optimizer, scaler):
    for step in range(4):
        x = torch.linspace(-step, 1, 24, device=device).view(6, 4)
        y = torch.arange(6.0).to(device, non_blocking=True) + torch.zeros(6, device=device)
        with torch.autocast(device.type, torch.float16):
            loss = nn.functional.mse_loss(model(x).squeeze(1), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())

losses, run = [], make()
train(*run), train(*run)
torch.save([part.state_dict() for part in run], "run.pt")
run, states = make(), torch.load("run.pt", map_location=device)
for part, state in zip(run, states):
    part.load_state_dict(state)
train(*run)
"""


def test_one_changed_line(place):
    plain, ours = {}, {"gpu_device": md.gpu_device}
    exec(SCRIPT, plain)
    with md.use_device(place):
        exec(SCRIPT.replace('torch.device("cpu")', "gpu_device()"), ours)
    assert ours["losses"] == pytest.approx(plain["losses"], rel=0 if place.type == "cpu" else 0.02)
    assert plain["losses"][-1] < plain["losses"][3]
    assert md.get_device(ours["run"][0]) == md.get_device(ours["states"][0]) == place


def test_torch_takes_it_for_the_place_alone(place):
    dev, x = place.with_options(dtype="float16"), torch.ones(2)
    made = [
        torch.zeros(2, device=dev),
        torch.tensor([1.0], device=dev),
        torch.as_tensor(np.float32([1]), device=dev),
        torch.ones_like(x, device=dev),
        x.new_ones(1, device=dev),
        x.to(dev),
        x.double().to(device=dev, dtype=torch.float32),
        torch.nn.LSTM(1, 1, device=dev).weight_hh_l0,
        torch.nn.Linear(1, 1).to(dev).bias,
    ]
    try:
        torch.set_default_device(dev)
        made.append(torch.empty(1))
    finally:
        torch.set_default_device(None)
    assert {(t.device, t.dtype) for t in made} == {(torch.device(dev), torch.float32)}
    assert (x == dev) is False
    with pytest.raises(TypeError, match="one object"):
        dev(x, x)


@pytest.mark.skipif(torch_version() < (2, 13), reason="torch gives its own TypeError")
def test_a_place_that_torch_cannot_reach(opencl):
    with pytest.raises(md.DeviceError, match="torch cannot reach opencl:0"):
        torch.zeros(1, device=opencl)


def test_mixed_precision_starts_on_every_backend(dev):
    with torch.autocast(dev.type, torch.float16):
        assert torch.amp.GradScaler(dev.type).is_enabled()
    assert dev.supports("fp32") and dev.supports(np.int32) and not dev.supports("float8_e5m2")
    assert dev.supports(torch.float64) == (dev.adaptor.library != "jax" and dev.type != "mps")
    with pytest.raises(md.DeviceError, match="Did you mean"):
        dev.supports("flaot32")


def test_channels_last_is_as_torch_makes_it(place):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Conv2d(3, 2, 1))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 2, 3, 3)).sum().backward(), optimizer.step()
        return model, optimizer

    theirs = make()[0].to(place, memory_format=torch.channels_last)
    ours, optimizer = place(make(), memory_format=torch.channels_last)
    for p, q in zip(ours.parameters(), theirs.parameters()):
        assert p.stride() == q.stride() == p.grad.stride() == optimizer.state[p]["exp_avg"].stride()
        assert torch.equal(p, q)


def taper(signal):
    return signal * (np.hanning(signal.shape[-1]) | md.like(signal))


@pytest.mark.parametrize("dtype", ["float16", "complex64", "int64"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.skipif(torch_version() < (2, 13), reason="its compiler can't pipe NumPy's arrays")
def test_like_compiles_whole(dtype, device):
    torch.compiler.reset()
    signal = torch.ones(5, dtype=getattr(torch, dtype), device=device)
    got = torch.compile(taper, fullgraph=True, backend="aot_eager")(signal)
    assert (got.dtype, got.device) == (taper(signal).dtype, signal.device)
    assert got.dtype == (torch.float64 if dtype == "int64" else signal.dtype)
    if device == "cpu":
        torch.testing.assert_close(got, taper(signal))


@pytest.mark.slow
def test_a_first_use_compiles_whole():
    python("""
        import numpy as np, torch, mldevices as md
        from mldevices import like
        dev = md.cpu_device()
        def f(x):
            return x.to(dev) * (np.hanning(3) | like(x)) + torch.ones(3, device=dev)
        compiled = torch.compile(f, fullgraph=True, backend="eager")
        assert compiled(torch.ones(3)).tolist() == [1, 2, 1]
    """)


@pytest.mark.slow
def test_like_a_distributed_tensor():
    python("""
        import numpy as np, torch, torch.distributed as dist, mldevices as md
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        x = distribute_tensor(torch.ones(2, 3), init_device_mesh("cpu", (1,)), [Shard(0)])
        assert (x * (np.hanning(3) | md.like(x))).full_tensor().tolist() == [[0, 1, 0]] * 2
        dist.destroy_process_group()
    """)


def test_like_in_jax():
    second, jax = device_or_skip("jax@xla:1").native(), need("jax")
    loose = jax.numpy.ones(5)
    assert (
        not taper(loose).committed
        and not (jax.device_put(loose, second) | md.like(loose)).committed
    )
    assert taper(jax.device_put(loose, jax.devices()[0])).committed
    assert md.like([loose, jax.device_put(loose, second)]) == md.xla_device(second)
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    split = jax.device_put(np.ones((2, 5), "float32"), jax.NamedSharding(mesh, jax.P("data")))
    assert taper(split).sharding.is_equivalent_to(split.sharding, 2)
    for function in (taper, jax.jit(taper), jax.vmap(taper), jax.grad(lambda x: taper(x).sum())):
        np.testing.assert_allclose(function(split), [np.hanning(5)] * 2, atol=1e-6)
    with pytest.raises(md.MixedDevicesError, match=r"like\(x\)"):
        md.get_device([split, loose | md.like(split)])


def test_it_equals_torchs_device(place):
    there = torch.ones(1, device=place).device
    assert there == place == there and (there != place) is False and len({there, place}) == 1
    assert place != torch.device("meta") and place == str.__str__(place)
    assert torch.get_device_module(place) is torch.get_device_module(there)
    compiled = torch.compile(lambda x: x + (x.device == place), fullgraph=True, backend="eager")
    assert compiled(torch.ones(1, device=place)).item() == 2


@pytest.mark.parametrize(
    ("dev", "name"),
    [
        (md.CUDADevice, "cuda:1"),
        (md.ROCmDevice, "cuda:1"),
        (md.MetalDevice, "mps:1"),
        (md.OneAPIDevice, "xpu:1"),
    ],
)
def test_its_text_is_torchs_name(dev, name):
    assert torch.device(dev(1)) == torch.device(name) == dev(1) != torch.device(name[:-1] + "0")
    assert hash(dev(1)) == hash(torch.device(name))
    assert f"{dev(1)}|{dev(1):>9}" == f"{name}|{name:>9}"


def test_it_is_never_taken_for_letters():
    with pytest.raises(TypeError):
        {"a": 1}.keys() | md.cpu_device()
    assert md.describe([md.cpu_device()] * 9).left_alone[0].why == "a device"
    assert md.gpu_device(backend=md.cpu_device(dtype="half")).adaptor.dtype == "float16"


def test_a_checkpoint_holds_the_scripts_arguments(place):
    dev = place.with_options(dtype={"*": "half"}, skip="*.ids")
    torch.save({"args": {"device": dev}}, "run.pt")
    for state in (torch.load("run.pt"), md.load("run.pt", place)):
        assert repr(state["args"]["device"]) == repr(dev)


@pytest.mark.slow
def test_torch_may_be_imported_after_the_device_is_made():
    python("""
        import mldevices as md
        cpu, sim = md.cpu_device(), md.as_device("sim")
        import torch
        torch.save([cpu, torch.ones(1, device=sim)], "run.pt")
        assert torch.load("run.pt")[1].device == sim
        stored, x = torch.load("run.pt", map_location=cpu)
        assert stored == x.device == cpu
    """)


def test_the_meta_device():
    meta = md.as_device("meta", dtype="float16")
    assert (str(meta), meta.type, meta.name, meta.native()) == (*["meta"] * 3, torch.device("meta"))
    for dev in (meta, md.as_device(torch.device("meta")), pickle.loads(pickle.dumps(meta))):
        model, x = (torch.nn.Linear(2, 3), np.ones((4, 2), "float32")) | dev
        assert model(x).device == torch.ones(1, device=dev).device == dev
        assert (model(x).shape, md.get_device(model)) == ((4, 3), dev)
