"""These run on the `sim` device and, under `mldevices sim`, on simulated CUDA."""

import pytest
from support import SIMULATED

import mldevices as md

collect_ignore = ["test_torch.py"] if SIMULATED else []


@pytest.fixture
def sim():
    return md.as_device("cuda" if SIMULATED else "sim", library="torch")
