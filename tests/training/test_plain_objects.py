"""Plain objects that hold tensors or models, beside other data."""

import copy
import dataclasses
import types

import numpy as np
import pytest
from support import need, other_float

import mldevices as md

torch = need("torch")
nn = torch.nn
HALF = md.cpu_device(dtype="float16")


def form(x):
    return x.device, x.dtype


def test_an_object_that_holds_a_model_keeps_its_numpy_data(place):
    dev = place.with_options(library=None, dtype=other_float(place))
    helper = types.SimpleNamespace(device=torch.device("cpu"), dtype="float32", log=[np.ones(1)])
    agent = types.SimpleNamespace(nets=[nn.Linear(1, 1)], scratch=np.ones(1, "f4"), helper=helper)
    apart = types.SimpleNamespace(device="cpu")
    moved, data, same = (agent, np.ones(1, "f4"), apart) | dev
    assert moved.scratch is agent.scratch and moved.helper.log[0] is helper.log[0]
    assert (moved.helper.device, moved.helper.dtype) == (place, "float32")
    assert (
        other_float(place) in str(data.dtype)
        and same is apart
        and helper.device == torch.device("cpu")
    )
    assert torch.is_tensor(dev(agent, library="torch").scratch)
    agent.nets[0].cpu()
    assert dev(agent, skip="helper").helper.device == torch.device("cpu")


class Result:
    def __init__(self, boxes):
        self.picture, self.boxes = np.ones(2), boxes

    def to(self, device):
        raise NotImplementedError


def test_numpy_data_beside_tensors_stays_unless_a_library_is_asked_for(wide, either_path):
    wide = wide.with_options(dtype=other_float(wide))
    dev, source = wide.with_options(library=None), Result([torch.ones(1)])
    out = source | dev
    assert out.picture is source.picture
    assert md.get_device(out) == dev
    assert form((source | wide).picture) == form(out.boxes[0])
    assert md.get_device(Result(np.ones(1)) | dev) == dev


def test_a_copied_object_has_its_own_lists_sets_and_dicts(either_path):
    Sample = dataclasses.make_dataclass("Sample", ["x", "names", "fields", "info", "again"])
    for make in (Sample, lambda *values: types.SimpleNamespace(**vars(Sample(*values)))):
        for is_shared in (False, True):
            names = ["a"]
            source = make(np.ones(1), names, {"x"}, {"sizes": [1]}, names if is_shared else None)
            before, out = copy.deepcopy(vars(source)), source | HALF
            out.names.append("b"), out.fields.add("y"), out.info["sizes"].append(2)
            assert str(vars(source)) == str(before)
            assert out.again is (out.names if is_shared else None)


def test_a_field_that_is_kept_on_the_host_comes_home(place):
    Scan = dataclasses.make_dataclass("Scan", ["voxels", "affine"])
    md.register_fields(Scan, keep_on_host="affine")
    home = Scan(torch.ones(1) | place, torch.ones(1) | place) | HALF
    assert (home.voxels.dtype, form(home.affine)) == (torch.float16, form(torch.ones(1)))


def test_strict_asks_a_dtype_function_about_a_hidden_array():
    hidden = type("Hidden", (), {"__del__": lambda self: None})()
    hidden.x = np.ones(1)
    md.cpu_device(dtype=lambda path, leaf: None, strict=True)([hidden])
    with pytest.raises(md.DeviceError, match=r"x\[0\] \(Hidden\) holds an array"):
        md.cpu_device(dtype=lambda path, leaf: "float16", strict=True)([hidden])


def test_a_class_that_is_declared_after_a_move():
    jax = need("jax")
    cls = dataclasses.make_dataclass("Late", ["x", "table"])
    x = cls(np.ones(1), np.ones(1))
    assert (x | HALF).table.dtype == "float16"
    jax.tree_util.register_dataclass(cls, ["x"], ["table"])
    assert (x | HALF).table is x.table
