"""Distributions, packed sequences, TensorDicts and tensor subclasses."""

import pytest
from support import need

import mldevices as md

torch = need("torch")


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
