"""Libraries and backends that other packages add."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import PLUGINS, ROOT, need, python, succeed

import mldevices as md
from mldevices import plugins

NPU = """
import numpy as np
from mldevices.plugins import ArrayLibrary

class Buffer:
    shape = ()
    def __init__(self, values, place):
        self.values, self.place, self.shape = values, place, values.shape

class Plugin(ArrayLibrary):
    array = Buffer
    def dtype(self, x): return x.values.dtype.name
    def place(self, x): return x.place
    def holds(self, dtype, place): return dtype != "float64"
    def export(self, x): return x.values
    def upload(self, host, place): return Buffer(host, place)
    def places(self): return ["npu:0", "npu:1"]
"""


def install(name, source, target="Plugin"):
    """Lay a package out as pip would, beside the script."""
    Path(f"{name}.py").write_text(source)
    folder = Path(f"{name}-1.0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[mldevices.plugins]\n{name} = {name}:{target}\n")


@pytest.mark.parametrize("how", ["entry point", "call"])
def test_a_backend(how):
    install("acme", NPU) if how == "entry point" else Path("acme.py").write_text(NPU)
    python(f"""
        import pickle, numpy as np, mldevices as md, pytest
        if {how == "call"}:
            import acme
            md.get_device(acme.Buffer(np.ones(1), "npu:0"))  # This is not held against it.
            md.plugins.register(acme.Plugin)
        dev, a = md.as_device("npu:1"), np.float32([1, 2])
        there = {{"a": a, "again": a}} | dev.with_options(dtype="float16")
        a += 1
        assert there["a"] is there["again"] and there["a"].place == "npu:1"
        assert md.get_device(there) == dev == pickle.loads(pickle.dumps(dev))
        assert (there | dev) is there
        assert (there | md.as_device("npu"))["a"].place == "npu:0"
        back = (there | md.cpu_device())["a"]
        assert (back.dtype, back.tolist()) == ("float16", [1, 2])
        with pytest.warns(md.DeviceWarning, match="acme cannot hold on npu:1"):
            np.ones(1) | dev
        with pytest.raises(md.DeviceError, match="its places are: npu:0, npu:1"):
            md.as_device("npu:2")
        assert [b.values[0] for b in (np.int32([i]) for i in range(3)) | dev] == [0, 1, 2]
        assert md.default_device_rng(dev, 0).normal(3).place == "npu:1"
        assert dev in md.available_devices()
        assert md.gpu_device(backend="npu", index=1) == md.gpu_device(1, library="acme") == dev
        assert md.gpu_device(quiet=True) != md.as_device("npu")
        dev.synchronize(), dev.empty_cache(), dev.memory_info()
    """)


def test_a_backend_can_be_configured():
    install("acme", NPU)
    Path("mldevices.toml").write_text('backend = "npu:1"')
    assert python("import mldevices; print(mldevices.gpu_device())") == "npu:1\n"


def test_entry_points_are_read_only_when_needed():
    install("acme", NPU)
    install("other", "raise SystemExit('loaded')")
    python("""
        import dataclasses, sys, numpy as np, mldevices as md
        Box = dataclasses.make_dataclass("Box", ["x"])
        [Box(np.ones(1))] | md.gpu_device(backend="cpu", dtype="float16")
        assert "importlib.metadata" not in sys.modules
        import acme
        assert str(md.get_device(acme.Buffer(np.int32([1]), "npu:1"))) == "npu:1"
    """)


@pytest.mark.slow
def test_a_broken_plugin_is_a_reason():
    install("acme", NPU)
    install("damaged", "class Array:\n    shape = ()\n")
    install("asleep", NPU.replace('return ["npu:0", "npu:1"]', "raise OSError('no driver')"))
    report = json.loads(succeed(sys.executable, "-m", "mldevices", "--json"))["backends"]
    found = {entry["library"]: entry for entry in report}
    assert [device["spec"] for device in found["acme"]["devices"]] == ["npu:0", "npu:1"]
    assert "damaged:Plugin is broken: AttributeError" in found["damaged"]["reason"]
    assert (found["asleep"]["reason"], found["asleep"]["version"]) == ("OSError: no driver", "1.0")
    python("""
        import damaged, mldevices as md, pytest
        assert md.as_device("npu:1") in md.available_devices()
        with pytest.raises(md.DeviceError, match="damaged:Plugin is broken"):
            md.cpu_device(library="damaged")
        with pytest.raises(md.DeviceError, match="damaged:Plugin is broken"):
            md.get_device(damaged.Array())
    """)


def test_what_is_no_plugin_is_refused():
    methods = dict.fromkeys(["dtype", "place", "holds", "export", "upload"], print)
    for attributes, message in [
        ({"array": np.ndarray}, "abstract method"),
        (methods, "set its `array`"),
        (methods | {"array": np.ndarray}, "a library that mldevices lacks"),
        (methods | {"array": Path}, "must have one of shape"),
    ]:
        with pytest.raises(md.DeviceError, match=message):
            plugins.register(type("Plugin", (plugins.ArrayLibrary,), attributes))


def test_the_example_is_short_and_casts_lazily():
    need("mldevices_dask")
    source = (ROOT / "examples" / "mldevices-dask" / "mldevices_dask.py").read_text()
    assert len(source.splitlines()) < 80
    assert source in (ROOT / "docs" / "library-authors.md").read_text()
    huge = need("dask.array").ones(2**40, chunks=2**30)
    assert (huge | md.cpu_device(dtype="float16")).dtype == "float16"


@pytest.mark.slow
@pytest.mark.skipif(bool(PLUGINS), reason="this is that run")
def test_the_example_passes_the_contract_suite():
    need("mldevices_dask")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "dask"]
    env = {"TEST_PLUGIN": "dask@cpu", "TEST_REQUIRE": "dask@cpu"}
    assert " passed" in succeed(*command, ROOT / "tests" / "contract", env=env, timeout=900)


@pytest.mark.parametrize("how", ["entry point", "call"])
def test_a_greedy_pipe_and_the_optional_methods(how):
    source = NPU.replace("    shape = ()\n", "    shape = ()\n    def __or__(self, other): 1 / 0\n")
    source += "    def synchronize(self, place): waited.append(place)\n"
    source += "    def memory_info(self, place): return 1, 2\nwaited = []\n"
    install("acme", source) if how == "entry point" else Path("acme.py").write_text(source)
    python(f"""
        import acme, numpy as np, mldevices as md, pytest
        if {how == "call"}:
            md.plugins.register(acme.Plugin)
        dev, x = md.as_device("npu:1"), acme.Buffer(np.float32([1]), "npu:0")
        assert (x | dev).place == "npu:1" and (x | md.cpu_device()).tolist() == [1]
        assert (x | md.Adaptor(dtype="half")).values.dtype == "float16"
        with pytest.raises(ZeroDivisionError):
            x | x
        dev.synchronize()
        assert acme.waited == ["npu:1"] and dev.memory_info().total == 2
    """)
