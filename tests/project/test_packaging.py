"""The package installs and works outside its checkout."""

import shutil
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from support import ROOT, need, run, succeed

pytestmark = [
    pytest.mark.packaging,
    pytest.mark.skipif(sys.platform != "linux", reason="needs PoCL"),
]
CLEAN = {"PYTHONPATH": ""}

ALONE = """
import importlib.util, pathlib, sys, warnings
import mldevices
assert "numpy" not in sys.modules and "site-packages" in mldevices.__file__
assert (pathlib.Path(mldevices.__file__).parent / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ["torch", "jax", "scipy", "pyopencl"]))
import numpy as np
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    dev = mldevices.gpu_device(dtype="float32")
    assert dev == "cpu" and mldevices.gpu_device() == mldevices.cpu_device()
assert len(caught) == 1
assert ({"x": [np.ones(2)]} | dev)["x"][0].dtype == "float32"
"""
# This compiles no kernel, as PoCL's wheel can't on CPUs newer than its LLVM.
WITH_OPENCL = """
import mldevices, numpy as np
there = {"x": [np.arange(3.0)]} | mldevices.gpu_device(backend="opencl")
assert (2 * there["x"][0].get()).tolist() == [0, 2, 4]
assert (there | mldevices.cpu_device())["x"][0].tolist() == [0, 1, 2]
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel, an sdist and a git URL, all made from the working tree."""
    need("build")
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "mldevices", folder / "mldevices")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        succeed("git", *command, cwd=folder)
    succeed(sys.executable, "-m", "build", cwd=folder, env=CLEAN, timeout=900)
    return {
        "wheel": next(folder.glob("dist/*.whl")).as_uri(),
        "sdist": next(folder.glob("dist/*.tar.gz")).as_uri(),
        "git": f"git+file://localhost{folder}",
    }


@pytest.mark.slow
def test_the_wheel_has_every_file_of_the_package(sources):
    files = (p for p in (ROOT / "mldevices").rglob("*.*") if "__pycache__" not in p.parts)
    with zipfile.ZipFile(unquote(urlparse(sources["wheel"]).path)) as wheel:
        assert {p.relative_to(ROOT).as_posix() for p in files} - set(wheel.namelist()) == set()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_installs_and_runs(sources, kind):
    succeed(sys.executable, "-m", "venv", "env")
    tools = Path("env/bin").absolute()
    # The extras are the same metadata in all three, so one of them is enough.
    installs = {"": ALONE, "[opencl,pocl]": WITH_OPENCL} if kind == "wheel" else {"": ALONE}
    for extras, script in installs.items():
        requirement = f"mldevices{extras} @ {sources[kind]}"
        succeed(tools / "pip", "install", "-q", "--no-compile", requirement, env=CLEAN, timeout=900)
        succeed(tools / "python", "-c", script, env=CLEAN)
        assert "gpu_device() gives cpu" in succeed(tools / "mldevices", env=CLEAN)


@pytest.mark.slow
def test_the_wheel_simulates_metal_for_a_users_tests(sources):
    theirs = Path(need("torch").__file__).parents[1]  # It has pytest too.
    succeed(sys.executable, "-m", "venv", "env")
    tools = Path("env/bin").absolute()
    succeed(
        tools / "pip", "install", "-q", "--no-compile", "--no-deps", sources["wheel"], env=CLEAN
    )
    next(Path("env/lib").glob("*/site-packages")).joinpath("theirs.pth").write_text(str(theirs))
    Path("test_user.py").write_text("""import mldevices, numpy, torch
def test_good():
    assert "site-packages" in mldevices.__file__ and torch.ones(2).to("mps").sum() == 2
def test_bad():
    torch.tensor(numpy.ones(2), device="mps")
""")
    command = (tools / "python", "-m", "pytest", "-p", "no:cacheprovider", "test_user.py")
    done = run(tools / "mldevices", "sim", "--like", "metal", "--", *command, env=CLEAN)
    assert "1 failed, 1 passed" in done.stdout and "doesn't support float64" in done.stdout
