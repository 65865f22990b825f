"""Gradients, distributions, torch's containers and the compiler."""

import collections
import dataclasses
import sys

import pytest
from support import HOME, ROOT, SECOND_TORCH, need, succeed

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


def test_distributions(wide):
    d = torch.distributions
    transform = d.AffineTransform(torch.ones(2), torch.full((2,), 2.0), cache_size=1)
    normal = d.Normal(torch.zeros(2), torch.ones(2))
    for original in (
        normal,
        d.TransformedDistribution(normal, [transform, d.ExpTransform()]),
        d.TransformedDistribution(normal, [transform.inv]),
        d.MultivariateNormal(torch.zeros(2), scale_tril=torch.eye(2)),
        d.Independent(d.Uniform(torch.zeros(2), torch.ones(2)), 1),
    ):
        original.log_prob(original.sample())  # This fills the caches.
        moved = original | wide
        sample = moved.sample((3,))
        log_prob = moved.log_prob(sample)
        assert type(moved) is type(original)
        assert md.get_device((moved, sample, log_prob)) == wide
        assert sample.dtype == log_prob.dtype == (torch.ones(1) | wide).dtype
        torch.testing.assert_close(log_prob.cpu().float(), original.log_prob(sample.cpu().float()))


def test_a_packed_sequence_keeps_its_sizes_on_the_host(wide):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    out = packed | wide
    assert type(out) is type(packed)
    assert out.batch_sizes is packed.batch_sizes
    assert md.get_device(out) == md.get_device(out.sorted_indices) == wide


def test_generators_and_sizes_inside_a_structure_stay(wide):
    run = {"rng": torch.Generator(), "size": torch.Size([2])}
    assert (run | wide.with_options(scalars=True)) is run


@pytest.mark.parametrize("prepare", ["copy", "lock_", "consolidate"])
def test_tensordict(wide, prepare):
    tensordict = need("tensordict")
    content = {"a": torch.ones(2), "n": {"ids": torch.arange(2), "b": torch.ones(2)}}
    td = getattr(tensordict.TensorDict(content, [2], device="cpu", names=["row"]), prepare)()
    list(td.values(True, True))
    out = td | wide
    expected = torch.ones(1) | wide
    assert (type(out), out.names, out.is_locked) == (type(td), ["row"], td.is_locked)
    assert out.device == out["n"].device == out["n", "ids"].device == expected.device
    assert [x.dtype for x in out.values(True, True)] == [
        expected.dtype,
        torch.int64,
        expected.dtype,
    ]
    assert out[0]["n", "b"].dtype == expected.dtype
    assert (td["a"].dtype, td.device.type) == (torch.float32, "cpu")
    assert (tensordict.lazy_stack([td, td]) | wide).tensordicts[0]["a"].dtype == expected.dtype


def test_tensorclass(wide):
    @need("tensordict").tensorclass
    class Sample:
        x: torch.Tensor
        note: object = None

    sample = Sample(torch.ones(2), batch_size=[2])
    out = sample | wide
    out.note = "moved"
    assert (type(out), out[0].x.dtype, sample.note) == (Sample, (sample.x | wide).dtype, None)
    assert md.describe(sample).rows[0].path == "x['x']"


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Box:
    x: object


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers trace less Python")
def test_a_move_and_get_device_compile_to_one_graph(wide):
    def function(x):
        moved = {"pair": Pair(x, 2), "box": [Box(x)]} | wide
        ones = torch.ones(2) | md.get_device(moved)
        return moved["pair"].a * moved["box"][0].x + ones, md.get_device_type(ones)

    torch._dynamo.reset()
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    out, kind = torch.compile(function, backend="eager", fullgraph=True)(x)
    out.sum().backward()
    assert (out.cpu().tolist(), x.grad.tolist(), kind) == ([2, 5], [2, 4], type(wide))
    assert out.dtype == (x | wide).dtype


def test_other_structures_compile_with_a_graph_break(wide):
    torch._dynamo.reset()
    function = torch.compile(lambda x: (collections.deque([x + 1]) | wide)[0] * 2, backend="eager")
    out = function(torch.ones(1))
    assert (out.cpu().tolist(), md.get_device(out)) == ([4], wide)


@pytest.mark.slow
@pytest.mark.skipif(SECOND_TORCH, reason="this is that run")
@pytest.mark.parametrize("names", ["contract training", "sim"])
def test_all_of_this_on_a_second_torch_device(names):
    suites = [ROOT / "tests" / name for name in names.split()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not model", "-p", "no:cacheprovider"]
    command += ["-n", "2"]  # Or one core would idle while this, the longest test, ends.
    assert " passed" in succeed(*command, *suites, env={"TEST_SECOND_TORCH": "1"}, timeout=1800)


def test_a_distribution_over_a_parameter_keeps_its_graph(wide):
    mean = torch.nn.Parameter(torch.ones(2))
    (torch.distributions.Normal(mean, torch.ones(2)) | wide).rsample().sum().backward()
    assert mean.grad.tolist() == [1, 1]


def test_a_tangent_is_a_live_graph_too():
    ad = torch.autograd.forward_ad
    with ad.dual_level(), pytest.raises(md.DeviceError, match="detach"):
        ad.make_dual(torch.ones(1), torch.ones(1)) | HOME


def test_a_subclass_keeps_its_attributes():
    x = torch.ones(1).as_subclass(type("Boxes", (torch.Tensor,), {}))
    x.canvas = (4, 4)
    (out,) = [x] | md.cpu_device(dtype="float16")
    assert (type(out), out.dtype, out.canvas) == (type(x), torch.float16, (4, 4))


def test_a_locked_tensordict_and_its_result_unlock_apart():
    td = need("tensordict").TensorDict({"a": torch.ones(2), "n": {"i": torch.arange(2)}}).lock_()
    out = td | md.cpu_device(dtype="float16")
    assert not td.unlock_().is_locked
    assert out["n"].is_locked
    assert not out.unlock_().is_locked
