import runpy

import numpy as np
import pytest
from support import ROOT, computing_on, device_or_skip, need


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.parametrize("name", ["batch_norm_torch", "channels_last", "planar_flow"])
def test_torch_examples(place, name, capsys):
    example(name)(place)
    assert str(place) in capsys.readouterr().out


@pytest.mark.slow
def test_batch_norm_in_jax(capsys):
    dev = device_or_skip("jax@xla:1")
    example("batch_norm_jax")(dev)
    assert "xla:1 match" in capsys.readouterr().out


def test_a_library_function(dev, capsys):
    with computing_on(np.ones(1, "float32") | dev):
        example("library_function")(dev)
    assert f"on {dev}" in capsys.readouterr().out


def test_the_demo(opencl, fresh, capsys):
    need("sklearn")
    example("demo")()
    assert "1797 guesses match NumPy's" in capsys.readouterr().out
