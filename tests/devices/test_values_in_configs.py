"""A device in other tools' hands: configs, command lines and type checkers."""

import argparse
import copy
import dataclasses
import functools
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, need, python, run

import mldevices as md


@dataclasses.dataclass
class Config:
    device: md.Device
    rate: float = 0.1


def test_a_device_is_opaque_to_those_who_open_dataclasses(dev):
    torch = need("torch")
    assert dataclasses.asdict(Config(dev))["device"] is dataclasses.astuple(Config(dev))[0] is dev
    mover = need("lightning_fabric.utilities").move_data_to_device
    moved = mover({"x": torch.ones(1), "config": Config(dev)}, md.cpu_device())
    assert moved["config"].device is dev


def test_hydra_passes_one_through(dev):
    instantiate = need("hydra.utils").instantiate
    assert instantiate({"_target_": "builtins.dict"}, device=dev)["device"] is dev
    nested = {"_target_": "builtins.dict", "device": {"_target_": "mldevices.cpu_device"}}
    assert instantiate(nested)["device"] == md.cpu_device()


def test_a_pydantic_field_reads_and_writes_a_spec(dev):
    pydantic = need("pydantic")

    class Settings(pydantic.BaseModel):
        device: md.Device
        host: md.CPUDevice | None = None

    assert Settings(device=dev).device is dev
    assert Settings(device="cpu").model_dump() == {"device": "cpu", "host": None}
    again = Settings.model_validate_json(Settings(device=dev, host="cpu").model_dump_json())
    assert (again.device, again.host) == (dev, md.cpu_device())
    assert {"type": "string"} in Settings.model_json_schema()["properties"]["device"]["anyOf"]
    with pytest.raises(pydantic.ValidationError, match="Did you mean 'cuda'"):
        Settings(device="cdua")
    with pytest.raises(pydantic.ValidationError, match="not a CPUDevice"):
        Settings(device=dev, host=md.CUDADevice())


def test_a_typo_is_a_usage_error(capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", type=md.as_device, default="cpu")
    assert parser.parse_args([]).device == md.cpu_device()
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["--device", "cdua"])
    assert "--device: Unknown backend 'cdua'. Did you mean 'cuda'?" in capsys.readouterr().err
    with pytest.raises(md.DeviceError) as caught:
        md.as_device("cdua")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_what_people_type(opencl):
    with md.use_device("opencl"):
        found = [md.as_device(spec) for spec in (None, 0, "0", 1, " 1 ")]
        assert list(map(str, found)) == ["opencl:0"] * 3 + ["opencl:1"] * 2
        for spec in (True, -1, 7):
            with pytest.raises(md.DeviceError, match="ndex"):
                md.as_device(spec)
    assert list(map(str, md.available_devices("opencl"))) == ["opencl:0", "opencl:1"]
    assert md.available_devices("cpu") == [md.cpu_device()]


@pytest.mark.slow
def test_type_checkers_catch_a_misspelt_option_and_keep_an_item_type():
    need("mypy"), need("torch")
    Path("user.py").write_text("""\
from typing import assert_type
from torch import Tensor
from torch.utils.data import DataLoader
import mldevices as md
dev = md.gpu_device("free", dtype="float16", min_memory="1GiB", quiet=True)
def use(loader: DataLoader[dict[str, Tensor]]) -> None:
    assert_type(loader | dev, md.DeviceIterator[dict[str, Tensor]])
md.gpu_device(dtpye="float16")
md.cpu_device(libary="torch")
dev([1], memory_fromat="contiguous")
dev.with_options(strict="yes")
""")
    checker = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    lines = run(*checker, env={"MYPYPATH": str(ROOT), "PYTHONPATH": ""}).stdout.splitlines()
    assert {int(line.split(":")[1]) for line in lines if ": error:" in line} == {8, 9, 10, 11}


def test_a_file_that_keeps_only_the_place_refuses_options(fresh):
    path = md.set_gpu_backend("auto")
    with pytest.raises(md.DeviceError, match=r"only a place.* would lose dtype"):
        md.set_gpu_backend(md.cpu_device(dtype="half"))
    assert "auto" in path.read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "half"},
        {"dtype": {"*norm*": None, "*": "bfloat16"}, "skip": ["a", "b.*"]},
        {"scalars": (float, int), "strict": True, "share": False},
        {"library": "numpy", "memory_format": "channels_last", "non_blocking": True},
    ],
)
def test_options_survive_pydantics_json(options):
    adapter, dev = need("pydantic").TypeAdapter(md.Device), md.cpu_device(**options)
    assert repr(adapter.validate_json(adapter.dump_json(dev))) == repr(dev)
    assert repr(adapter.validate_python(adapter.dump_python(dev))) == repr(dev)


def test_what_json_cannot_hold_is_refused():
    adapter = need("pydantic").TypeAdapter(md.Device)
    with pytest.raises(ValueError, match=r"skip=.* can't be written as JSON"):
        adapter.dump_json(md.cpu_device(skip=lambda path, leaf: True))
    with pytest.raises(ValueError, match="names no device"):
        adapter.validate_python({"dtype": "half"})


def test_a_saved_config_opens_without_mldevices():
    torch = need("torch")
    devices = [md.cpu_device(), md.CUDADevice(1), md.ROCmDevice(0), md.MetalDevice()]
    torch.save({"config": {"devices": devices}}, "run.pt")
    printed = python("""
        import sys, torch
        sys.modules["mldevices"] = None
        print(*map(repr, torch.load("run.pt")["config"]["devices"]))
    """)
    expected = map(torch.device, ["cpu", "cuda:1", "cuda:0", "mps:0"])
    assert printed.split() == " ".join(map(repr, expected)).split()


def test_what_is_more_than_a_torch_device_is_saved_whole():
    torch, plain = need("torch"), md.cpu_device()
    ours = [md.cpu_device(dtype="half"), md.OpenCLDevice(1), md.UnknownDevice()]
    torch.save(ours, "run.pt")
    assert repr(torch.load("run.pt")) == repr(ours)
    torch.save([plain.adaptor, iter([np.ones(1)]) | plain], "run.pt")
    adaptor, loader = torch.load("run.pt", weights_only=False)
    assert adaptor(next(loader)) == 1
    assert copy.copy(plain.adaptor) == plain.adaptor
    for twin in (copy.deepcopy(plain), pickle.loads(pickle.dumps(plain))):
        assert type(twin) is md.CPUDevice


@pytest.mark.parametrize(
    ("dev", "names"),
    [
        (md.CPUDevice(), "cpu"),
        (md.CUDADevice(1), "cuda:1 cuda"),
        (md.ROCmDevice(0), "cuda:0 cuda rocm:0 rocm"),
        (md.MetalDevice(), "mps:0 mps metal:0 metal"),
        (md.OneAPIDevice(1), "xpu:1 xpu oneapi:1 oneapi"),
        (md.OpenCLDevice(1), "opencl:1 opencl"),
    ],
    ids=repr,
)
def test_a_device_equals_the_texts_that_name_it(dev, names):
    names = names.split()
    assert str(dev) == f"{dev}" == f"{dev!s}" == names[0]
    for text in {*names, "cpu", "cuda", "cuda:0", "cuda:1", "mps", "xpu:0", "", "gpu", "cud"}:
        assert (dev == text, text == dev, dev in (text,)) == (text in names,) * 3
        assert (dev != text, text != dev) == (text not in names,) * 2


def test_each_dtype_gets_its_own_trace():
    jax = need("jax")
    cast = jax.jit(lambda x, dev: x | dev, static_argnums=1)
    inside = jax.jit(lambda x, config: x | config[0], static_argnums=1)
    cached, x = functools.cache(lambda dev: x | dev), jax.numpy.ones(1)
    for dtype in ("bfloat16", None, "float16", "float32", "bfloat16"):
        dev = md.xla_device(dtype=dtype)
        results = cast(x, dev), inside(x, (dev, 1)), cached(dev)
        assert {result.dtype.name for result in results} == {dtype or "float32"}
        assert md.get_device(x | dev) == dev


def test_a_name_for_the_log(dev):
    assert (dev.name and dev.name != str(dev)) or dev.backend == "plugin"


def test_errors_are_short_and_have_a_way_out():
    with pytest.raises(md.DeviceError, match="The host is 'cpu'"):
        md.as_device(-1)
    jax = need("jax")
    rows = md.xla_device(jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d")))
    with pytest.raises(md.DeviceError, match="drop_last=True"):
        list(iter([np.ones(2, "float32"), np.ones(1, "float32")]) | rows)
    faults = [
        lambda: md.get_device([np.ones(2, "float32") | rows, np.ones(2)]),
        lambda: np.ones(2) | rows.with_options(dtype="preserve"),
        lambda: rows.native("pyopencl"),
    ]
    for fault in faults:
        with pytest.raises(md.DeviceError, match=r"xla:P\(d\)/2"):
            fault()


TYPED = """\
from typing import Any, assert_type
import numpy as np
import torch
import mldevices as md
dev, x = md.gpu_device(), torch.ones(3)
torch.nn.Linear(1, 1, device=dev).to(dev), torch.zeros(1, device=dev).to(dev), torch.device(dev)
torch.load("run.pt", map_location=dev)
torch.mul(x, np.hanning(3) | md.like(x))
assert_type(x | dev, torch.Tensor)
assert_type(x | md.cpu_device(dtype="float16", skip=["*.ids"]), torch.Tensor)
assert_type(x | md.Adaptor(dtype="float16"), torch.Tensor)
assert_type(x | md.cpu_device(library="numpy"), Any)
assert_type(x | md.gpu_device(library="jax", quiet=True), Any)
assert_type(dev(x, library="numpy"), Any)
assert_type(dev.index, int)
assert_type(md.load("run.pt", dev, into=torch.nn.Linear(1, 1)), torch.nn.Linear)
md.gpu_device(dtpye="float16")
"""


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_take_it_in_torchs_calls(checker):
    need(checker), need("torch")
    Path("user.py").write_text(TYPED)
    Path("pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    flags = {"mypy": ["--follow-imports=silent"], "pyright": ["--pythonpath", sys.executable]}
    env = {"MYPYPATH": str(ROOT), "PYTHONPATH": "", "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    printed = run(sys.executable, "-m", checker, *flags[checker], "user.py", env=env).stdout
    assert set(re.findall(r"user.py:(\d+):.* error:", printed)) == {"17"}, printed
