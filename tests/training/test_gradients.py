"""Gradients pass through a move, or the move is refused."""

import pytest
from support import HOME, need

import mldevices as md

torch = need("torch")


def test_first_and_second_gradients_come_home(wide):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    moved = {"x": x} | wide
    (first,) = torch.autograd.grad((moved["x"] ** 3).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert (first.tolist(), second.tolist()) == ([3, 12], [6, 12])
    assert (first.dtype, first.device) == (second.dtype, second.device) == (x.dtype, x.device)


def test_gradients_through_views_of_one_tensor(wide):
    x = torch.ones(2, 2, requires_grad=True)
    cut, a, b = (x.detach(), x, x.T) | wide
    (a.sum() + 2 * b[0].sum() + cut.sum()).backward()
    assert x.grad.tolist() == [[3, 1], [3, 1]]
    assert a.data_ptr() == b.data_ptr()


def test_gradients_through_a_sparse_cast():
    values = torch.ones(2, requires_grad=True)
    matrix = torch.sparse_coo_tensor([[0, 1], [1, 0]], values, (2, 2), check_invariants=True)
    (3 * (matrix | md.cpu_device(dtype="float64")).to_dense()).sum().backward()
    assert values.grad.tolist() == [3, 3]


def test_a_conversion_that_would_cut_the_graph_says_to_detach(place):
    x = torch.ones(2, requires_grad=True) | place
    for live in (x, torch.nn.Parameter(x), torch.eye(2).to_sparse().requires_grad_()):
        with pytest.raises(md.DeviceError, match=r"x\['w'\] requires grad.*detach"):
            {"w": live} | HOME
    with torch.no_grad():
        assert (x | HOME).tolist() == [1, 1]


def test_a_draw_is_a_constant(place):
    assert not md.default_device_rng(place).normal(2).requires_grad


def test_a_distribution_over_a_parameter_keeps_its_graph(wide):
    mean = torch.nn.Parameter(torch.ones(2))
    (torch.distributions.Normal(mean, torch.ones(2)) | wide).rsample().sum().backward()
    assert mean.grad.tolist() == [1, 1]


def test_a_tangent_is_a_live_graph_too():
    ad = torch.autograd.forward_ad
    with ad.dual_level(), pytest.raises(md.DeviceError, match="detach"):
        ad.make_dual(torch.ones(1), torch.ones(1)) | HOME
