"""``gpu_device("free")``, with real processes on two PoCL devices."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import succeed
from support.jobs import started

import mldevices as md

pytestmark = pytest.mark.usefixtures("opencl")
FREE, READY = 'md.as_device("opencl:free")', 'md.functional("opencl")'


@pytest.mark.slow
def test_jobs_that_start_together_share_evenly_and_a_killed_one_lets_go():
    with started(4, FREE, READY) as (jobs, specs):
        assert sorted(specs) == ["opencl:0", "opencl:0", "opencl:1", "opencl:1"]
        for job, spec in zip(jobs, specs):
            if spec == "opencl:1":
                job.kill(), job.wait()
        with started(1, 'md.gpu_device("free", backend="opencl")') as (_, later):
            assert later == ["opencl:1"]
            env = {"TMPDIR": os.getcwd()}
            found = json.loads(succeed(sys.executable, "-m", "mldevices", "--json", env=env))
    (entry,) = (entry for entry in found["backends"] if entry["backend"] == "opencl")
    assert [device["claims"] for device in entry["devices"]] == [2, 1]


def test_the_index_can_be_configured(fresh):
    Path("mldevices.toml").write_text('backend = "opencl"\nindex = "free"')
    with started(2, "md.gpu_device()", READY) as (_, specs):
        assert sorted(specs) == ["opencl:0", "opencl:1"]
        with started(1, "md.gpu_device(1)") as (_, named):
            assert named == ["opencl:1"]


def test_what_others_left_neither_blocks_nor_is_touched():
    Path("precious").write_text("data")
    stem = "mldevices-claim-opencl-0"
    os.symlink("precious", f"{stem}.0"), os.mkfifo(f"{stem}.1"), os.mkdir(f"{stem}.2")
    Path(f"{stem}.3").write_text("theirs")
    with started(2, FREE, READY) as (_, specs):
        assert sorted(specs) == ["opencl:0", "opencl:1"]
    assert (Path("precious").read_text(), Path(f"{stem}.3").read_text()) == ("data", "theirs")
    assert os.stat("mldevices-claim-opencl-1.0").st_mode & 0o777 == 0o666


def test_too_little_memory_lists_what_each_has():
    with pytest.raises(md.DeviceError, match=r"9.0 TiB free: opencl:0 has .*, opencl:1 has \d"):
        md.gpu_device("free", backend="opencl", min_memory="9 TiB")
    with pytest.raises(md.DeviceError, match="not a size"):
        md.gpu_device(backend="opencl", min_memory="lots")
    with pytest.raises(md.DeviceError, match='pass "free"'):
        md.gpu_device(1, backend="opencl", min_memory=1)
    assert md.gpu_device("free", backend="cpu", min_memory="9TB") == md.cpu_device()
