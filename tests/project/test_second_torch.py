"""The suites that need a second torch device, in a process of their own."""

import sys

import pytest
from support import ROOT, SECOND_TORCH, succeed


@pytest.mark.slow
@pytest.mark.skipif(SECOND_TORCH, reason="this is that run")
@pytest.mark.parametrize("names", ["contract training", "sim"])
def test_all_of_this_on_a_second_torch_device(names):
    suites = [ROOT / "tests" / name for name in names.split()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not model", "-p", "no:cacheprovider"]
    command += ["-n", "2"]  # Or one core would idle while this, the longest test, ends.
    assert " passed" in succeed(*command, *suites, env={"TEST_SECOND_TORCH": "1"}, timeout=1800)
