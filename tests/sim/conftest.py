import pytest

import mldevices as md


@pytest.fixture
def sim():
    return md.as_device("sim")
