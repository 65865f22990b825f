"""Defaults, variables and config files."""

import asyncio
import codecs
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, need, run

import mldevices as md
from mldevices.devices.config import read_text, user_file

pytestmark = pytest.mark.usefixtures("fresh")
CLEAN = '# Café settings\nbackend = "opencl"\nindex = 1\ndtype = "float16"\nforce = true\n'


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    md.reset_gpu_device()
    return path


def test_precedence(monkeypatch, opencl):
    def chosen(**arguments):
        dev = md.gpu_device(**arguments)
        return str(dev), dev.adaptor.dtype

    write(user_file(), 'backend = "opencl:1"\ndtype = "float64"')
    assert chosen() == ("opencl:1", "float64")
    write("../pyproject.toml", '[tool.mldevices]\nbackend = "cpu"')
    write("pyproject.toml", "[tool.other]\nbroken = ")
    assert chosen() == ("cpu", "float64")
    write("mldevices.toml", 'backend = "opencl"\ndtype = "float32"')
    assert chosen() == ("opencl:1", "float32")
    monkeypatch.setenv("MLDEVICES_BACKEND", "")
    monkeypatch.setenv("MLDEVICES_INDEX", "0")
    assert chosen() == ("opencl:0", "float32")
    md.set_device("cpu", dtype="float16")
    assert chosen() == ("cpu", "float16")
    with md.use_device(md.as_device("opencl:1")):
        assert chosen() == ("opencl:1", "float16")
        assert chosen(index=0) == ("opencl:0", "float16")
        assert chosen(backend="cpu", dtype=None) == ("cpu", None)
    assert chosen() == ("cpu", "float16")
    md.set_device("auto")
    assert chosen() == ("opencl:0", "float32")
    assert md.cpu_device().adaptor.dtype is None


def test_use_device_is_local_to_its_thread_or_task():
    md.set_device("cpu")
    seen = []
    with md.use_device("cpu", dtype="float16"):
        thread = threading.Thread(target=lambda: seen.append(md.gpu_device().adaptor.dtype))
        thread.start()
        thread.join()

    async def task(dtype):
        with md.use_device("cpu", dtype=dtype):
            await asyncio.sleep(0)
            seen.append(md.gpu_device().adaptor.dtype)

    async def both():
        await asyncio.gather(task("float32"), task("float64"))

    asyncio.run(both())
    assert seen == [None, "float32", "float64"]


def test_a_configured_backend_falls_back_unless_forced(monkeypatch):
    if md.functional("oneapi"):
        pytest.skip("oneAPI works here")
    write("mldevices.toml", 'backend = "oneapi"\nindex = 1\ndtype = "float16"')
    with pytest.warns(md.DeviceWarning, match="mldevices.toml asks for oneapi") as caught:
        assert md.gpu_device().adaptor.dtype == "float16"
    assert len(caught) == 1
    monkeypatch.setenv("MLDEVICES_QUIET", "1")
    md.reset_gpu_device()
    md.gpu_device()
    monkeypatch.setenv("MLDEVICES_FORCE", "yes")
    with pytest.raises(md.DeviceError, match=r"mldevices\.toml asks for oneapi"):
        md.gpu_device()


def test_a_configured_index_out_of_range_raises(monkeypatch, opencl):
    monkeypatch.setenv("MLDEVICES_BACKEND", "opencl:9")
    with pytest.raises(md.DeviceError, match=r"MLDEVICES_BACKEND.*out of range"):
        md.gpu_device()


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(e) for e in ["utf-8", "utf-8-sig", "cp1252"]),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace('"opencl"', '" OpenCL "').replace("1\n", '"1"\n').replace("true", '"yes"'),
        CLEAN.replace("backend", "Backend") + 'library = ""',
        "[tool.mldevices]\n" + CLEAN,
        "[mldevices]\n" + CLEAN,
        CLEAN.replace("Café ", "Café\N{NO-BREAK SPACE}"),
    ],
    ids=lambda content: "",
)
def test_a_file_as_people_save_it(content, opencl):
    need("tomlkit")
    path = write(user_file(), content)
    assert repr(md.gpu_device()) == "OpenCLDevice('opencl:1', dtype='float16')"
    before = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    md.set_gpu_backend("cuda")
    assert path.read_bytes() != before
    md.set_gpu_backend("opencl")
    assert repr(md.gpu_device()) == "OpenCLDevice('opencl:1', dtype='float16')"
    assert path.read_bytes() == before or b"OpenCL" in before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('bakend = "cpu"', "Unknown key 'bakend'. Did you mean 'backend'"),
        ('backend = "cdua"', "backend in .*Did you mean 'cuda'"),
        ("backend = cuda\n", "line 1.*backend = cuda"),
        ('force = "maybe"', "force in .*Choose from: true"),
        ("index = 1.5", "index in "),
        ("index = true", "index in .*whole number"),
        ('backend = "cuda:1"\nindex = 0', "given twice"),
        ("#" * (2**20 + 1), "over 1 MiB"),
        ("index = " + "[" * 9999, "nested too deeply"),
        ("a" + ".a" * 200_000 + " = 1", "nested too deeply"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_named(content, message):
    write("mldevices.toml", content)
    with pytest.raises(md.DeviceError, match=message) as caught:
        md.gpu_device()
    assert "mldevices.toml" in str(caught.value)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("MLDEVICES_DTYPE", "float17")
    with pytest.raises(md.DeviceError, match=r"MLDEVICES_DTYPE.*Did you mean 'float16'"):
        md.gpu_device()


LINES = st.builds(
    "{} = {}\n".format,
    st.sampled_from(["backend", "index", "dtype", "library", "force", "tool", "tool.mldevices"]),
    st.sampled_from(["1", "-1", "true", "[]", "{}", "1979-05-27", '"cpu"', '"xla:{"', "9" * 5000])
    | st.text().map(json.dumps),
)


@pytest.mark.filterwarnings("ignore::mldevices.DeviceWarning")
@settings(max_examples=300)
@given(
    st.binary() | st.lists(LINES, max_size=3).map("".join),
    st.sampled_from(["mldevices.toml", "pyproject.toml"]),
)
def test_any_file_gives_a_device_or_a_device_error(content, name):
    path = write(name, content)
    try:
        assert isinstance(md.gpu_device(backend="cpu"), md.CPUDevice)
    except md.DeviceError as error:
        assert name in str(error) or "cannot reach" in str(error)
    finally:
        path.unlink()


@pytest.mark.skipif(os.name == "nt", reason="it needs links and modes")
def test_set_gpu_backend_keeps_the_rest(tmp_path):
    real = write(tmp_path / "dotfiles.toml", '# mine\ndtype = "float16"  # half\n')
    real.chmod(0o640)
    assert not md.set_gpu_backend(None).exists()
    Path(user_file()).parent.mkdir(parents=True)
    Path(user_file()).symlink_to(real)
    md.set_gpu_backend("cpu")
    assert repr(md.gpu_device()) == "CPUDevice('cpu', dtype='float16')"
    with pytest.raises(md.DeviceError, match="Unknown backend"):
        md.set_gpu_backend('cpu"\nforce = "yes')
    md.set_gpu_backend(None)
    assert real.read_text() == '# mine\ndtype = "float16"  # half\n'
    assert (real.stat().st_mode & 0o777, Path(user_file()).is_symlink()) == (0o640, True)


def test_set_gpu_backend_leaves_a_broken_file_and_warns_when_overridden(monkeypatch):
    path = write(user_file(), "dtype = ")
    with pytest.raises(md.DeviceError, match="not valid TOML"):
        md.set_gpu_backend("cpu")
    assert path.read_text() == "dtype = "
    path.unlink()
    monkeypatch.setenv("MLDEVICES_BACKEND", "cpu")
    with pytest.warns(md.DeviceWarning, match="MLDEVICES_BACKEND overrides"):
        md.set_gpu_backend("cuda")


def test_writers_that_race_or_are_killed_leave_a_valid_file():
    path = write(user_file(), '# kept\ndtype = "float16"\n')
    code = textwrap.dedent("""
        import sys, mldevices
        for i in range(100_000):
            mldevices.set_gpu_backend(f"{sys.argv[1]}:{i}")
            if i == 0:
                print(flush=True)
    """)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    start = lambda name: subprocess.Popen(  # noqa: E731
        [sys.executable, "-W", "ignore", "-c", code, name], env=env, stdout=subprocess.PIPE
    )
    with start("cuda") as first, start("rocm") as second:
        try:
            assert first.stdout.readline() and second.stdout.readline()
            for _ in range(200):
                assert set(tomllib.loads(read_text(str(path)).text)) == {"dtype", "backend"}
                time.sleep(0.001)
            assert first.poll() is second.poll() is None
        finally:
            first.kill(), second.kill()
    md.set_gpu_backend("cpu")
    assert path.read_text() == '# kept\ndtype = "float16"\nbackend = "cpu"\n'


def cli(*arguments):
    return run(sys.executable, "-m", "mldevices", *arguments)


@pytest.mark.slow
def test_the_report(opencl):
    assert cli("config", "set", "--project", "backend", "opencl:1").returncode == 0
    found = json.loads(cli("--json").stdout)
    assert found["chosen"]["device"] == "opencl:1"
    assert "mldevices.toml" in found["chosen"]["why"]
    assert all(entry["devices"] or entry["reason"] for entry in found["backends"])
    (entry,) = (entry for entry in found["backends"] if entry["backend"] == "opencl")
    assert entry["version"] == need("pyopencl").__version__
    assert entry["devices"][0]["total"] > 0
    assert "gpu_device() gives opencl:1: chosen by backend in" in cli().stdout


def test_the_config_command():
    write("pyproject.toml", '[project]\nname = "mine"\n\n[tool.mldevices]\nquiet = true\n')
    for command in ("set dtype BF16", "set index 1 --project", "set force yes", "unset force"):
        assert cli("config", *command.split()).returncode == 0
    found = json.loads(cli("config", "--json").stdout)["settings"]
    assert found["dtype"] == {"value": "bfloat16", "source": user_file()}
    assert (found["index"]["value"], found["force"]["value"]) == (1, None)
    assert Path("pyproject.toml").read_text().endswith("quiet = true\nindex = 1\n")
    assert "bfloat16" in cli("config").stdout


def test_the_bench_command(opencl):
    done = cli("bench", "opencl", "--mib", "2", "--repeats", "1", "--json")
    assert [row["bytes"] for row in json.loads(done.stdout)["rates"]] == [4096, 2**20, 2**21]
    assert "trip" in done.stderr
    assert "Nothing was copied" in cli("bench", "cpu", "--mib", "1").stdout


@pytest.mark.parametrize(
    "command",
    ["frobnicate", "config set dtype int8", "config unset colour", "bench cdua", "bench --mib 0"],
)
def test_a_mistake_gives_a_message_and_no_traceback(command):
    done = cli(*command.split())
    assert done.returncode in (1, 2)
    assert "mldevices" in done.stderr
    assert "Traceback" not in done.stderr


def test_help_and_version():
    assert cli("--version").stdout == f"mldevices {md.__version__}\n"
    assert "bench" in cli("--help").stdout


def test_a_misspelt_key_can_be_removed():
    path = write(user_file(), 'bakend = "cpu"\n')
    assert (cli("config", "unset", "bakend").returncode, path.read_text()) == (0, "")


def test_xlas_library_does_not_bind_a_stronger_backend(opencl):
    need("jax")
    md.set_device("xla:1")
    assert repr(md.gpu_device()) == "XLADevice('xla:1', library='jax')"
    assert repr(md.gpu_device(backend="opencl")) == "OpenCLDevice('opencl:0')"


@pytest.mark.parametrize("name", ["mldevices.toml", "pyproject.toml"])
@pytest.mark.parametrize(
    ("space", "encoding", "cause"),
    [
        ("\N{NO-BREAK SPACE}", "utf-8", "no-break space.*line 3"),
        ("\N{NO-BREAK SPACE}", "cp1252", "Latin-1.*line 3"),
    ],
)
def test_a_file_that_only_looks_right_gets_its_cause(name, space, encoding, cause):
    content = ("[tool.mldevices]\n" + CLEAN.replace("= ", f"={space}")).encode(encoding)
    path = write(name, content)
    with pytest.raises(md.DeviceError, match=f"{name}.*{cause}"):
        md.gpu_device()
    assert cli("config", "set", "--project", "index", "0").returncode == 1
    assert path.read_bytes() == content


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_from_powershell_opens_and_is_written_as_utf_8(encoding, opencl):
    path = write(user_file(), CLEAN.encode(encoding))
    assert repr(md.gpu_device()) == "OpenCLDevice('opencl:1', dtype='float16')"
    md.set_gpu_backend("opencl")
    assert path.read_bytes() == CLEAN.encode()


def test_a_file_that_is_cut_short_gets_its_cause():
    write(user_file(), CLEAN.encode("utf-16")[:-1])
    with pytest.raises(md.DeviceError, match=r"config\.toml is not whole utf-16.*UTF-8"):
        md.gpu_device()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_our_keys_line_changes_and_no_file_is_left(newline):
    text = '[project]\nname = "a\xa0b"\n[tool.mldevices]\nindex = 0\n[y]\nc = 1  # é\n'
    path = write("pyproject.toml", text := text.replace("\n", newline))
    assert cli("config", "set", "--project", "index", "1").returncode == 0
    assert path.read_bytes().decode() == text.replace("index = 0", "index = 1")
    assert cli("config", "unset", "--project", "index").returncode == 0
    assert path.read_bytes().decode() == text.replace(f"index = 0{newline}", "")
    assert os.listdir() == ["pyproject.toml"]


def test_other_tools_tables_keep_their_values_when_they_are_split():
    text = "[[bin]]\na = 1\n[z]\n[[bin]]\nb = 2\n[tool.mldevices]\nindex = 0\n"
    path = write("pyproject.toml", text)
    assert cli("config", "set", "--project", "index", "1").returncode == 0
    assert tomllib.loads(path.read_text()) == tomllib.loads(text.replace("index = 0", "index = 1"))


def test_a_bare_checkout_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    with pytest.raises(md.DeviceError, match="pip install platformdirs"):
        md.gpu_device()


def test_non_blocking_is_a_key(monkeypatch):
    Path("mldevices.toml").write_text('backend = "cpu"\nnon_blocking = true\n')
    assert md.gpu_device().adaptor.non_blocking
    assert not md.gpu_device(non_blocking=False).adaptor.non_blocking
    monkeypatch.setenv("MLDEVICES_NON_BLOCKING", "no")
    assert not md.gpu_device().adaptor.non_blocking
