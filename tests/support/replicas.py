"""The law of training, on several ranks. `torchrun -m support.replicas` checks it on each GPU."""

import copy
import gc
import itertools
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import mldevices as md

DDP = nn.parallel.DistributedDataParallel
OPTIONS = [
    {},
    {"find_unused_parameters": True},
    {"gradient_as_bucket_view": True},
    {"static_graph": True},
    {"bucket_cap_mb": 1e-4},
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.norm(self.first(x)).tanh())


class OwnWay(Net):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


def doubling(calls, bucket):
    calls.append(1)
    bucket.buffer().mul_(2)
    return allreduce_hook(None, bucket)


def park(x):
    with md.offloaded(x):
        assert md.get_device(x[0] if isinstance(x, tuple) else x) == "cpu"


def park_on_one_rank(run):
    if dist.get_rank() == 0:
        park(run.ddp.module)


def park_frozen(run):
    park(run.ddp.module.requires_grad_(False))
    run.ddp.requires_grad_()


def park_behind_gc_freeze(run):
    gc.freeze()
    park(run.ddp.module)
    gc.unfreeze()


def evaluate_cast_on_one_rank(run):
    if dist.get_rank() == 0:
        dtype = run.ddp.module.first.weight.dtype
        run.ddp | run.dev.with_options(dtype="float64")
        with torch.no_grad():
            run.ddp.module.eval()(torch.ones(2, 4, dtype=torch.float64, device=run.dev))
        run.ddp.train() | run.dev.with_options(dtype=dtype)


MOVES = [
    lambda run: park(run.ddp.module),
    lambda run: park((run.ddp, run.optimizer)),
    lambda run: park(run.ddp.module.norm),
    lambda run: run.ddp | md.cpu_device() | run.dev,
    lambda run: run.optimizer | md.cpu_device() | run.dev,
    lambda run: (run.ddp.module | md.cpu_device()).to(run.dev),
    lambda run: copy.deepcopy(run.ddp | md.cpu_device()) and run.ddp | run.dev,
    park_on_one_rank,
    park_frozen,
    park_behind_gc_freeze,
    evaluate_cast_on_one_rank,
]


class Run:
    def __init__(self, seed, dev):
        torch.manual_seed(seed)
        self.seed, self.dev, self.calls = seed, dev, []
        self.wrap((OwnWay if seed % 3 == 0 else Net)().to(dev))
        self.optimizer = torch.optim.SGD(self.ddp.parameters(), 0.1, momentum=0.5)
        self.data = torch.Generator().manual_seed(dist.get_rank())

    def wrap(self, model):
        options = OPTIONS[self.seed % len(OPTIONS)]
        self.ddp = DDP(model, device_ids=[self.dev.index], init_sync=False, **options)
        if self.seed % 4 == 1:
            self.ddp.register_comm_hook(self.calls, doubling)

    def step(self):
        self.optimizer.zero_grad()
        x = torch.rand(3, 4, generator=self.data).to(self.ddp.module.first.weight)
        self.ddp(x).square().mean().backward()
        self.optimizer.step()

    def cast_by_hand(self):
        model = self.ddp.module.to(torch.float64)
        self.optimizer.load_state_dict(self.optimizer.state_dict())
        self.wrap(model)

    def cast(self):
        model = self.ddp if self.seed % 2 else self.ddp.module
        (model, self.optimizer) | self.dev.with_options(dtype="float64")


def check_the_law(seed, dev):
    rng, still, moved = random.Random(seed), Run(seed, dev), Run(seed, dev)
    casts_at = rng.choice([None, 0, 2])
    for i in range(5):
        if i == casts_at:
            still.cast_by_hand(), moved.cast()
        (rng.choice(MOVES) if i else MOVES[seed % len(MOVES)])(moved)
        still.step(), moved.step()
    ours, theirs = ([p.cpu() for p in run.ddp.parameters()] for run in (moved, still))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{seed}: {text}")
    both = [None, None]
    dist.all_gather_object(both, [p.tolist() for p in ours])
    assert both[0] == both[1], seed


def check_refusals(dev):
    x = torch.ones(2, 4, dtype=torch.float64, device=dev)
    ddp = DDP(Net().to(dev), device_ids=[dev.index])
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    for move, cause in ((dev.with_options(dtype="float64"), "hooks"), (md.cpu_device(), "ids")):
        with pytest.raises(md.DeviceError, match=f"{cause}.*wrap its .module again"):
            (ddp | move)(x)
    (ddp | dev.with_options(dtype="float32"))(x.float()).sum().backward()


def check_a_copy_and_a_new_wrapper(dev):
    ddp = DDP(Net().to(dev), device_ids=[dev.index])
    wide = dev.with_options(dtype="float64")
    twin, again = wide(ddp, copy=True), DDP((ddp | wide).module, device_ids=[dev.index])
    park(again)
    for model, _ in itertools.product((twin, again), range(2)):
        model(torch.rand(3, 4).to(dev).double() + dist.get_rank()).square().sum().backward()
        both = [None, None]
        dist.all_gather_object(both, model.module.last.bias.grad.tolist())
        assert both[0] == both[1]


if __name__ == "__main__":
    dev = md.local_device(force=True)
    dist.init_process_group("nccl")
    for seed in range(int(os.environ.get("TEST_SEEDS", "22"))):
        check_the_law(seed, dev)
    check_refusals(dev)
    check_a_copy_and_a_new_wrapper(dev)
    os.write(1, f"{dev} agrees\n".encode())
    dist.destroy_process_group()
