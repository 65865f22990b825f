"""``copy=True``, ``share=False`` and `load`, in every library."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from support import (
    assert_same,
    computing_on,
    dtype_of,
    library_of,
    need,
    needs_the_old_format,
    read,
)

import mldevices as md

A = np.arange(6, dtype="float32").reshape(2, 3)


@dataclass
class State:
    weights: object
    history: list


def spoil(x):
    if library_of(x) == "jax":
        x.delete()  # As donation does.
    elif library_of(x) == "pyopencl":
        x.fill(-1).finish()
    elif library_of(x) in ("numpy", "torch", "mlx", "cupy"):
        with computing_on(x):
            x[:] = (A * 0 - 1) | md.like(x)


def test_a_copy_shares_nothing_and_keeps_its_ties(source, dev):
    w = A.copy() | source
    data = {"state": State(w, [1]), "again": w, "names": ["a"], "ids": {2}}
    out = dev(data, copy=True)
    assert out["again"] is out["state"].weights is not w
    spoil(w), data["state"].history.clear(), data["names"].clear(), data["ids"].clear()
    assert_same(out["again"], A)
    assert (out["state"].history, out["names"], out["ids"]) == ([1], ["a"], {2})


@pytest.mark.parametrize("which", range(4))
def test_each_path_gets_an_array_of_its_own(dev, which):
    w = A.copy()
    inner = {"w": w}
    out = dev([inner, inner, w, w[:]], share=False)
    arrays = [out[0]["w"], out[1]["w"], *out[2:]]
    spoil(arrays.pop(which))
    for x in arrays:
        assert_same(x, A)
    assert dev(arrays, share=False) is arrays


def test_unsharing_a_cycle_is_refused():
    loop = [A]
    loop.append(loop)
    with pytest.raises(md.DeviceError, match="holds itself"):
        md.cpu_device(share=False)(loop)


def save(name, arrays):
    if name.endswith(".npz"):
        np.savez_compressed(name, **arrays)
    elif name.endswith(".safetensors"):
        need("safetensors.numpy").save_file(arrays, name)
    else:
        torch = need("torch")
        tensors = {key: torch.tensor(x) for key, x in arrays.items()}
        torch.save(tensors, name, _use_new_zipfile_serialization=name.endswith(".pt"))


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.pt", "old.bin", "a.npy"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_file_loads_and_is_then_not_needed(dev, name, dtype):
    if name == "old.bin":
        needs_the_old_format()
    arrays = {"w": A, "ids": np.int32([7]), "kept": A + 1}
    np.save(name, A) if name == "a.npy" else save(name, arrays)
    out = md.load(name, dev.with_options(dtype=lambda path, x: None if "kept" in path else dtype))
    with open(name, "r+b") as file:
        file.write(bytes(len(file.read()) * (1 + file.seek(0))))
    out = {"w": out} if name == "a.npy" else out
    assert md.get_device(out).adaptor.library == dev.adaptor.library and md.get_device(out) == dev
    assert {key: dtype_of(x) for key, x in out.items()}.items() <= {
        ("w", dtype or "float32"),
        ("ids", "int32"),
        ("kept", "float32"),
    }
    assert all((read(x) == arrays[key]).all() for key, x in out.items())
    assert len(out) == (1 if name == "a.npy" else 3)


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("step", [1, 1 << 20], ids=["in pieces", "at once"])
def test_safetensors_with_one_dtype_for_all_is_then_not_needed(dev, dtype, step, monkeypatch):
    monkeypatch.setattr("mldevices.adaptors.batches.WHOLE", step)
    arrays = {"a": A, "empty": A[:0], "ids": np.int32([7]), "one": A[:1] + 1, "z": A + 2}
    save("a.safetensors", arrays)
    out = md.load("a.safetensors", dev.with_options(dtype=dtype))
    with open("a.safetensors", "r+b") as file:
        file.write(bytes(os.path.getsize("a.safetensors")))
    assert list(out) == list(arrays) and md.get_device(out) == dev
    for key, x in arrays.items():
        assert_same(out[key], x.astype(dtype) if dtype and key != "ids" else x)


def test_memory_that_two_libraries_share_is_unshared():
    torch, unshare = need("torch"), md.Adaptor(share=False)
    a = np.zeros(4, "float32")
    for pair in ((a, torch.from_numpy(a)), (torch.from_numpy(a[:3]), torch.from_numpy(a[1:]))):
        first, second = pair | unshare
        assert not np.shares_memory(np.asarray(first), np.asarray(second))
    apart = (a[:2], torch.from_numpy(a[2:]))
    assert (apart | unshare) is apart
    x = need("jax").device_put(a, md.cpu_device().native("jax"))
    first, second = (x, np.asarray(x)) | unshare
    assert first.unsafe_buffer_pointer() != second.ctypes.data
