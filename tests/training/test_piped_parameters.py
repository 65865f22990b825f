"""A `Parameter` that is piped on its own is a new one, and its source gets its gradient."""

import gc
import weakref

import pytest
from support import need

import mldevices as md

torch = need("torch")
nn = torch.nn


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def losses(weight, move):
    """Return losses that use `weight` only through `move`, and one that also uses it directly."""
    return [
        move(weight).pow(3).sum(),
        (move(weight) * move(weight).sin()).sum(),
        Twice.apply(move(weight)).square().sum(),
        move(move(weight)).exp().sum(),
        move(weight).pow(3).sum().cpu() + weight.square().sum(),
    ]


def by_backward(loss, weight):
    loss.backward(retain_graph=True), loss.backward()
    return weight.grad


def by_inputs(loss, weight):
    loss.backward(inputs=[weight])
    return weight.grad


def by_grad(loss, weight):
    return torch.autograd.grad(loss, weight, allow_unused=True)[0]


def of_second_order(loss, weight):
    (first,) = torch.autograd.grad(loss, weight, create_graph=True)
    first.square().sum().backward()
    return weight.grad


@pytest.mark.parametrize("ask", [by_backward, by_inputs, by_grad, of_second_order])
@pytest.mark.parametrize("which", range(5))
def test_the_source_gets_the_gradient_that_to_gives(wide, which, ask):
    x = torch.ones(1) | wide

    def gradient(move):
        weight = nn.Parameter(torch.tensor([0.5, 2.0]))
        return ask(losses(weight, move)[which], weight)

    torch.testing.assert_close(gradient(lambda w: w | md.like(x)), gradient(lambda w: w.to(x)))


def test_the_gradient_passes_a_result_that_is_gone(wide):
    weight = nn.Parameter(torch.ones(2))
    (weight | wide | md.cpu_device(dtype="bfloat16")).sum().backward()
    assert weight.grad.tolist() == [1, 1]


def test_what_was_not_used_is_still_an_error(wide):
    weight, other = nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
    moved = weight | wide
    with pytest.raises(RuntimeError, match="allow_unused"):
        torch.autograd.grad(other.sum(), weight)
    torch.autograd.grad(moved.sum(), moved)
    assert weight.grad is None


def test_a_new_parameter_trains_and_keeps_no_source(wide):
    source, layer = nn.Parameter(torch.ones(2)), nn.Module()
    layer.w, gone = source | wide, weakref.ref(source)
    del source
    gc.collect()
    layer.w.sum().backward()
    torch.optim.SGD(layer.parameters(), 0.5).step()
    assert (gone(), layer.w.tolist()) == (None, [0.5, 0.5])
    torch.utils.swap_tensors(layer.w, nn.Parameter(torch.ones(2)))


def test_a_copy_or_a_move_without_grad_passes_nothing_on(wide):
    weight = nn.Parameter(torch.ones(2))
    with torch.no_grad():
        moved = weight | wide
    (moved + wide(weight, copy=True)).sum().backward()
    assert weight.grad is None


def test_under_the_compiler(wide):
    weight, x = nn.Parameter(torch.ones(2)), torch.ones(2) | wide
    torch.compile(lambda x: (x * (weight | md.like(x))).sum(), backend="eager")(x).backward()
    assert weight.grad.tolist() == [1, 1]
