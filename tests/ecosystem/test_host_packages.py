"""SciPy, scikit-learn, astropy, xarray, AnnData, Awkward Array and PyArrow."""

import pickle

import numpy as np
import pytest
from support import need
from support.twins import WAYS, moved

import mldevices as md

POINTS = np.random.default_rng(0).random((12, 2))
LABELS = np.arange(12) % 2
DEVICES = {
    "cast": lambda: md.cpu_device(dtype="float32"),
    "torch": lambda: md.as_device("sim:0"),
    "jax": lambda: md.xla_device(1, dtype="float32"),
}
HOST_ONLY = {
    "CubicSpline": (
        lambda: need("scipy.interpolate").CubicSpline(range(12), POINTS),
        lambda f: f(0.3),
    ),
    "Delaunay": (
        lambda: need("scipy.spatial").Delaunay(POINTS),
        lambda d: d.find_simplex(POINTS / 2),
    ),
    "gaussian_kde": (lambda: need("scipy.stats").gaussian_kde(POINTS.T), lambda f: f(POINTS.T)),
    "SVC": (
        lambda: need("sklearn.svm").SVC().fit(POINTS, LABELS),
        lambda m: m.decision_function(POINTS),
    ),
    "Pipeline": (
        lambda: (
            need("sklearn.pipeline").make_pipeline(need("sklearn.svm").SVR()).fit(POINTS, LABELS)
        ),
        lambda m: m.predict(POINTS),
    ),
    "Time": (lambda: need("astropy.time").Time([2459000.123456789], format="jd"), lambda t: t.isot),
    "SkyCoord": (
        lambda: need("astropy.coordinates").SkyCoord(*POINTS.T, unit="deg"),
        lambda c: c.galactic.l.deg,
    ),
}
torch = need("torch")
DEVICE, BRAIN = WAYS["device"], md.cpu_device(dtype="bfloat16")


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize("name", HOST_ONLY)
def test_what_works_only_on_the_host_stays_whole(name, target):
    (make, use), dev = HOST_ONLY[name], DEVICES[target]()
    out = moved(lambda: {"object": make(), "x": POINTS}, dev)
    assert out["x"] is not POINTS
    np.testing.assert_equal(use(pickle.loads(pickle.dumps(out["object"]))), use(make()))
    assert md.get_device(out) == dev
    assert "x['object']" in md.describe(out).left_alone[-1].path or name == "Pipeline"
    with pytest.raises(md.DeviceError, match="left behind"):
        out | dev.with_options(strict=True)


def test_results_and_quantities_are_data():
    result = need("scipy.optimize").OptimizeResult(x=POINTS)
    bunch, length = need("sklearn.utils").Bunch(data=POINTS), POINTS * need("astropy.units").m
    result, bunch, length = (result, bunch, length) | DEVICES["cast"]()
    assert result.x.dtype == bunch.data.dtype == length.dtype == "float32"
    assert str(length.unit) == "m"


def test_an_estimator_that_declares_the_array_api_converts(monkeypatch):
    sklearn, torch = need("sklearn"), need("torch")

    def make():
        return need("sklearn.decomposition").PCA(1, svd_solver="full").fit(POINTS)

    model, expected = moved(make, md.cpu_device(library="torch")), make().transform(POINTS)
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    with sklearn.config_context(array_api_dispatch=True):
        torch.testing.assert_close(model.transform(torch.tensor(POINTS)), torch.tensor(expected))


@pytest.mark.parametrize("target", ["cast", "jax"])
@pytest.mark.parametrize("kind", ["DataArray", "Dataset"])
def test_xarray(kind, target):
    xr, dev = need("xarray"), DEVICES[target]()

    def make():
        array = xr.DataArray(POINTS, {"t": np.arange(12) / 7}, ("t", "xy"), "p", {"unit": "m"})
        return array if kind == "DataArray" else array.to_dataset()

    out = moved(make, dev)
    array = out if kind == "DataArray" else out["p"]
    assert type(dev(make())) is type(out) is getattr(xr, kind)
    assert (md.get_device(out), md.get_device(make())) == (dev, md.cpu_device())
    assert (array.dtype, array.t.dtype, array.attrs) == ("float32", "float64", {"unit": "m"})
    assert np.asarray(array.sel(t=1 / 7).data).tolist() == POINTS[1].astype("float32").tolist()
    assert type(array.mean("t").data) is type(POINTS | dev)
    with pytest.raises(md.DeviceError, match="can't hold a Tensor"):
        make() | DEVICES["torch"]()


def test_anndata():
    def make():
        sparse = need("scipy.sparse").csr_matrix(POINTS)
        data = need("anndata").AnnData(sparse, obsm={"pca": POINTS}, layers={"counts": POINTS})
        data.obs["label"], data.raw = LABELS, data
        return data

    out = moved(make, DEVICES["cast"]())[:3].copy()
    assert out.X.dtype == out.obsm["pca"].dtype == out.layers["counts"].dtype == "float32"
    assert (out.obs["label"].tolist(), out.raw.X.dtype) == ([0, 1, 0], "float64")
    source = make()
    for target in ("jax", "torch"):
        with pytest.raises(md.DeviceError, match="is an AnnData, which can't hold"):
            source | DEVICES[target]().with_options(dtype="float32")
    assert source.obsm["pca"].tolist() == POINTS.tolist()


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
