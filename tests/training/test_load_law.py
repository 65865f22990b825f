"""`load` equals the format's own reader and then a copy, and its result is free of the file."""

import copy
import gc
import os
import random
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from support import models, need, needs_the_old_format
from support.models import SEEDS

import mldevices as md
from mldevices import checkpoints

torch, safetensors = need("torch"), need("safetensors.torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


class Sealed:
    """No move enters an object with a finalizer."""

    def __init__(self, held):
        self.held = held

    def __del__(self):
        pass


ALLOWED = [models.Layer, *models.OVERRIDING, nn.ModuleList, nn.Linear, nn.BatchNorm1d, Sealed]


def noted(x):
    x.note = torch.rand(2)
    return x


def views():
    base = torch.rand(4, 2)
    return [base, base[1:], base.t()]


LEAVES = [
    lambda _: torch.rand(3),
    lambda _: torch.arange(3),
    lambda _: torch.rand(0),
    lambda _: views(),
    lambda _: nn.Parameter(torch.rand(2)),
    lambda _: noted(nn.Parameter(torch.rand(2))),
    lambda _: noted(torch.rand(2)),
    lambda _: {torch.rand(2): "a key"},
    lambda _: torch.arange(4).storage(),
    lambda _: torch.eye(3).to_sparse(),
    lambda _: torch.eye(3).to_sparse_csr(),
    lambda _: {"quantized": torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8)},
    lambda _: {"sealed": Sealed(torch.rand(2))},
    lambda _: np.random.rand(2).astype("float32"),
    lambda seed: models.model(seed, seed % 2, ("linear", "norm"), ("object", "data", "buffer")),
]


def structure(rng, depth=0):
    if depth == 2 or (depth and rng.random() < 0.5):
        return rng.choice(LEAVES)(rng.randrange(100))
    children = [structure(rng, depth + 1) for _ in range(rng.randint(1, 4))]
    cls = rng.choice([list, tuple, dict, OrderedDict])
    return cls(children) if cls in (list, tuple) else cls(zip("abcd", children))


def looks(x):
    if isinstance(x, nn.Module):
        return models.looks(x)
    if isinstance(x, torch.Tensor):
        values = x.dequantize() if x.is_quantized else x.detach().cpu().to_dense()
        return type(x), x.device, x.dtype, x.requires_grad, values.tolist(), looks(vars(x))
    if isinstance(x, dict):
        return type(x), [(looks(key), looks(value)) for key, value in x.items()]
    if isinstance(x, list | tuple):
        return type(x), list(map(looks, x))
    if isinstance(x, md.SparseArray):
        return x.format, looks(x | md.cpu_device())
    if isinstance(x, Sealed):
        return looks(x.held)
    return (type(x), str(x.dtype), x.tolist()) if hasattr(x, "tolist") else x


def save(format_, rng):
    """Write a file, and return what the format's own library reads from it."""
    if format_ == "old torch":
        needs_the_old_format()
    flat = {name: rng.choice(LEAVES[:3])(0) for name in "abc"}
    if format_ == "safetensors":
        safetensors.save_file(flat, "file")
        return copy.deepcopy(dict(sorted(safetensors.load_file("file").items())))
    if format_ in ("npy", "records", "npz"):
        arrays = {name: x.numpy() for name, x in flat.items()}
        with open("file", "wb") as file:
            if format_ == "npz":
                np.savez(file, **arrays)
                return arrays
            records = [*arrays.values()][: 1 if format_ == "npy" else 3]
            for x in records:
                np.save(file, x)
            return records[0] if format_ == "npy" else records
    torch.save(structure(rng), "file", _use_new_zipfile_serialization=format_ != "old torch")
    if format_ == "deflated":
        with (
            zipfile.ZipFile("file") as old,
            zipfile.ZipFile("new", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
        os.replace("new", "file")
    return torch.load("file", weights_only=False)


def is_mapped(name):
    maps = Path("/proc/self/maps")
    return maps.exists() and f"{os.path.abspath(name)}\n" in maps.read_text()


FORMATS = [
    "torch",
    "safetensors",
    "torch",
    "old torch",
    "npy",
    "torch",
    "deflated",
    "npz",
    "records",
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_load_is_the_formats_reader_and_a_copy(place, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    read = save(FORMATS[seed % len(FORMATS)], rng)
    dev = md.as_device(str(place)).with_options(
        dtype=rng.choice([None, "float16"]),
        skip=lambda path, _: not {"quantized", "sealed", "b"}.isdisjoint(path),
    )
    with torch.serialization.safe_globals(ALLOWED):
        loaded = md.load("file", dev)
    assert not is_mapped("file")
    Path("file").write_bytes(b"")
    assert looks(loaded) == looks(dev(read, copy=True))


@pytest.mark.parametrize("make", LEAVES)
def test_a_result_can_be_saved_over_its_file(make):
    torch.save({"x": make(1), "w": torch.rand(3)}, "file")
    expected = looks(md.cpu_device(copy=True)(torch.load("file", weights_only=False)))
    with torch.serialization.safe_globals(ALLOWED):
        loaded = md.load("file", "cpu")
    assert not is_mapped("file")
    torch.save(loaded, "file")
    assert looks(torch.load("file", weights_only=False)) == expected


@pytest.mark.parametrize("format_", ["safetensors", "npy", "torch"])
def test_a_function_that_keeps_a_leaf_gets_none_that_is_mapped(format_):
    save(format_, random.Random(1))
    kept = {}
    with torch.serialization.safe_globals(ALLOWED):
        md.load("file", md.cpu_device(skip=kept.__setitem__))
    gc.collect()
    assert kept and not is_mapped("file")


def test_only_what_was_hidden_is_copied_ahead(monkeypatch):
    reads, read = [], checkpoints._read
    monkeypatch.setattr(checkpoints, "_read", lambda *args: reads.append(args[2]) or read(*args))
    torch.save([torch.ones(1), torch.ones(1)], "plain.pt"), md.load("plain.pt", "cpu")
    assert len(reads) == 1
    torch.save([torch.ones(1), {torch.ones(1): 0}], "hidden.pt"), md.load("hidden.pt", "cpu")
    assert [set(mappings._to_copy) for mappings in reads] == [set(), set(), {1}]
