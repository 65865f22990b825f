"""A script for NCCL, under torchrun."""

import socket
import sys
from pathlib import Path

import pytest
from support import succeed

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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address]
    printed = succeed(*launcher, "train.py", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert printed.splitlines() == ["2.0 ['cuda:0', 'cuda:1']"] * 2
