"""What `load` makes of files that are sharded, tied, hostile or damaged."""

import json
import os
import pty
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, need, python

import mldevices as md

torch, safetensors = need("torch"), need("safetensors.torch")
CPU = md.cpu_device()


def test_shards_by_their_index_or_folder():
    os.mkdir("m")
    for name in "ab":
        safetensors.save_file({name: torch.ones(2, dtype=torch.bfloat16)}, f"m/{name}.safetensors")
    index = Path("m/model.safetensors.index.json")
    shards = {"a": "a.safetensors", "b": "b.safetensors"}
    index.write_text(json.dumps({"weight_map": shards}), "utf-8-sig")
    for path in (index, "m"):
        assert {k: x.dtype for k, x in md.load(path, CPU).items()} == dict.fromkeys(
            "ab", torch.bfloat16
        )
    for extra, message in (
        ({"c": "a.safetensors"}, "'c', which no shard holds"),
        ({"c": "c.safetensors"}, "c.safetensors cannot be read"),
        ({"c": "../c"}, "outside its folder"),
        ({"c": index.name}, "is not a safetensors"),
    ):
        index.write_text(json.dumps({"weight_map": shards | extra}))
        with pytest.raises(md.DeviceError, match=message):
            md.load(index, CPU)


def test_ties_are_kept():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    safetensors.save_model(model, "m.safetensors"), torch.save(model.state_dict(), "m.pt")
    for name in ("m.safetensors", "m.pt"):
        for share in (True, False):
            state = md.load(name, md.cpu_device(dtype="float64", share=share))
            assert (state["0.weight"].data_ptr() == state["1.weight"].data_ptr()) == share
            model.load_state_dict(state)


def test_what_required_grad_is_a_leaf_or_converts():
    torch.save([torch.nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)], "a.pt")
    for dtype in (None, "float64"):
        assert all(
            x.is_leaf and x.requires_grad for x in md.load("a.pt", CPU.with_options(dtype=dtype))
        )
    assert [type(x) for x in md.load("a.pt", md.cpu_device(library="numpy"))] == [np.ndarray] * 2


def test_safetensors_without_torch():
    safetensors.save_file({"w": torch.ones(2, dtype=torch.bfloat16)}, "w.safetensors")
    python("""
        import sys, mldevices as md
        (w,) = md.load("w.safetensors", "cpu").values()
        assert (w.dtype.name, w.tolist(), "torch" in sys.modules) == ("bfloat16", [1, 1], False)
    """)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_runs():
    torch.save({"x": Trap()}, "a.pt"), np.save("a.npy", [Trap()]), np.savez("a.npz", x=[Trap()])
    torch.save(Trap(), "old.pt", _use_new_zipfile_serialization=False)
    for name in ("a.pt", "old.pt", "a.npy", "a.npz"):
        with pytest.raises(md.DeviceError, match=name):
            md.load(name, CPU)
    assert not os.path.exists("ran")


def test_a_bad_file_is_named():
    w = np.ones(1000, "float32")
    np.save("cut.npy", w), np.savez("cut.npz", w=w), torch.save(torch.tensor(w), "cut.pt")
    safetensors.save_file({"w": torch.tensor(w)}, "cut.safetensors")
    for path in Path().iterdir():
        os.truncate(path, 2000)
    header = json.dumps({"w": {"dtype": "U8", "shape": [2**40], "data_offsets": [0, 2**40]}})
    Path("huge.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    with open("huge.npy", "wb") as file:
        claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        np.lib.format.write_array_header_1_0(file, claim)
    need("zipfile").ZipFile("huge.npz", "w").write("huge.npy")
    Path("page.safetensors").write_text("<html>Not found</html>"), Path("empty.pt").touch()
    Path("config.json").write_text("{}"), os.mkdir("folder"), os.mkfifo("pipe")
    for name in [*os.listdir(), "missing.pt"]:
        with pytest.raises(md.DeviceError, match=f"^{name} "):
            md.load(name, CPU)


def test_an_open_handle_comes_back_with_advice():
    np.savez("a.npz", w=np.ones(1)), safetensors.save_file({"w": torch.ones(1)}, "a.safetensors")
    for handle in (np.load("a.npz"), need("safetensors").safe_open("a.safetensors", "pt")):
        with handle, pytest.warns(md.DeviceWarning, match=r"load\(path, dev\)"):
            assert handle | md.cpu_device(dtype="float16") is handle


def test_a_slow_load_shows_progress_on_a_terminal_only():
    np.savez("a.npz", w=np.ones(1))
    slow = "md.cpu_device(skip=lambda *_: time.sleep(1.2))"
    code = f"import time, mldevices as md; md.load('a.npz', {slow})"
    command, env = [sys.executable, "-c", code], {"PYTHONPATH": str(ROOT)}
    assert subprocess.run(command, env=env, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    need("termios").tcsetwinsize(terminal, (24, 80))
    subprocess.run(command, env=env, stderr=terminal, check=True)
    os.close(terminal)
    assert b"Loading" in os.read(screen, 1000)
    os.close(screen)
