"""Which moves take the fast path. `test_fast_and_compiled` and `test_properties` check results."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from support import need

import mldevices as md
from mldevices.adaptors import fast
from mldevices.devices.options import OPTIONS

torch = need("torch")
HALF = md.cpu_device(dtype="float16")
T = torch.ones(2)
Box = dataclasses.make_dataclass("Box", ["x"])
Placed = dataclasses.make_dataclass("Placed", ["x", "device"])

TAKEN = {
    "a tensor": T,
    "nested built-ins": {"x": [T, (np.ones(2), 1)], "names": ["a"], "none": None},
    "a dataclass": Box(T),
    "a named tuple": collections.namedtuple("Pair", "x y")(T, T),
    "a namespace": types.SimpleNamespace(x=T),
    "a state dict": torch.nn.BatchNorm1d(2).state_dict(),
    "views": [T, T[:1]],
}
DECLINED = {
    "a module": torch.nn.Linear(1, 1),
    "a parameter": [torch.nn.Parameter(T)],
    "an optimizer's state": {"state": {}, "param_groups": [], "x": T},
    "a device attribute": Placed(T, "cpu"),
    "a shared container": [[T]] * 2,
    "a closure": (lambda x: lambda: x)(T),
    "a sparse tensor": [torch.eye(2).to_sparse()],
    "a masked array": [np.ma.ones(2)],
    "a loader": [torch.utils.data.DataLoader([])],
}
OTHER_OPTIONS = {
    "scalars": True,
    "skip": lambda path, leaf: False,
    "strict": True,
    "memory_format": "contiguous",
    "copy": True,
    "share": False,
    "dtype": lambda path, leaf: None,
}


def takes(x, dev):
    return fast.try_move(x, dev) is not fast.DECLINED


@pytest.mark.parametrize("name", TAKEN | DECLINED)
def test_the_types_that_it_takes(name):
    dev = HALF.with_options()
    assert [takes((TAKEN | DECLINED)[name], dev) for _ in range(2)] == [name in TAKEN] * 2


def test_the_options_that_it_takes():
    assert set(OPTIONS) == fast.OPTIONS | set(OTHER_OPTIONS)
    assert takes([T], md.cpu_device(dtype="float16", library="numpy", non_blocking=True))
    for name, value in OTHER_OPTIONS.items():
        assert not takes([T], md.cpu_device(**{name: value})), name


def test_a_model_that_is_there_is_still_searched():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    assert model | md.cpu_device() is model
    model[0].table = {"on the meta device": torch.ones(1, device="meta")}
    with pytest.raises(md.DeviceError, match="meta tensor"):
        model | md.cpu_device()


def test_one_object_gives_one_result_beside_its_alias(either_path):
    alias = T.detach()
    _, first, second = [T, alias, alias] | HALF
    assert first is second


def test_a_fault_of_its_own_is_not_swallowed(monkeypatch):
    monkeypatch.setattr(fast, "rebuild", None)
    with pytest.warns(md.DeviceWarning, match="second try, after TypeError"):
        assert ([T] | HALF)[0].dtype == torch.float16
    with pytest.raises(md.DeviceWarning):  # As in every other test.
        [T] | HALF
