"""The benchmarks' own logic. Nothing here depends on a time."""

import dataclasses
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, TARGETS, device_or_skip, need, run

from benchmarks import gpu_check, harness


def test_a_race_refuses_results_that_differ():
    with pytest.raises(AssertionError, match="differs"):
        harness.run(harness.Race("work", "peer", None, abs, int, lambda: -1, str))


def test_the_gpu_races_for_torch_agree_with_their_peers():
    dev = device_or_skip("torch@cpu")
    race = next(need("benchmarks.gpu_races").torch_races(dev))
    assert harness.run(dataclasses.replace(race, rounds=2))["target"] == 2


def test_a_step_that_runs_out_of_time_leaves_what_it_printed(capsys):
    code = "import time; print('so far', flush=True); time.sleep(600)"
    with open("report.md", "w") as report:
        assert not gpu_check.run_step("Slow", ["-c", code], 3, report)
        assert re.search("(?s)so far.*OUT OF TIME", Path("report.md").read_text())
    assert "so far" in capsys.readouterr().out


@pytest.mark.skipif(len(TARGETS) > 7, reason="there is a GPU")
def test_gpu_check_fails_without_a_gpu():
    done = run(sys.executable, "-m", "benchmarks.gpu_check", cwd=ROOT)
    assert (done.returncode, "needs a GPU" in done.stderr) == (2, True)
