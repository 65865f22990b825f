"""Code as it is written for CUDA. `mldevices sim --gpus 2 --memory 1GiB` runs these tests."""

import copy
import io
import multiprocessing
import sys
import threading
import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import mldevices as md
from mldevices.testing import simulate


def test_devices():
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert torch.accelerator.current_accelerator().type == "cuda" and torch.cuda.is_bf16_supported()
    with torch.cuda.device(1):
        x = torch.ones(2).cuda()
    assert (repr(x), torch.cuda.current_device()) == ("tensor([1., 1.], device='cuda:1')", 0)
    assert (x + 1).device == torch.zeros_like(x).device == x.cuda(0).to(1).device == x.device
    old = torch.cuda.FloatTensor([1]), torch.arange(2).type(torch.cuda.FloatTensor)
    assert all(isinstance(y, torch.cuda.FloatTensor) and y.is_cuda for y in old)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        x.cuda(2)
    with torch.device("cuda"):
        assert nn.Linear(1, 1)(torch.rand(1)).is_cuda


def test_mldevices_itself():
    dev = md.gpu_device(library="torch")
    assert (str(dev), dev.name, dev.memory_info().total) == ("cuda:0", "Simulated GPU", 1 << 30)
    assert md.gpu_device() == dev and md.gpu_device("free").backend == "cuda"
    batches = md.DeviceIterator(dev, [np.full(1 << 19, i, "float32") for i in range(3)], prefetch=1)
    assert [x.max().item() for x in batches if x.is_cuda] == [0, 1, 2]
    with pytest.raises(md.DeviceError, match="name 'cuda'"):
        md.as_device("sim", library="torch")


def test_simulate_records_the_commands_gpus():
    earlier = torch.ones(1000, device="cuda")
    with simulate(memory="1MiB") as record:
        x = torch.ones(256) | md.gpu_device()
        assert x.is_cuda and [x.sum().item() for _ in range(2)] == [256] * 2
        with pytest.raises(torch.OutOfMemoryError, match="CUDA is out of memory"):
            earlier.repeat(1000)
    assert (record.peak_memory, len(record.transfers)) == (1028, 1)
    assert [wait.what for wait in record.waits].count("item") == 2
    with pytest.raises(md.DeviceError, match="can't be like metal"), simulate(like="metal"):
        pass


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}], ids=str)
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_mixed_precision(dtype, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8), nn.Dropout(0.1), nn.Linear(8, 2)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, **options)
    scaler, losses = torch.amp.GradScaler(init_scale=16), []
    x, y = torch.rand(4, 4, device="cuda"), torch.tensor([0, 1, 0, 1], device="cuda")
    for _ in range(20):
        with torch.autocast("cuda", dtype):
            out = model(x)
            loss = nn.functional.cross_entropy(out, y)
        assert (out.dtype, out.softmax(0, torch.float32).dtype, loss.dtype) == (
            dtype,
            *[x.dtype] * 2,
        )
        optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1), scaler.step(optimizer), scaler.update()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_each_device_has_its_own_random_numbers():
    def draw(device):
        return nn.functional.dropout(torch.rand(8, device=device)).tolist()

    torch.manual_seed(1)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = draw("cuda:0")
    assert draw("cuda:0") != first == draw("cuda:1") and torch.get_rng_state().equal(host)
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng([0]):
        assert draw("cuda:0") == first
    assert draw("cuda:0") == first
    generator = torch.Generator("cuda").manual_seed(2)
    twin = copy.deepcopy(generator)
    assert torch.equal(*(torch.randperm(9, generator=g, device="cuda") for g in (generator, twin)))


def test_checkpointing_repeats_the_dropout():
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(
        lambda x: torch.dropout(x, 0.5, True), x, use_reentrant=False
    )
    y.sum().backward()
    assert x.grad.equal(y)


def test_streams_and_events():
    side, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in "ab")
    start.record(), side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        x = torch.ones(2).pin_memory().cuda(non_blocking=True)
        (x.requires_grad_() * 2).sum().backward()
    x.record_stream(torch.cuda.current_stream()), end.record(side), end.wait(), end.synchronize()
    side.synchronize(), torch.cuda.synchronize()
    assert (
        torch.cuda.current_stream() == torch.cuda.default_stream() and side.query() and end.query()
    )
    assert start.elapsed_time(end) > 0 and torch.cuda.Stream(1).device.index == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_memory(workers):
    batch = next(iter(DataLoader(torch.arange(4.0), 2, pin_memory=True, num_workers=workers)))
    assert batch.is_pinned() and batch[1:].is_pinned() and not batch.clone().is_pinned()
    assert torch.empty(2, pin_memory=True).is_pinned()


def test_memory_is_counted_for_each_gpu_and_limited():
    before = [torch.cuda.memory_allocated(gpu) for gpu in (0, 1)]
    torch.cuda.reset_peak_memory_stats(1)
    x = torch.ones(1 << 18, device="cuda:1")
    (x + 1).view(-1, 2).abs_()
    assert [torch.cuda.memory_allocated(gpu) for gpu in (0, 1)] == [
        before[0],
        before[1] + (1 << 20),
    ]
    peak = before[1] + (2 << 20)
    assert torch.cuda.max_memory_allocated(1) == torch.accelerator.max_memory_allocated(1) == peak
    assert torch.cuda.mem_get_info(1) == ((1023 << 20) - before[1], 1 << 30)
    assert "Allocated memory" in torch.cuda.memory_summary()
    with pytest.raises(torch.cuda.OutOfMemoryError, match=r"CUDA out of memory.* 1024\.00 MiB"):
        torch.empty(1 << 28, device="cuda:1")
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated(1) == before[1]


def test_views_follow_a_resize():
    x = torch.arange(2.0, device="cuda")
    view = x[:1]
    x.resize_(1 << 16)[0] = 7
    assert view.item() == 7 and view.data_ptr() == x.data_ptr()
    x.set_()
    assert (view.item(), x.numel(), x.is_cuda) == (7, 0, True)


def test_the_sync_debug_mode():
    x, host = torch.ones(2, device="cuda"), torch.ones(2)
    mask = x > 0
    waiting = [
        x.cpu,
        x.tolist,
        host.cuda,
        x.sum().item,
        x.nonzero,
        lambda: x[mask],
        lambda: x[host.long()],
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        x[mask] = 1.0
        x.repeat_interleave(x.long(), output_size=2), host.cuda(non_blocking=True)
        md.gpu_device(non_blocking=True)([host])
        for wait in waiting:
            with pytest.raises(RuntimeError, match="synchronizing"):
                wait()
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing") as warned:
            x.cpu()
        assert warned[0].filename == __file__
    finally:
        torch.cuda.set_sync_debug_mode(0)


def test_saving_and_copying():
    x, file = torch.arange(4.0, device="cuda:1"), io.BytesIO()
    torch.save([x, x[2:]], file), file.seek(0)
    for whole, part in (torch.load(file), copy.deepcopy([x, x[2:]])):
        part += 1
        assert (whole.device, whole.tolist()) == (x.device, [0, 1, 3, 4])
    file.seek(0)
    assert torch.load(file, map_location="cuda:0")[0].get_device() == 0


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_tensors(layout):
    dense = torch.tensor([[0.0, 1], [2, 0]])
    there = dense.cuda(1)
    for x in (dense.to_sparse(layout=layout).cuda(1), there.to_sparse(layout=layout)):
        assert (x.layout, x.device, x.cpu().to_dense().tolist()) == (
            layout,
            there.device,
            dense.tolist(),
        )
        assert (x @ there).equal(there @ there) and x.clone().mul_(2).to_dense().equal(2 * there)
        with pytest.raises(RuntimeError, match="same device"):
            x @ dense


def test_sparse_gradients():
    def train(device):
        torch.manual_seed(0)
        table = nn.Embedding(4, 2, sparse=True).to(device)
        optimizer = torch.optim.SparseAdam(table.parameters())
        for ids in ([0, 2], [2, 3]):
            table(torch.tensor(ids, device=device)).sum().backward(), optimizer.step()
        return table.weight.tolist()

    assert train("cuda") == train("cpu")


def test_data_parallel():
    model, x = nn.Linear(2, 1), torch.rand(4, 2)
    model(x).sum().backward()
    parallel, seen = nn.DataParallel(copy.deepcopy(model).cuda()), set()
    parallel.zero_grad()
    parallel.module.register_forward_hook(lambda _, __, y: seen.add(y.get_device()))
    parallel(x).sum().backward()
    torch.testing.assert_close(parallel.module.weight.grad.cpu(), model.weight.grad)
    assert seen == {0, 1}


def test_a_backward_pass_on_another_thread_and_across_gpus():
    x = torch.ones(2, device="cuda", requires_grad=True)
    thread = threading.Thread(target=lambda: (x.cuda(1) * 3).cpu().sum().backward())
    thread.start(), thread.join()
    assert x.grad.tolist() == [3, 3]


def use_cuda():
    with pytest.raises(RuntimeError, match="forked subprocess"):
        torch.ones(1).cuda()
    sys.exit(7)


def test_a_fork_cannot_use_cuda():
    torch.ones(1).cuda()
    child = multiprocessing.get_context("fork").Process(target=use_cuda)
    child.start(), child.join()
    assert child.exitcode == 7


@pytest.mark.filterwarnings("ignore")
def test_what_it_lacks_says_so_in_a_line():
    x = torch.ones(2, 2, device="cuda")
    for lacking in (
        torch.cuda.CUDAGraph,
        lambda: torch.cudnn_affine_grid_generator(x, 1, 1, 1, 1),
        lambda: torch.quantize_per_tensor(x, 1, 0, torch.qint8),
        lambda: pytest.importorskip("torch.utils.cpp_extension").CUDAExtension("a", ["a.cu"]),
    ):
        with pytest.raises(NotImplementedError, match=r"^Simulated CUDA (has no|lacks) [^\n]*$"):
            lacking()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(2, 2), torch.ones(2, device="cuda")

    def forward(self, x):
        return self.layer(x) * self.table


def second(*shape):
    return torch.ones(shape, device="cuda:1")


TWO_GPU_BUGS = {
    "a bare cuda()": lambda: second(2) + torch.ones(2).cuda(),
    "a factory on 'cuda'": lambda: second(2) * torch.rand(2, device="cuda"),
    "a scalar of the other GPU": lambda: second(2) / torch.tensor(2.0, device="cuda:0"),
    "an index of the other GPU": lambda: second(2)[torch.tensor([0], device="cuda:0")],
    "a split model": lambda: nn.Linear(2, 2).cuda(0)(second(2)),
    "joining outputs": lambda: torch.cat([second(1), second(1).cuda(0)]),
}


@pytest.mark.parametrize("bug", TWO_GPU_BUGS.values(), ids=TWO_GPU_BUGS)
def test_a_bug_that_needs_two_gpus_is_caught_at_its_line(bug):
    with pytest.raises(RuntimeError, match=r"(?=.*cuda:0)(?=.*cuda:1)") as caught:
        bug()
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.lineno) == (__file__, bug.__code__.co_firstlineno)


def test_an_attribute_that_data_parallel_leaves_behind():
    with pytest.raises(RuntimeError, match=r"(?s)replica 1.*\* self.table.*cuda:0"):
        nn.DataParallel(Heads().cuda())(torch.ones(2, 2))
