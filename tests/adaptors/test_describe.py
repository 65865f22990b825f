import numpy as np
from support import need

import mldevices as md


def test_rows_totals_and_what_is_left_alone(dev):
    w = np.ones((2, 3), "float32") | dev
    host = np.int8([1])
    found = md.describe({"w": [w, w], "host": host, "objects": np.array([None]), "s": ["a"] * 99})
    assert found.rows[0] == ("x['w'][0]", dev.adaptor.library, str(dev), "float32", (2, 3), 24)
    assert found.totals == ({"cpu": 25} if dev == md.cpu_device() else {str(dev): 24, "cpu": 1})
    assert found.left_alone == (
        ("x['objects']", "ndarray", "an array of Python objects"),
        ("x['s']", "list", "99 strings or numbers"),
    )


def test_special_arrays(dev):
    sparse = need("scipy.sparse").eye_array(10**5, dtype="float32", format="coo")
    data = [sparse, np.array(["ab"]), np.ma.array(np.float32([1]), mask=[True])] | dev
    rows = md.describe(data).rows
    assert [(row.device, row.shape) for row in rows] == [(str(dev), x.shape) for x in data]
    assert [row.dtype for row in rows[::2]] == ["float32 (coo)", "float32 (masked)"]
    assert 12 * 10**5 <= rows[0].bytes <= 20 * 10**5


def test_a_training_run():
    torch = need("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    found = md.describe((optimizer, model))
    assert [row.path for row in found.rows] == [
        "x[1][0].weight",
        "x[0].state[0]['exp_avg']",
        "x[0].state[0]['exp_avg_sq']",
    ]
    assert [(row.path, row.why) for row in found.left_alone] == [
        ("x[0].state[0]['step']", "the optimizer needs it on the host")
    ]


def test_names_stay_text():
    class Key:
        def __repr__(self):
            return "<img>\x1b[2J\n"

    holder = type("<b>\x07", (), {})()
    setattr(holder, "<script>\x1b]0;\u202e", np.ones(1))
    hidden = type("<i>\x9b", (Exception,), {})()
    found = md.describe({Key(): holder, "\x1b<u>": hidden})
    for text in (str(found), found._repr_html_()):
        assert text.replace("\n", "").isprintable()
    for tag in ("img", "script", "i", "u"):
        assert f"<{tag}>" not in found._repr_html_()
        assert f"&lt;{tag}&gt;" in found._repr_html_()


def test_what_a_move_would_do(opencl):
    w = np.ones((2, 3))
    data = {
        "w": w,
        "t": w.T,
        "ids": np.int32([1]),
        "skipped": w + 1,
        "there": np.int8([1]) | opencl,
    }
    dev = opencl.with_options(dtype="float32", skip=lambda path, leaf: "skipped" in path)
    found = md.describe(data, dev)
    assert found.steps == (
        ("x['w']", "move to opencl:0, convert to pyopencl, cast to float32", 24),
        ("x['t']", "move to opencl:0, convert to pyopencl, cast to float32", 24),
        ("x['ids']", "move to opencl:0, convert to pyopencl", 4),
        ("x['skipped']", "skipped", 0),
        ("x['there']", "nothing", 0),
    )
    assert found.needed == 52
    assert "bytes needed" in str(found)


def test_a_preview_changes_nothing_and_foresees_failure(opencl):
    model = need("torch").nn.Linear(2, 2, bias=False)
    assert md.describe(model, md.cpu_device(dtype="float64")).steps == (
        ("x.weight", "cast to float64", 32),
    )
    assert md.describe(model, opencl).steps[0].action.startswith("fails: belongs to an object")
    assert model.weight.element_size() == 4


def test_a_sharding_prints_in_a_few_characters():
    jax = need("jax")
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "data")
    dev = md.xla_device(jax.NamedSharding(mesh, jax.P("data")))
    x = np.ones(2, "float32")
    text = str(md.describe([x, x | dev], dev))
    assert "data" in text
    assert max(map(len, text.splitlines())) < 80
