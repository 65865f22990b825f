"""A device in other tools' hands: configs, command lines and type checkers."""

import argparse
import dataclasses
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, need, run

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
    assert Settings(device=str(dev)).model_dump() == {"device": str(dev), "host": None}
    again = Settings.model_validate_json(Settings(device=dev, host="cpu").model_dump_json())
    assert (again.device, again.host) == (dev, md.cpu_device())
    assert Settings.model_json_schema()["properties"]["device"]["type"] == "string"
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


def test_a_file_that_keeps_only_the_place_says_so(fresh):
    half = md.cpu_device(dtype="half")
    with pytest.warns(md.DeviceWarning, match="only the place .* without dtype"):
        md.set_gpu_backend(half)
    with pytest.warns(md.DeviceWarning, match="pydantic writes only the place"):
        assert need("pydantic").TypeAdapter(md.Device).dump_json(half) == b'"cpu"'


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
