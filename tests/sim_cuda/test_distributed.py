"""A script for NCCL, under torchrun."""

from pathlib import Path

import pytest
from support import collectives
from support.ranks import torchrun

SCRIPT = """
import copy, os, torch, torch.distributed as dist
from torch import nn
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group(BACKEND)
torch.manual_seed(0)
whole = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh())
model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
x = torch.rand(8, 2, 3)
for net, batch in ((whole, x), (model, x.chunk(2)[rank].cuda())):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad(), net(batch).square().mean().backward(), optimizer.step()
assert {p.grad.device for p in model.parameters()} == {torch.device("cuda", rank)}
torch.testing.assert_close(model.module.state_dict(), whole.state_dict(), check_device=False)
total, names = torch.ones(1, device="cuda"), [None, None]
dist.all_reduce(total), dist.all_gather_object(names, str(total.device)), dist.barrier()
os.write(1, f"{total.item()} {names}\\n".encode())
dist.destroy_process_group()
"""


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_two_ranks_train_as_one_process_does(backend):
    Path("train.py").write_text(SCRIPT.replace("BACKEND", repr(backend)))
    printed = torchrun("train.py")
    assert printed.splitlines() == ["2.0 ['cuda:0', 'cuda:1']"] * 2


def test_no_move_between_two_steps_stops_the_averaging():
    printed = torchrun("-m", "support.replicas")
    assert sorted(printed.splitlines()) == ["cuda:0 agrees", "cuda:1 agrees"]


@pytest.fixture(scope="module")
def passed_on_two_ranks():
    return torchrun("-m", "support.collectives").split()


@pytest.mark.parametrize("case", collectives.CASES)
def test_on_two_ranks(case, passed_on_two_ranks):
    assert passed_on_two_ranks.count(case) == 2
