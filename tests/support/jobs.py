"""Real processes that start together, and each hold what they chose until they are stopped."""

import contextlib
import os
import subprocess
import sys

from support import ROOT

_JOB = """
import sys, mldevices as md
{setup}
print("ready", flush=True), input()
first, again = {call}, {call}
assert first == again
print(first, flush=True), input()
"""


@contextlib.contextmanager
def started(count, call, setup="", **env):
    """Yield the processes and the specs that they got."""
    env = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "TMPDIR": os.getcwd(), **env}
    command = [sys.executable, "-c", _JOB.format(setup=setup, call=call)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]
        for job in jobs:
            stack.callback(job.kill)
        assert [job.stdout.readline() for job in jobs] == ["ready\n"] * count
        for job in jobs:
            print(file=job.stdin, flush=True)
        yield jobs, [job.stdout.readline().strip() for job in jobs]
