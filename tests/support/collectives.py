"""Code for NCCL, which torchrun runs on two ranks. Each prints the names of the cases that pass."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def on_gpu(*values, **options):
    return torch.tensor(values, device="cuda", **options)


@case
def it_says_that_it_is_nccl(rank):
    assert dist.get_backend() == "nccl" and dist.is_nccl_available()
    assert torch.cuda.nccl.version() >= (2, 20)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    assert dist.get_backend(dist.new_group(pg_options=options)) == "nccl"
    alone = dist.new_group([1])
    if rank == 1:
        dist.barrier(alone)


@case
def reductions(rank):
    wanted = {"SUM": [3, 10], "AVG": [1.5, 5], "PRODUCT": [2, 24], "MIN": [1, 4], "MAX": [2, 6]}
    for name, values in wanted.items():
        for dtype in (torch.float32, torch.bfloat16):
            x = on_gpu(1 + rank, 6 - 2 * rank, dtype=dtype)
            dist.all_reduce(x, getattr(dist.ReduceOp, name))
            assert x.tolist() == values
    x = on_gpu(1.0 + rank)
    assert dist.all_reduce(x, async_op=True).get_future().wait()[0].device == x.device
    dist.reduce(x, 1)
    assert x.item() == 3 + 3 * rank
    dist.reduce_scatter_tensor(x, on_gpu(1.0, 2.0 + rank))
    assert x.item() == [2, 5][rank]
    uneven = torch.empty(1 + rank, device="cuda")
    dist.reduce_scatter(uneven, [on_gpu(1.0), on_gpu(2.0, 3.0 * rank)])
    assert uneven.tolist() == [[2], [4, 3]][rank]
    image = torch.rand(1, 2, 2, 2, device="cuda").contiguous(memory_format=torch.channels_last)
    dist.all_reduce(image.fill_(rank))
    assert image.eq(1).all()


@case
def gathers_and_scatters(rank):
    stacked = torch.empty(2, 2, 1, dtype=torch.long, device="cuda")
    dist.all_gather_into_tensor(stacked, on_gpu([rank], [7]))
    assert stacked.tolist() == [[[0], [7]], [[1], [7]]]
    uneven = [on_gpu(0), on_gpu(0, 0)]
    dist.all_gather(uneven, on_gpu(*[rank + 1] * (rank + 1)))
    assert [x.tolist() for x in uneven] == [[1], [2, 2]]
    x, both = on_gpu(rank + 5), [on_gpu(0), on_gpu(0)]
    dist.gather(x, both if rank else None, dst=1)
    dist.scatter(x, both[::-1] if rank else None, src=1)
    assert x.item() == 6 - rank
    dist.broadcast(x, 0)
    assert x.item() == 6
    dist.all_to_all(both, [on_gpu(rank), on_gpu(rank + 10)])
    assert torch.cat(both).tolist() == [[0, 1], [10, 11]][rank]
    got = torch.empty(2 + 2 * rank, dtype=torch.long, device="cuda")
    dist.all_to_all_single(got, on_gpu(1, 2, 3) + 10 * rank, [1 + rank] * 2, [1, 2])
    assert got.tolist() == [[1, 11], [2, 3, 12, 13]][rank]


@case
def point_to_point(rank):
    got, other = on_gpu(0.0), 1 - rank
    operations = [
        dist.P2POp(dist.isend, on_gpu(rank + 1.0), other),
        dist.P2POp(dist.irecv, got, other),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert got.item() == other + 1


@case
def refusals(rank):
    x = torch.ones(4, device="cuda")
    for call, message in [
        (lambda: dist.all_reduce(x.cpu()), "No backend type associated with device type cpu"),
        (lambda: dist.all_reduce(x[::2]), "must be contiguous"),
        (lambda: dist.broadcast(x.view(2, 2).T, 0), "must be contiguous"),
        (lambda: dist.all_gather([x.cpu(), x.cpu()], x), "must be CUDA and dense"),
        (lambda: dist.send(x[::2], 1 - rank), "non-overlapping and dense"),
        (lambda: dist.all_reduce(x.short()), "not supported for NCCL"),
        (lambda: dist.all_reduce(x.int(), dist.ReduceOp.BOR), "ReduceOp.BOR with NCCL"),
        (lambda: dist.all_reduce(x.cuda(0)), "Duplicate GPU detected"),
        (lambda: dist.all_reduce(x[rank:]), "ranks disagree"),
        (lambda: dist.broadcast(x, 0) if rank else dist.all_reduce(x), "ranks disagree"),
    ]:
        with pytest.raises(Exception, match=message):
            call()
    assert x.tolist() == [1] * 4


@case
def gloo_takes_host_tensors_and_strided_ones(rank):
    gloo, both = dist.new_group(backend="gloo"), dist.new_group(backend="cpu:gloo,cuda:nccl")
    x, host = torch.arange(4.0, device="cuda"), torch.ones(1)
    dist.all_reduce(x[::2], group=gloo), dist.all_reduce(host, group=both)
    assert (x.tolist(), host.item()) == ([0, 1, 4, 3], 2)
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(x[::2], group=both)


def trained(model, x):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad(), model(x).square().mean().backward(), optimizer.step()
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [p.detach().cpu() for p in whole]


def model_and_batch():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)), torch.rand(8, 4)


@case
def fsdp2_trains_to_the_cpus_numbers(rank):
    from torch.distributed.fsdp import fully_shard

    model, x = model_and_batch()
    sharded = copy.deepcopy(model).cuda()
    fully_shard(sharded[0]), fully_shard(sharded)
    torch.testing.assert_close(trained(sharded, x.chunk(2)[rank].cuda()), trained(model, x))


@case
def fsdp2_starts_from_the_meta_device(rank):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        layer = nn.Linear(4, 8)
    torch.manual_seed(0)
    fully_shard(layer).to_empty(device="cuda").reset_parameters()
    first, second = layer.weight.full_tensor().chunk(2)
    assert first.abs().max() <= 0.5 and not first.equal(second)


@case
def tensor_parallelism_trains_to_the_cpus_numbers(rank):
    from torch.distributed.tensor import parallel

    model, x = model_and_batch()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
    split = parallel.parallelize_module(copy.deepcopy(model).cuda(), mesh, plan)
    torch.testing.assert_close(trained(split, x.cuda()), trained(model, x))


if __name__ == "__main__":
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    for name, function in CASES.items():
        function(rank)
        os.write(1, f"{name}\n".encode())
    dist.destroy_process_group()
