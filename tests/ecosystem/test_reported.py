"""Objects that users of `.to` have reported trouble with."""

import io
import tarfile

import numpy as np
import pytest
from support import need
from support.twins import WAYS, agree, fresh, moved

import mldevices as md

torch = need("torch")
nn = torch.nn
DEVICE, BRAIN = WAYS["device"], md.cpu_device(dtype="bfloat16")


def test_hqq_moves_whole_in_a_model_and_is_told_of_alone():
    hqq = need("hqq.core.quantize")

    def make():
        config = hqq.BaseQuantizeConfig(nbits=8, group_size=8)
        return hqq.HQQLinear(nn.Linear(16, 8), config, compute_dtype=torch.float32, device="cpu")

    x = torch.rand(2, 16)
    expected, model = fresh(make)(x), moved(lambda: nn.Sequential(make()), DEVICE.dev)
    torch.testing.assert_close(model(DEVICE(x)).cpu(), expected)
    with pytest.warns(md.DeviceWarning, match="HQQLinear.* stays on cpu"):
        alone = moved(make, DEVICE.dev)
    torch.testing.assert_close(alone(x), expected)


@pytest.mark.parametrize("together", [False, True])
def test_an_8_bit_optimizer_trains_on_after_a_cast(together):
    def step():
        optimizer.zero_grad()
        loss = model(torch.ones(2, 128, dtype=model.weight.dtype)).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    model = fresh(lambda: nn.Linear(128, 64))
    optimizer = need("bitsandbytes").optim.Adam8bit(model.parameters(), 1e-4)
    first = step()
    before = [
        x.dtype for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ]
    (model, optimizer) | BRAIN if together else (model | BRAIN, optimizer | BRAIN)
    assert [
        x.dtype for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)
    ] == before
    assert [step() for _ in range(5)][-1] < first


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_metrics_sums_are_never_cast_to_16_bits(dtype):
    model = nn.ModuleDict({"net": nn.Linear(1, 1), "mean": need("torchmetrics").MeanMetric()})
    model | md.cpu_device(dtype=dtype)
    for _ in range(2):
        for value in [1.0] * 2500 + [3.0] * 2500:
            model["mean"].update(torch.tensor(value, dtype=model["net"].weight.dtype))
        assert model["mean"].compute().item() == 2
        model["mean"].reset()
    assert model["net"].weight.dtype == getattr(torch, dtype)


def test_a_field_that_is_added_to_an_mmengine_sample_is_not_its_sources(way):
    source = need("mmengine.structures").BaseDataElement(metainfo={"id": 1}, boxes=torch.ones(2))
    out = source | way.dev
    out.scores = way(torch.ones(1))
    assert [name for name, _ in source.items()] == ["boxes"]
    assert sorted(name for name, _ in out.items()) == ["boxes", "scores"]
    assert (out.boxes + out.scores).tolist() == [2, 2]


def test_a_fitted_skorch_net_moves_with_its_device():
    x, y = np.random.default_rng(0).random((20, 2), "float32"), np.arange(20) % 2

    def make():
        module = nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1))
        return need("skorch").NeuralNetClassifier(module, max_epochs=1, verbose=0).fit(x, y)

    net = moved(make, DEVICE.dev)
    assert (net.device, md.get_device(net.module_)) == ("sim:0", DEVICE.dev)
    np.testing.assert_allclose(net.predict_proba(x), fresh(make).predict_proba(x), rtol=1e-6)
    assert net.partial_fit(x, y).classes_.tolist() == [0, 1]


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


def test_an_awkward_array_is_left_whole():
    ak = need("awkward")
    ragged = ak.Array([[1.0, 2], [3]])
    out = {"jets": ragged, "x": np.ones(1)} | md.cpu_device(library="torch")
    assert (ak.sum(out["jets"]), type(out["x"])) == (6, torch.Tensor)
    assert "ragged" in md.describe(ragged).left_alone[0].why


# When pyarrow refuses to export text, NumPy asks again in the old way, and pyarrow warns of that.
@pytest.mark.filterwarnings("ignore:Exporting an unversioned DLPack capsule")
def test_a_pyarrow_array_of_numbers_is_an_array(either_path):
    pa = need("pyarrow")
    batch = {"x": pa.array([1.5, 2]), "names": pa.array(["a"]), "table": pa.table({"a": [1]})}
    out = batch | md.as_device("sim:0", library="torch")
    assert (out["x"].device.type, out["x"].cpu().tolist()) == ("sim", [1.5, 2])
    assert (out["names"], out["table"]) == (batch["names"], batch["table"])
    assert (batch | md.cpu_device())["x"] is batch["x"]
    with pytest.raises(md.DeviceError, match=r"x\['x'\].*library="):
        batch | DEVICE.dev


def test_a_web_loader_stays_piped_through_its_methods():
    web = need("webdataset")
    with tarfile.open("shard.tar", "w") as shard:
        for i in range(4):
            file = io.BytesIO()
            np.save(file, np.float32([i]))
            member = tarfile.TarInfo(f"{i}.npy")
            member.size = file.tell()
            shard.addfile(member, io.BytesIO(file.getvalue()))
    samples = web.WebDataset("shard.tar", shardshuffle=False).decode().to_tuple("npy")
    piped = (web.WebLoader(samples, batch_size=None) | DEVICE.dev).with_epoch(2)
    assert [(x.device.type, x.item()) for (x,) in piped] == [("sim", 0), ("sim", 1)]
    assert {x.device.type for (x,) in piped.batched(2)} == {"sim"}
