"""These run on the `sim` device and, under `mldevices sim`, on simulated CUDA."""

import pytest
from support import SIMULATED_CUDA

import mldevices as md

collect_ignore = ["test_torch.py"] if SIMULATED_CUDA else []


@pytest.fixture
def sim():
    return md.as_device("cuda" if SIMULATED_CUDA else "sim", library="torch")
