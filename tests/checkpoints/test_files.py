"""What `load` makes of files that are sharded, tied, hostile or damaged."""

import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, need, needs_the_old_format, python, torch_version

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
    torch.save(model.state_dict(), "m.pt")
    for share in (True, False):
        state = md.load("m.pt", md.cpu_device(dtype="float64", share=share))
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
    Path("config.json").write_text("{}"), os.mkdir("folder")
    if os.name == "posix":
        os.mkfifo("pipe")
    for name in [*os.listdir(), "missing.pt"]:
        with pytest.raises(md.DeviceError, match=f"^{name} "):
            md.load(name, CPU)


def test_an_open_handle_comes_back_with_advice():
    np.savez("a.npz", w=np.ones(1)), safetensors.save_file({"w": torch.ones(1)}, "a.safetensors")
    for handle in (np.load("a.npz"), need("safetensors").safe_open("a.safetensors", "pt")):
        with handle, pytest.warns(md.DeviceWarning, match=r"load\(path, dev\)"):
            assert handle | md.cpu_device(dtype="float16") is handle


@pytest.mark.skipif(os.name == "nt", reason="it needs a pseudo-terminal")
def test_a_slow_load_shows_progress_on_a_terminal_only():
    np.savez("a.npz", w=np.ones(1))
    slow = "md.cpu_device(skip=lambda *_: time.sleep(1.2))"
    code = f"import time, mldevices as md; md.load('a.npz', {slow})"
    command, env = [sys.executable, "-c", code], {"PYTHONPATH": str(ROOT)}
    assert subprocess.run(command, env=env, capture_output=True, check=True).stderr == b""
    screen, terminal = os.openpty()
    need("termios").tcsetwinsize(terminal, (24, 80))
    subprocess.run(command, env=env, stderr=terminal, check=True)
    os.close(terminal)
    assert b"Loading" in os.read(screen, 1000)
    os.close(screen)


def rezip(name, compression):
    with zipfile.ZipFile(name) as old:
        members = {member: old.read(member) for member in old.namelist()}
    with zipfile.ZipFile(name, "w", compression) as new:
        for member, data in members.items():
            new.writestr(member, data)


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_a_file_that_was_zipped_again(compression):
    state = {"a": torch.arange(1000.0), "b": torch.ones(1000, dtype=torch.float64)}
    torch.save(state, "a.pt"), rezip("a.pt", compression)
    torch.testing.assert_close(md.load("a.pt", CPU), state, rtol=0, atol=0)


def test_npy_records_in_a_row():
    eqx, jax = need("equinox"), need("jax")
    net = eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(0))
    eqx.tree_serialise_leaves("net.eqx", net)
    leaves = jax.tree.leaves(eqx.filter(net, eqx.is_array))
    loaded = md.load("net.eqx", md.cpu_device(dtype=lambda path, _: "float64" if path[0] else None))
    assert [x.tolist() for x in loaded] == [x.tolist() for x in leaves]
    assert [x.dtype.name for x in loaded] == ["float32", *["float64"] * 3]
    os.truncate("net.eqx", os.path.getsize("net.eqx") - 1)
    with pytest.raises(md.DeviceError, match=r"cut short .* array 3"):
        md.load("net.eqx", CPU)
    with open("a.npy", "wb") as file:
        np.save(file, np.ones(2)), file.write(b"tail")
    with pytest.raises(md.DeviceError, match=r"cut short.* 4 bytes that are no array"):
        md.load("a.npy", CPU)


def test_metadata_invents_no_tensor():
    safetensors.save_file({"embeddings": torch.ones(2)}, "a.safetensors", {"type": "embeddings"})
    assert list(md.load("a.safetensors", CPU)) == ["embeddings"]

    fused = torch.nn.ModuleDict({name: torch.nn.Linear(2, 6, False) for name in ("qkv", "q", "v")})
    fused.q.weight.data, fused.v.weight.data = fused.qkv.weight[:2], fused.qkv.weight[4:]
    fused.other = torch.nn.Linear(2, 2, False)
    fused.other.register_buffer("z_row", fused.other.weight.data[0])
    safetensors.save_model(fused, "b.safetensors")
    assert list(md.load("b.safetensors", CPU)) == ["other.weight", "qkv.weight"]


def test_only_a_model_knows_the_ties_in_the_hubs_shards():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    model[2].weight = model[0].weight
    os.mkdir("m"), need("huggingface_hub").save_torch_model(model, "m", max_shard_size=300)
    state = md.load("m", CPU)
    assert os.path.exists("m/model.safetensors.index.json")
    assert state.keys() == model.state_dict().keys() - {"2.weight"}
    md.load("m", CPU, into=model.apply(lambda x: getattr(x, "reset_parameters", int)()))
    assert model[2].weight is model[0].weight and model[2].weight.equal(state["0.weight"])


def write_shards(folder, index, save, suffix):
    os.makedirs(folder, exist_ok=True)
    save({"a": torch.ones(1), "b": torch.zeros(1)}, f"{folder}/1{suffix}")
    save({"a": torch.zeros(1), "b": torch.ones(1)}, f"{folder}/2{suffix}")
    Path(folder, index).write_text(
        json.dumps({"weight_map": {"a": f"1{suffix}", "b": f"2{suffix}"}})
    )


@pytest.mark.parametrize("stem", ["model", "pytorch_model", "diffusion_pytorch_model"])
def test_the_index_decides_between_shards(stem):
    save, suffix = (
        (safetensors.save_file, ".safetensors") if stem == "model" else (torch.save, ".bin")
    )
    write_shards("m", f"{stem}{suffix}.index.json", save, suffix)
    assert {k: x.item() for k, x in md.load("m", CPU).items()} == {"a": 1, "b": 1}


def test_a_whole_file_comes_before_a_stale_index():
    write_shards("m", "model.safetensors.index.json", safetensors.save_file, ".safetensors")
    (
        os.remove("m/1.safetensors"),
        safetensors.save_file({"new": torch.ones(1)}, "m/model.safetensors"),
    )
    assert list(md.load("m", CPU)) == ["new"]


@pytest.mark.parametrize("name", ["D:x", "/other/x", r"\other\x", r"..\x", r"\\host\share\x"])
def test_a_shard_stays_in_its_folder_on_any_system(name):
    Path("index.json").write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(md.DeviceError, match="outside its folder"):
        md.load("index.json", CPU)


def test_other_packages_folders():
    names = [
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
    ]
    os.mkdir("all")
    for i, name in enumerate(names):
        os.makedirs(f"pipeline/{i}")
        for folder in ("all", f"pipeline/{i}"):
            save = torch.save if name.endswith(".bin") else safetensors.save_file
            save({name: torch.ones(1)}, f"{folder}/{name}")
        assert list(md.load(f"pipeline/{i}", CPU)) == [name]
    with pytest.raises(md.DeviceError, match=", ".join(names)):
        md.load("all", CPU)
    with pytest.raises(md.DeviceError, match="Name one of '0', '1', '2'"):
        md.load("pipeline", CPU)
    safetensors.save_file({"base": torch.ones(1)}, "all/model.safetensors")
    with pytest.raises(md.DeviceError, match=r"several checkpoints: model\.safetensors"):
        md.load("all", CPU)


def test_float8_without_torch():
    types = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float32]
    state = {str(t)[6:]: torch.tensor([[0.5, -3]]).to(t) for t in types}
    safetensors.save_file(state, "w.safetensors", {"a": "note"})
    python("""
        import sys, mldevices as md
        state = md.load("w.safetensors", "cpu")
        assert len(state) == 3 and "torch" not in sys.modules
        for name, x in state.items():
            assert (x.dtype.name, x.astype("float32").tolist()) == (name, [[0.5, -3]])
    """)


@pytest.mark.parametrize("allowed", [[], [np.dtype], [np.ndarray], [np.empty(0).__reduce__()[0]]])
@pytest.mark.parametrize("is_zip", [True, False])
def test_numpys_values_in_a_torch_file(allowed, is_zip):
    is_zip or needs_the_old_format()
    old, new = np.random.RandomState(1), np.random.default_rng(2)
    values = [np.float64(0.5), np.int32(3), np.bool_(True), np.str_("é"), np.dtype("int8")]
    arrays = [np.arange(3, dtype=">i4"), np.eye(2, 3, order="F"), np.array(["a", "bc"])]
    saved = values, arrays, old.get_state(), old, new
    torch.save(saved, "a.pt", _use_new_zipfile_serialization=is_zip)
    with torch.serialization.safe_globals(allowed):
        before = set(torch.serialization.get_safe_globals())
        got = md.load("a.pt", CPU)
        assert set(torch.serialization.get_safe_globals()) == before
    assert [(type(x), x) for x in got[0]] == [(type(x), x) for x in values]
    assert [(type(x), x.tolist()) for x in got[1]] == [(np.ndarray, x.tolist()) for x in arrays]
    resumed = np.random.RandomState()
    resumed.set_state(got[2])
    assert resumed.rand() == got[3].rand() == old.rand() and got[4].random() == new.random()


class Pointers:
    def __reduce__(self):
        return np.ndarray, ((1,), "O", bytes(8))


def test_numpy_is_allowed_no_python_objects():
    torch.save(np.array([None]), "objects.pt"), torch.save(Pointers(), "pointers.pt")
    with pytest.raises(md.DeviceError, match="safe reader refuses"):
        md.load("objects.pt", CPU)
    assert not md.load("pointers.pt", CPU).dtype.hasobject


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickle_protocols():
    for is_zip in (True, False) if torch_version() < (2, 16) else [True]:
        for protocol in (3, 4):
            options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
            torch.save(torch.ones(1), f"{protocol}.pt", **options)
        assert md.load("3.pt", CPU).tolist() == [1]
        with pytest.raises(md.DeviceError, match=r"Unsupported operand.*pickle_protocol above 2"):
            md.load("4.pt", CPU)


@pytest.mark.skipif(os.name != "nt", reason="elsewhere such a file is read")
def test_a_name_that_would_mislead_torch_on_windows():
    torch.save(torch.ones(1), "wrong.safetensors")
    with pytest.raises(md.DeviceError, match=r"^wrong.safetensors is a file of torch.save. Rename"):
        md.load("wrong.safetensors", CPU)


ODD_NAMES = [] if os.name == "nt" else ["caf\xe9".encode("latin-1"), b"wrong.safetensors"]


@pytest.mark.parametrize("name", [b"plain", "caf\xe9".encode(), *ODD_NAMES])
def test_any_name_of_a_file(name):
    for save in (torch.save, safetensors.save_file):
        save({"w": torch.ones(1)}, "saved"), os.replace("saved", name)
        for path in (name, os.fsdecode(name)):
            assert md.load(path, CPU)["w"].tolist() == [1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_only_a_damaged_file_is_called_so():
    np.savez("none.npz", w=np.ones(1), bias=None), Path("a.gguf").write_bytes(b"GGUF\3\0\0\0")
    Path("a.h5").write_bytes(b"\x89HDF\r\n\x1a\n"), Path("a.pkl").write_bytes(pickle.dumps({}))
    Path("a.msgpack").write_bytes(need("flax.serialization").to_bytes({"w": np.ones(1)}))
    with need("orbax.checkpoint").StandardCheckpointer() as saver:
        saver.save(os.path.abspath("orbax"), {"w": np.ones(1)})
    torch.jit.script(torch.nn.ReLU()).save("script.pt")
    causes = {
        "none.npz": "Python objects.* in the entry 'bias'",
        "a.gguf": "GGUF file. Read it with the gguf package, and pipe",
        "a.h5": "HDF5",
        "a.msgpack": "msgpack",
        "a.pkl": "a pickle",
        "orbax": "an Orbax checkpoint",
        "script.pt": "torch.jit.load",
    }
    for name, cause in causes.items():
        with pytest.raises(md.DeviceError, match=cause) as caught:
            md.load(name, CPU)
        assert "damaged" not in str(caught.value)

    w = torch.ones(1000)
    np.save("cut.npy", w.numpy()), np.savez("cut.npz", w=w.numpy()), torch.save(w, "cut.pt")
    torch.save(w, "cut.bin", _use_new_zipfile_serialization=False)
    safetensors.save_file({"w": w}, "cut.safetensors")
    for path in Path().glob("cut.*"):
        os.truncate(path, 2000)
        with pytest.raises(md.DeviceError, match="is cut short or damaged"):
            md.load(path, CPU)


def test_mlxs_bfloat16_is_warned_of():
    mx = need("mlx.core")
    mx.savez("a.npz", w=mx.ones(2, mx.bfloat16))
    with pytest.warns(md.DeviceWarning, match=r"x\['w'\] has the type V2.*bfloat16"):
        md.load("a.npz", md.cpu_device(library="mlx"))


def test_a_tensor_subclass_is_free_of_its_file():
    two = need("torch.testing._internal.two_tensor").TwoTensor
    torch.save([two(torch.ones(2), torch.zeros(2))], "a.pt")
    with torch.serialization.safe_globals([two]):
        (x,) = md.load("a.pt", CPU)
    Path("a.pt").write_bytes(b"")
    assert (x.a.tolist(), x.b.tolist()) == ([1, 1], [0, 0])
