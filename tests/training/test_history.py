"""What is remembered of a model's move, so that its optimizer can follow."""

import gc
import weakref

import numpy as np
import pytest
from support import need
from support.models import trained

import mldevices as md

torch = need("torch")
nn = torch.nn
HALF = md.cpu_device(dtype="float16")


def keep_norms(path, leaf):
    return None if "1" in path else "float16"


def dtypes(optimizer):
    return [
        (p.dtype, optimizer.state[p]["exp_avg"].dtype) for p in optimizer.param_groups[0]["params"]
    ]


EXEMPT = [(torch.float16,) * 2] * 2 + [(torch.float32,) * 2] * 2


class Slotted:
    __slots__ = ()
    __call__ = staticmethod(keep_norms)


@pytest.mark.parametrize("function", [keep_norms, Slotted()], ids=["function", "no weak reference"])
@pytest.mark.parametrize("between", ["other moves", "with_options", "another device"])
def test_an_optimizer_follows_its_model(between, function):
    dev, (model, optimizer) = md.cpu_device(dtype=function), trained()
    model | dev
    if between == "other moves":
        for size in range(1, 601):
            [np.zeros(1, f"S{size}"), nn.Linear(1, 1)] | dev
    else:
        dev = dev.with_options() if between == "with_options" else md.cpu_device(dtype=function)
    assert dtypes(optimizer | dev) == EXEMPT


def test_an_optimizer_follows_no_other_model_or_function():
    dev = HALF.with_options(skip=lambda path, leaf: path[0] == "1")
    for _ in range(50):
        trained()[0] | dev
        with pytest.raises(md.DeviceError, match="has no name"):
            trained()[1] | dev
    model, optimizer = trained()
    model | md.cpu_device(skip=lambda path, leaf: False)
    with pytest.raises(md.DeviceError, match="has no name"):
        optimizer | dev


def test_what_is_recalled_keeps_nothing_alive_and_blocks_no_swap():
    def moved():
        model = trained()[0]
        model | md.cpu_device(skip=lambda path, leaf: model is None)
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.ones(2)))
        return weakref.ref(model)

    reference = moved()
    gc.collect()
    assert reference() is None


def test_a_models_cast_is_recalled_after_a_wrapper_around_it_has_gone():
    model = nn.Linear(2, 2)

    class Other(torch.optim.Optimizer):
        pass

    optimizer = Other(model.parameters(), {})
    optimizer.state[model.weight]["moment"] = torch.ones(2, 2)
    double = md.cpu_device(dtype="float64")
    model | double
    nn.Sequential(model) | double
    gc.collect()
    assert (optimizer | double).state[model.weight]["moment"].dtype == torch.float64
