"""`mldevices sim` as a command. What works under it is in tests/sim and tests/sim_*."""

import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, need, run, succeed

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Linux only")]
SIM = (sys.executable, "-m", "mldevices", "sim")
PYTHON = ("--", sys.executable, "-c")


@pytest.fixture(autouse=True)
def torch():
    need("torch")


def test_arguments_and_the_exit_code_pass_through():
    code = "import sys; print(sys.argv[1:], {'torch', 'mldevices'} & set(sys.modules)); sys.exit(3)"
    done = run(*SIM, *PYTHON, code, "--gpus", "a b", "--", "$HOME")
    assert (done.returncode, done.stdout) == (3, "['--gpus', 'a b', '--', '$HOME'] set()\n")
    assert done.stderr == "mldevices: nothing was put on a simulated GPU in this run.\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_pass_through(number):
    code = "import time; print(flush=True); time.sleep(60)"
    with subprocess.Popen([*SIM, *PYTHON, code], stdout=subprocess.PIPE) as process:
        process.stdout.readline(), process.send_signal(number)
        assert process.wait(30) == -number


def test_the_users_sitecustomize_runs_and_real_gpus_are_hidden():
    os.mkdir("site"), Path("site/sitecustomize.py").write_text("MINE = 1")
    code = """
import os, sitecustomize, mldevices
masks = os.environ.get("CUDA_VISIBLE_DEVICES"), os.popen("echo $CUDA_VISIBLE_DEVICES").read()[:4]
print(sitecustomize.MINE, *masks, mldevices.gpu_device(library="torch"))
"""
    env = {"PYTHONPATH": f"site:{ROOT}", "CUDA_VISIBLE_DEVICES": "3"}
    assert succeed(*SIM, *PYTHON, code, env=env) == "1 None GPU- cuda:0\n"


@pytest.mark.parametrize(("mask", "printed"), [("2,0,7", "2 True\n"), ("", "0 False\n")])
def test_a_process_may_choose_among_the_gpus(mask, printed):
    code = "import torch; print(torch.cuda.device_count(), torch.cuda.is_available())"
    command = ["env", f"CUDA_VISIBLE_DEVICES={mask}", sys.executable, "-c", code]
    assert succeed(*SIM, "--gpus", 3, "--", *command) == printed


@pytest.mark.parametrize(
    ("masks", "count"),
    [
        ("HIP_VISIBLE_DEVICES=1 CUDA_VISIBLE_DEVICES=0,1", 1),
        ("ROCR_VISIBLE_DEVICES=2,1 CUDA_VISIBLE_DEVICES=1,2", 1),
        ("ROCR_VISIBLE_DEVICES=2,1", 2),
    ],
)
def test_rocms_masks(masks, count):
    code = "import torch; print(torch.cuda.device_count())"
    sim = (*SIM, "--like", "rocm", "--gpus", 3, "--")
    assert succeed(*sim, "env", *masks.split(), sys.executable, "-c", code) == f"{count}\n"


def test_a_command_that_never_loads_the_simulator_fails():
    done = run(*SIM, "--", "env", "PYTHONPATH=src", sys.executable, "-c", "import torch")
    assert done.returncode == 3 and "PYTHONPATH was replaced" in done.stderr


def test_a_signal_to_the_group_arrives_once():
    code = """
import signal, sys, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
for _ in range(5):
    print(flush=True), sys.stdin.readline()
time.sleep(0.5), sys.exit(10 + len(got))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*SIM, *PYTHON, code], start_new_session=True, **pipes) as process:
        for _ in range(5):
            process.stdout.readline(), os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.2), process.stdin.write(b"\n")
        assert process.wait(30) == 15


def test_a_closed_stderr_keeps_the_commands_code():
    assert run("sh", "-c", '"$@" 2>&-', "sh", *SIM, "--", "sh", "-c", "exit 7").returncode == 7


def test_the_report_sums_pytests_workers():
    Path("conftest.py").write_text('pytest_plugins = ["mldevices.testing"]')
    Path("test_user.py").write_text("""import pytest, torch
@pytest.mark.parametrize("gpu", [0, 0, 1])
def test_item(gpu):
    torch.ones(1 << 18).cuda(gpu)[0].item()
def test_fixture(device):
    assert device.type in ("cuda", "cpu")
""")
    done = run(*SIM, "--gpus", 2, "--report", "--", sys.executable, "-m", "pytest", "-n", 2)
    assert done.returncode == 0 and "6 passed" in done.stdout
    assert [" ".join(line.split()) for line in done.stderr.splitlines()[-4:]] == [
        "times copied what line",
        f"6 3.0 MiB to device, item {Path.cwd()}/test_user.py:4",
        "Peak memory on cuda:0: 1.0 MiB",
        "Peak memory on cuda:1: 1.0 MiB",
    ]


def test_what_is_wrong_is_said_before_the_command_starts(tmp_path):
    fresh = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    Path("torch").mkdir(), Path("torch/__init__.py").touch(), Path("torch/version.py").touch()
    Path("cc").write_text('#!/bin/sh\nfor last; do :; done; touch "$last"'), os.chmod("cc", 0o755)
    for options, env, code, message in [
        ((), {**fresh, "CXX": "no-such-compiler"}, 1, "needs a C++ compiler"),
        ((), fresh, 1, "does not compile for the torch in"),
        ((), {**fresh, "CXX": "./cc"}, 1, "fails its self-test"),
        (("--memory", "lots"), {}, 1, "--memory='lots' is not a size"),
        (("--gpus", "0"), {}, 2, "from 1 to 16"),
        (("--like", "mps"), {}, 2, "metal"),
        (("--like", "metal", "--gpus", "2"), {}, 2, "a Mac has one GPU"),
    ]:
        done = run(*SIM, *options, "--", "touch", "started", env=env)
        assert (done.returncode, message in done.stderr) == (code, True), done.stderr
        assert "Traceback" not in done.stderr and not os.path.exists("started")


def test_a_command_that_does_not_exist():
    assert "nonsense cannot be run" in run(*SIM, "--", "nonsense").stderr
    assert "give a command" in run(*SIM).stderr and "give a" in run(*SIM, "--", "").stderr


def test_processes_that_start_together_compile_once(tmp_path):
    Path("cc").write_text('#!/bin/sh\necho >> compiled; exec c++ "$@"'), os.chmod("cc", 0o755)
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "CXX": "./cc"}
    code = "import torch; print(torch.ones(1).cuda().device)"
    with ThreadPoolExecutor() as pool:
        printed = list(pool.map(lambda _: succeed(*SIM, *PYTHON, code, env=env), range(3)))
    assert printed == ["cuda:0\n"] * 3 and Path("compiled").read_text() == "\n"
    next(tmp_path.glob("cache/mldevices/*.so")).write_bytes(b"")  # As after a crash.
    assert succeed(*SIM, *PYTHON, code, env=env) == "cuda:0\n"


def test_memory_that_is_never_touched_is_not_taken_from_the_host():
    code = "import torch; x = torch.empty(1 << 38, device='cuda'); print(x[-1].fill_(7).item())"
    assert succeed(*SIM, "--memory", "2TiB", *PYTHON, code) == "7.0\n"


ABILITIES = """
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
def works(call, *args):
    try:
        return bool(call(*args).isfinite().all())
    except RuntimeError:
        return False
def attend(backend, dtype):
    with sdpa_kernel(backend):
        x = torch.ones(1, 1, 4, 8, device="cuda", dtype=dtype)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)
def scaled(columns):
    a, b = (torch.ones(n, 32, device="cuda").to(torch.float8_e4m3fn) for n in (2, columns))
    rows, by_column = torch.tensor([[1.0], [2]]).cuda(), torch.ones(1, columns).cuda()
    y = torch._scaled_mm(a, b.T, rows, by_column, out_dtype=torch.bfloat16)
    assert y[:, 0].tolist() == [32, 64]
    return y
able = {
    "bfloat16": torch.cuda.is_bf16_supported(including_emulation=False),
    "tf32": torch.cuda.is_tf32_supported(),
    "flash": works(attend, SDPBackend.FLASH_ATTENTION, torch.float16),
    "efficient": works(attend, SDPBackend.EFFICIENT_ATTENTION, torch.float16),
    "efficient-bfloat16": works(attend, SDPBackend.EFFICIENT_ATTENTION, torch.bfloat16),
    "float8": works(scaled, 16),
    "float8-of-any-size": works(scaled, 3),
}
gpu = torch.cuda.get_device_properties(0)
print(gpu.name, gpu.total_memory >> 30, gpu.major, gpu.minor, *filter(able.get, able))
"""


@pytest.mark.parametrize(
    ("like", "printed"),
    [
        ("t4", "Tesla T4 15 7 5 efficient"),
        ("cuda", "Simulated GPU 80 8 0 bfloat16 tf32 flash efficient efficient-bfloat16"),
        (
            "h100",
            "NVIDIA H100 80GB HBM3 80 9 0 bfloat16 tf32 flash efficient efficient-bfloat16 float8",
        ),
    ],
)
def test_what_each_of_nvidias_gpus_can_do(like, printed):
    assert succeed(*SIM, "--like", like, *PYTHON, ABILITIES) == printed + "\n"


@pytest.mark.parametrize(("like", "device"), [("metal", "mps:0"), ("rocm", "cuda:0")])
def test_the_readmes_example(like, device):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))[1]
    example += "print(device.backend, model.weight.grad.device, batch['x'].device)"
    done = run(*SIM, "--like", like, "--report", *PYTHON, example)
    assert done.stdout == f"{like} {device} {device}\n"
    assert done.stderr.splitlines()[-1].startswith(f"Peak memory on {device}: ")
