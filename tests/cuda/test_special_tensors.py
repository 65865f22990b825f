"""Tensors that are more than their values, on their way to a GPU."""

import warnings

import pytest
from support import need
from support.gpus import Torch

import mldevices as md

torch = need("torch")
pytestmark = pytest.mark.usefixtures("packed")


@pytest.fixture
def gpu():
    with Torch("cuda:0") as chosen, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # Most of these are prototypes.
        yield chosen


class Image(torch.Tensor):
    pass


def values(i):
    return torch.full((2, 128), float(i))


def pair(i):
    return need("torch.testing._internal.two_tensor").TwoTensor(values(i), values(i))


# How to make each, and how to reach plain memory in it.
OVERTAKING = {
    "subclass": (lambda i: values(i).as_subclass(Image), lambda x: x.as_subclass(torch.Tensor)),
    "requires grad": (lambda i: values(i).requires_grad_(), lambda x: x.detach()),
    "wrapper": (pair, lambda x: x.b),
    "masked": (
        lambda i: torch.masked.masked_tensor(values(i), values(1) > 0),
        lambda x: x._masked_data,
    ),
    "nested": (lambda i: torch.nested.nested_tensor(list(values(i))), lambda x: x.values()),
    "sparse": (lambda i: values(i).to_sparse(), lambda x: x._values()),
    "compressed": (lambda i: values(i).to_sparse_csr(), lambda x: x.values()),
}


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("kind", OVERTAKING)
def test_they_overtake_compute_and_stay_until_it_has_run(gpu, kind, prefetch):
    make, plain = OVERTAKING[kind]
    batches = [[make(i)] for i in range(1, 9)]
    seen = [torch.zeros(256).cuda() for _ in batches]
    list(md.DeviceIterator(gpu.dev, batches, 2))  # The first time, loading kernels may wait.
    gpu.queue_compute()
    for target, (x,) in zip(seen, md.DeviceIterator(gpu.dev, batches, prefetch), strict=True):
        assert type(x) is type(batches[0][0])
        target.copy_(plain(x).view(-1))
    assert gpu.is_busy()
    assert [x.cpu().mean() for x in seen] == list(range(1, 9))


def test_quantized_tensors_arrive_from_a_loader(gpu):
    x = torch.quantize_per_tensor(values(3), 0.5, 0, torch.quint8)
    gpu.queue_compute()
    (out,) = iter([x]) | gpu.dev
    assert (out.is_cuda, out.q_scale()) == (True, 0.5)
    assert torch.equal((out | gpu.home).dequantize(), values(3))


def test_a_subclass_with_its_own_to_is_complete(gpu):
    class Scaled(torch.Tensor):
        def to(self, *args, **kwargs):
            moved = super().to(*args, **kwargs)
            moved.state = {"scale": torch.ones(4).to(*args, **kwargs).half()}
            return moved

    gpu.queue_compute()
    out = values(1).as_subclass(Scaled) | gpu.dev
    assert gpu.read_elsewhere(out.state["scale"]).tolist() == [1] * 4


def test_a_batch_is_claimed_by_the_stream_that_takes_it(gpu):
    seen = [torch.zeros(2, 128).cuda() for _ in range(12)]
    batches = md.DeviceIterator(gpu.dev, [values(i) for i in range(13)], 2)
    next(batches)
    with gpu.new_stream():
        gpu.queue_compute()
        for target in seen:
            target.copy_(next(batches))
            torch.cuda.default_stream().synchronize()
        assert [x.cpu().mean() for x in seen] == list(range(1, 13))
    batches.close()


def test_vmap_and_forward_gradients_take_the_plain_path(gpu):
    def there_and_back(x):
        return torch.stack([x * i for i in range(20)] | gpu.dev | gpu.home)

    x = torch.arange(6.0).reshape(2, 3)
    expected = torch.stack([x * i for i in range(20)])
    assert torch.equal(torch.vmap(there_and_back, out_dims=1)(x), expected)
    ad = torch.autograd.forward_ad
    with ad.dual_level():
        assert torch.equal(ad.unpack_dual(there_and_back(ad.make_dual(x, x))).tangent, expected)


def test_gradients_come_home_from_a_busy_gpu(gpu):
    xs = [torch.ones(3, requires_grad=True) for _ in range(20)]
    gpu.queue_compute()
    torch.stack(xs | gpu.dev | gpu.home).sum().backward()
    assert [x.grad.tolist() for x in xs] == [[1, 1, 1]] * 20


def test_each_result_owns_its_memory(gpu):
    there = [torch.ones(4) for _ in range(20)] | gpu.dev
    for x in (*there, *(there | gpu.home)):
        assert x.untyped_storage().nbytes() == x.nbytes
        assert x._base is None
        assert x.is_cuda or not x.is_pinned()


@pytest.mark.parametrize(("length", "leaves"), [(2, 1), (2, 20), (1 << 19, 1)])
@pytest.mark.parametrize("lazily", [torch.conj, torch._neg_view])
def test_a_lazy_sign_is_applied_both_ways(gpu, lazily, length, leaves):
    hosts = [torch.full((length,), 1 + 2j) for _ in range(leaves)]
    up, there = list(map(lazily, hosts)) | gpu.dev, hosts | gpu.dev
    gpu.queue_compute()
    down = list(map(lazily, there)) | gpu.home
    assert {x[-1].item() for x in down + (up | gpu.home)} == {lazily(hosts[0])[0].item()}
