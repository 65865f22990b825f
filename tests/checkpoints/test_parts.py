"""`key=`, and weights that lie beside objects which `load` won't make."""

import argparse
import collections
import dataclasses
import enum
import os
import pathlib

import numpy as np
import pytest
from support import TORCH_TARGETS, device_or_skip, need, needs_the_old_format

import mldevices as md

torch, safetensors = need("torch"), need("safetensors.torch")
CPU = md.cpu_device()


@pytest.fixture(params=TORCH_TARGETS)
def place(request):
    return device_or_skip(request.param)


class Trap:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("ran"),)


class Settings(dict):
    def __setstate__(self, state):
        pathlib.Path("ran").touch()


@dataclasses.dataclass(slots=True)
class Config:
    mode: object


Mode = enum.Enum("Mode", "FAST")


def beside():
    settings = Settings(rate=0.1)
    settings.name = "run"
    return {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        "config": Config(Mode.FAST),
        "settings": settings,
        "losses": collections.deque([1.0, 2.0]),
        "counts": collections.defaultdict(list, a=[1]),
        "trap": Trap(),
    }


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_load_beside_other_classes(place, zipped):
    zipped or needs_the_old_format()
    model, ema = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    run = {**beside(), "model": model.state_dict()}
    torch.save(run, "a.pt", _use_new_zipfile_serialization=zipped)
    run["more"] = [{"ema": ema.state_dict()}]
    torch.save(run, "b.pt", _use_new_zipfile_serialization=zipped)
    allowed, x = torch.serialization.get_safe_globals(), torch.ones(2)

    filled = md.load("a.pt", place, into=torch.nn.Linear(2, 2))
    torch.testing.assert_close(filled(x | place).cpu(), model(x))
    filled = md.load("b.pt", place, into=filled, key="more.0.ema")
    torch.testing.assert_close(filled(x | place).cpu(), ema(x))
    part = md.load("b.pt", place, key="model")
    open("b.pt", "w").close()
    torch.testing.assert_close(part | CPU, model.state_dict())
    assert not os.path.exists("ran") and {*torch.serialization.get_safe_globals()} == {*allowed}


def test_one_error_lists_every_class():
    torch.save(beside(), "a.pt")
    with pytest.raises(md.DeviceError, match="key= or into=") as caught:
        md.load("a.pt", CPU)
    names = ("argparse.Namespace", "Config", "Mode", "Settings", "deque", "defaultdict", "Path")
    assert all(name in str(caught.value) for name in names) and not os.path.exists("ran")


class Extra(torch.nn.Module):
    def get_extra_state(self):
        return {"config": Config(1)}

    def set_extra_state(self, state):
        self.state = state


def test_no_stand_in_is_given_out():
    tagged = torch.ones(1)
    tagged.config = Config(1)
    hidden = {"tagged": tagged, "class": [Config], "key": {Config: 1}, "net": Extra().state_dict()}
    torch.save(beside() | hidden, "a.pt")
    for key in [*beside(), *hidden, "args.lr"]:
        with pytest.raises(md.DeviceError, match="would run"):
            md.load("a.pt", CPU, key=key)
    with pytest.raises(md.DeviceError, match="would run"):
        md.load("a.pt", CPU, into=(model := Extra()))
    assert not hasattr(model, "state")


@pytest.mark.parametrize(
    "save", [torch.save, safetensors.save_file, lambda x, f: np.savez(f, **x)], ids=range(3)
)
def test_a_key_is_also_a_prefix_of_names(save):
    state = {"g.a.w": torch.ones(1), "g.b": torch.zeros(1), "gg.b": torch.ones(1)}
    save(state, "a.npz")
    part = md.load("a.npz", md.cpu_device(library="numpy", dtype={"b": "float16"}), key="g")
    assert {k: (x.tolist(), x.dtype) for k, x in part.items()} == {
        "a.w": ([1], "float32"),
        "b": ([0], "float16"),
    }
    assert md.load("a.npz", CPU, key="g.b").tolist() == [0]
    with pytest.raises(md.DeviceError, match=r"nothing under key='d'.* 'g', 'gg'"):
        md.load("a.npz", CPU, key="d")
    with pytest.raises(md.DeviceError, match="key= takes text"):
        md.load("a.npz", CPU, key=["g"])


def test_safetensors_notes_make_no_tensor():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 4, False) for name in "ab"})
    model.b.weight = torch.nn.Parameter(model.a.weight.data[2:])
    safetensors.save_model(model, "m")
    torch.testing.assert_close(md.load("m", CPU), safetensors.load_file("m"))


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_saved_tensor_keeps_its_attributes(place, dtype):
    x = torch.ones(2)
    x.unit, x.scale = "m", torch.tensor([3.0])
    torch.save({"x": x, "y": torch.ones(2)}, "a.pt")
    got = md.load("a.pt", CPU.with_options(dtype=dtype) if dtype else place)["x"]
    open("a.pt", "w").close()
    assert (type(got), got.unit, got.scale.tolist()) == (torch.Tensor, "m", [3])


@pytest.mark.parametrize(
    "kind", ["csr_array", "csc_matrix", "coo_array", "dia_matrix", "bsr_array"]
)
def test_scipys_file_gives_the_matrix(kind):
    sparse = need("scipy.sparse")
    matrix = getattr(sparse, kind)(np.eye(2))
    sparse.save_npz("m.npz", matrix)
    got = md.load("m.npz", md.cpu_device(dtype="float32"))
    assert type(got) is type(matrix) and got.dtype == "float32"
    assert (got @ np.array([1, 2])).tolist() == [1, 2]
    np.savez("other.npz", format="mine", shape=[1], data=[2])
    assert md.load("other.npz", CPU)["data"].tolist() == [2]
