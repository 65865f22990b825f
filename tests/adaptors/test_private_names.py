"""A library may rename any private name. Each is hidden in turn: only its feature may fail."""

import ast
import contextlib
import importlib
import re
import types

import numpy as np
import pytest
from support import HOME, ROOT, assert_same, device_or_skip, need, script
from support.private import NAMES, hidden

import mldevices as md

A = np.arange(6, dtype="float32").reshape(2, 3)
HALF = md.cpu_device(dtype="float16")
torch = need("torch")
nn = torch.nn


class OwnTo(nn.Linear):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


def refused_without(hidden_name, *needed, match):
    is_needed = hidden_name.rpartition(".")[2] in needed
    return pytest.raises(md.DeviceError, match=match) if is_needed else contextlib.nullcontext()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", NAMES["torch"])
def test_torch(name):
    need("torch._dynamo")
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    special = nn.Linear(3, 3)
    special.row, special.graph = special.weight[0], nn.Parameter(torch.eye(2).to_sparse())
    optimizer = torch.optim.SGD(model[0].parameters(), 1)
    leaf = torch.ones(2, 2, requires_grad=True)
    twice = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2], (2, 2), check_invariants=True)
    batches, scripted = iter(torch.utils.data.DataLoader(A)), script(nn.Linear(2, 2))
    double = md.cpu_device(dtype="float64")
    with hidden("torch", name):
        assert (A | HALF).dtype == "float16" and md.get_device([leaf]) == md.like(leaf) == "cpu"
        assert next(batches | HALF).dtype == torch.float16
        with refused_without(name, "_values", "_indices", match="can't read a sparse COO"):
            assert (twice | HOME).toarray().tolist() == [[0, 3], [0, 0]]
        sum(x.sum() for x in [leaf, leaf[0]] | double).backward()
        (model, optimizer, scripted) | double
        with refused_without(name, "_swap_tensor_impl", match="can't give a parameter another"):
            special | double
        with refused_without(name, "_apply", match=r"its own `to`.*Call that yourself"):
            assert (OwnTo(1, 1) | double).weight.dtype == torch.float64
    assert leaf.grad.tolist() == [[2, 2], [1, 1]]
    model(torch.tensor(A).double()).sum().backward()
    optimizer.step()
    assert scripted.weight.dtype == torch.float64
    wanted = torch.float32 if name.endswith("_swap_tensor_impl") else torch.float64
    assert {special.weight.dtype, special.row.dtype, special.graph.dtype} == {wanted}


@pytest.mark.parametrize("name", [n for n in NAMES["torch"] if re.search("dynamo|_base", n)])
def test_torchs_compiler(name):
    torch._dynamo.reset()
    x = torch.ones(2, 2)
    with hidden("torch", name):
        whole, row = torch.compile(lambda x: [x, x[0]] | HALF, backend="eager")(x)
    assert (row.dtype, row.data_ptr()) == (torch.float16, whole.data_ptr())


def test_torch_without_the_names_that_have_public_equals(monkeypatch):
    monkeypatch.delattr(torch, "_has_compatible_shallow_copy_type")
    monkeypatch.delattr(torch.utils.data.dataloader, "_BaseDataLoaderIter")
    importlib.reload(need("mldevices.adaptors.torch"))
    assert (nn.Linear(1, 1) | HALF).weight.dtype == torch.float16


def refused_if(is_needed, name):
    """The one feature that needs a missing name says so. For any other name it works."""
    message = f"has no .*{name.rpartition(':')[2]}.*Upgrade mldevices"
    return pytest.raises(md.DeviceError, match=message) if is_needed else contextlib.nullcontext()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in NAMES["jax"] if "tree_util" not in name])
def test_jax(name):
    jax, dev = need("jax"), device_or_skip("jax@xla:1")
    mesh = jax.sharding.Mesh(jax.devices(), ("d",))
    holder = type("Holder", (types.SimpleNamespace,), {})(x=[A + i for i in range(9)])
    with hidden("jax", name):
        there = holder | dev
        assert md.get_device(there) == dev and md.available_devices()
        assert_same((there | HOME).x[8], A + 8)
        with jax.set_mesh(mesh):
            assert (A | md.xla_device(jax.P("d"))).sharding.mesh == mesh
        with refused_if(name.endswith("thread_resources"), name), mesh:
            assert (A | md.xla_device(jax.P("d"))).sharding.mesh == mesh
        with refused_if(name.endswith("backends_are_initialized"), name):
            dev.synchronize()
        with refused_if(name.endswith("trace_state_clean"), name):
            assert md.default_device_rng(dev).normal(2).shape == (2,)


def test_jax_without_a_way_to_ask_for_pytrees(monkeypatch):
    tree_util = need("jax.tree_util")
    holder = type("Holder", (), {})()
    holder.x = A
    with hidden("jax", "jax._src.tree_util:_registry"), monkeypatch.context() as patch:
        patch.delattr(tree_util, "is_tree_node", raising=False)
        assert ([A] | HALF)[0].dtype == "float16"
        with refused_if(True, "_registry"):
            holder | HALF
    assert (holder | HALF).x.dtype == "float16"


@pytest.mark.parametrize("name", NAMES["numpy"])
def test_numpy(name):
    with hidden("numpy", name):
        assert (A | HALF).dtype == "float16"
        with refused_if(True, name):
            np.ma.array(A, mask=A > 3, fill_value=7) | HALF


@pytest.mark.parametrize("name", NAMES["pyopencl"])
def test_pyopencl_without_its_quick_read(opencl, name):
    with hidden("pyopencl", name):
        there = A | opencl
        with refused_if(True, name):
            there | HOME
    assert_same(there | HOME, A)


def test_pyopencl_without_its_quick_constructor(opencl):
    cls, there = need("pyopencl.array").Array, A | opencl
    private, real = need("mldevices.adaptors.pyopencl.private"), cls.__init__
    with contextlib.ExitStack() as stack:
        stack.callback(importlib.reload, private)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(cls, "__init__", lambda x, q, s, d, **how: real(x, q, s, d, **how))
        importlib.reload(private)
        assert_same(there | HOME, A)
        with refused_if(True, "_fast"):
            A | opencl


def test_no_other_file_uses_a_private_name():
    """A private attribute is ours if we define one of that name, or if named tuples have it."""
    files = [
        path
        for path in ROOT.glob("mldevices/**/*.py")
        if path.name != "private.py" and not {"sim", "packages"} & {*path.relative_to(ROOT).parts}
    ]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    ours = {"_replace", "_asdict", "_getframe"}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.id if isinstance(node, ast.Name) else node.attr)
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in used - ours if re.match("_[^_]", name)} == set()
    assert len(used & ours) > 50
