"""`mldevices sim` as a command. What works under it is in tests/sim and tests/sim_cuda."""

import os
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
