"""FSDP, DDP and DTensor."""

import pytest
from support import need, python
from support.twins import WAYS, Way, agree

torch = need("torch")
nn = torch.nn
CAST, DEVICE, HALF = WAYS["cast"], WAYS["device"], Way("cpu", torch.bfloat16)
X = torch.linspace(-1, 1, 128).reshape(2, 64)


def net():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


@pytest.fixture(scope="module")
def group():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("group")
@pytest.mark.parametrize("used", [False, True])
def test_fsdp2(used):
    fully_shard = need("torch.distributed.fsdp").fully_shard
    mesh = need("torch.distributed.device_mesh").init_device_mesh("cpu", (1,))

    def make():
        model = net()
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        if used:
            model(X).sum().backward()
        return model

    def use(model):
        state = {key: value.full_tensor() for key, value in model.state_dict().items()}
        if used:  # After its first pass, FSDP2 keeps to its first dtype, with `to` as well.
            return state, [p.grad.full_tensor() for p in model.parameters()]
        (loss := model(CAST(X)).sum()).backward()
        return state, loss, [p.grad.full_tensor() for p in model.parameters()]

    agree(make, use, CAST)


@pytest.mark.usefixtures("group")
def test_ddp_runs(way):
    agree(lambda: nn.parallel.DistributedDataParallel(net()), lambda model: model(way(X)), way)


def test_dtensor():
    python("""
        import copy, torch, mldevices as md
        from torch.distributed import FileStore, init_process_group
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        init_process_group("gloo", store=FileStore("store", 1), rank=0, world_size=1)
        mesh, dev = init_device_mesh("cpu", (1,)), md.cpu_device(dtype="float64")
        x = distribute_tensor(torch.rand(4, 2), mesh, [Shard(0)])
        out = {"x": x} | dev
        assert out["x"].placements == x.placements
        assert torch.equal(out["x"].full_tensor(), x.double().full_tensor())
        layer = torch.nn.Linear(2, 4)
        twins = layer, copy.deepcopy(layer)
        ours, theirs = (parallelize_module(twin, mesh, ColwiseParallel()) for twin in twins)
        ours | dev, theirs.double()
        for model in (ours, theirs):
            model(torch.ones(3, 2).double()).sum().backward()
        assert torch.equal(ours.weight.grad.full_tensor(), theirs.weight.grad.full_tensor())
    """)
