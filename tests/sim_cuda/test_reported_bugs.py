"""Twenty publicly reported bugs that a CPU hides and an NVIDIA GPU shows.

A model chose them, before running any and without reading the simulator, so the share that is
caught measures the simulator. Keep a bug that it misses as it is, and name it in `WHY_MISSED`.
The expected errors come from the reports: this file has not been checked on a real GPU.
"""

import contextlib
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

BUGS = {}
WHY_MISSED = {
    "convolution_trusted_to_float32_precision": "on an A100, cuDNN convolves in TF32 by default",
    "compute_does_not_wait_for_the_upload_stream": "on CUDA, the product races with the upload",
    "cuda_graph_output_kept_across_calls": "on CUDA, each run of a graph reuses its output buffer",
}
MISSED = set(WHY_MISSED)


def bug(error, match):
    def register(function):
        BUGS[function.__name__] = function, error, match
        return function

    return register


@contextlib.contextmanager
def nccl_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@bug(ValueError, "must be contiguous")
def nccl_gathers_a_strided_slice(fixed):
    """https://github.com/meta-pytorch/torchrec/issues/1889"""
    columns = torch.arange(12.0, device="cuda").view(3, 4)[:, :2]
    gathered = [torch.empty(3, 2, device="cuda")]
    with nccl_group():
        dist.all_gather(gathered, columns.contiguous() if fixed else columns)
        assert torch.equal(gathered[0], columns)


@bug(RuntimeError, "No backend type associated with device type cpu")
def nccl_broadcasts_a_host_tensor(fixed):
    """https://github.com/mistralai/mistral-inference/issues/252"""
    count = torch.tensor([7], device="cuda" if fixed else "cpu")
    with nccl_group():
        dist.broadcast(count, src=0)
        assert count.item() == 7


@bug(ValueError, "uniform dtype")
def fsdp_flattens_an_adapter_of_another_dtype(fixed):
    """https://github.com/eric-mitchell/direct-preference-optimization/issues/90"""
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = nn.Sequential(nn.Linear(4, 4).bfloat16(), nn.Linear(4, 4)).cuda()
    if fixed:
        model.bfloat16()
    with nccl_group():
        sharded = FullyShardedDataParallel(model, device_id=0)
        with torch.autocast("cuda", torch.bfloat16):
            out = sharded(torch.ones(2, 4, device="cuda"))
        out.sum().backward()


@bug(StopIteration, "in replica 0")
def replica_asks_for_its_first_parameter(fixed):
    """https://github.com/huggingface/transformers/issues/8145"""

    class Shifted(nn.Linear):
        def forward(self, x):
            like = self.weight if fixed else next(self.parameters())
            return super().forward(x) + like.new_ones(1)

    model = nn.DataParallel(Shifted(3, 2).cuda())
    assert model(torch.ones(4, 3, device="cuda")).shape == (4, 2)


@bug(RuntimeError, "unsafe to autocast")
def bce_of_probabilities_under_autocast(fixed):
    """https://github.com/graphnet-team/graphnet/issues/846"""
    head, labels = nn.Linear(3, 1).cuda(), torch.ones(4, 1, device="cuda")
    with torch.autocast("cuda"):
        logits = head(torch.ones(4, 3, device="cuda"))
        if fixed:
            loss = F.binary_cross_entropy_with_logits(logits, labels)
        else:
            loss = F.binary_cross_entropy(logits.sigmoid(), labels)
    loss.backward()


@bug(RuntimeError, "powers of two")
def half_fft_of_an_odd_length(fixed):
    """https://github.com/thuml/Time-Series-Library/issues/761"""
    project = nn.Linear(4, 24).cuda()
    with torch.autocast("cuda"):
        signal = project(torch.ones(2, 4, device="cuda"))
        assert torch.fft.rfft(signal.float() if fixed else signal).shape == (2, 13)


@bug(RuntimeError, "not implemented for ('Long'|torch.int64)")
def product_of_integer_matrices(fixed):
    """https://github.com/archon159/SELOR/issues/8"""
    picks = F.one_hot(torch.tensor([2, 0], device="cuda"), 3)
    table = torch.arange(6, device="cuda").view(3, 2)
    if fixed:
        picks, table = picks.float(), table.float()
    assert (picks @ table).tolist() == [[4, 5], [0, 1]]


@bug(RuntimeError, "No available kernel")
def flash_attention_with_a_mask(fixed):
    """https://github.com/Dao-AILab/flash-attention/issues/1321"""
    q = torch.randn(1, 2, 16, 32, device="cuda", dtype=torch.half)
    visible = torch.ones(16, 16, device="cuda", dtype=torch.bool).tril()
    masking = {"is_causal": True} if fixed else {"attn_mask": visible}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert F.scaled_dot_product_attention(q, q, q, **masking).shape == q.shape


@bug(RuntimeError, "only be called in training mode")
def saliency_of_an_lstm_in_eval_mode(fixed):
    """https://github.com/meta-pytorch/captum/issues/1159"""
    lstm = nn.LSTM(3, 4).cuda().eval()
    steps = torch.ones(5, 2, 3, device="cuda", requires_grad=True)
    with torch.backends.cudnn.flags(enabled=not fixed):
        lstm(steps)[0].sum().backward()
    assert steps.grad.shape == steps.shape


@bug(AssertionError, "not close")
def convolution_trusted_to_float32_precision(fixed):
    """https://github.com/IBM/aihwkit/issues/766"""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(4, 64, 16, 16, generator=generator)
    filters = torch.randn(64, 64, 3, 3, generator=generator) / 24
    exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
    with exact if fixed else contextlib.nullcontext():
        out = F.conv2d(images.cuda(), filters.cuda())
    torch.testing.assert_close(out.cpu(), F.conv2d(images, filters), atol=1e-4, rtol=1e-4)


@bug(AssertionError, "stale")
def host_reads_an_unfinished_download(fixed):
    """https://github.com/stepfun-ai/SteptronOss/pull/38"""
    ones = torch.ones(512, 512, device="cuda")
    scale = 1 + fixed  # A recycled buffer must not hold the answer already.
    host = (ones @ ones * scale).to("cpu", non_blocking=True)
    if fixed:
        torch.cuda.synchronize()
    assert host[-1, -1].item() == 512 * scale, "stale values"


@bug(AssertionError, "stale")
def compute_does_not_wait_for_the_upload_stream(fixed):
    """https://github.com/huggingface/diffusers/pull/13502"""
    value = 3.0 + fixed  # A recycled buffer must not hold the answer already.
    offloaded = torch.full((1024, 1024), value).pin_memory()
    x, uploads = torch.ones(1, 1024, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(uploads):
        weight = offloaded.to("cuda", non_blocking=True)
    if fixed:
        torch.cuda.current_stream().wait_stream(uploads)
    assert (F.linear(x, weight) == 1024 * value).all().item(), "stale values"


@bug(AssertionError, "another mask")
def snapshot_omits_the_gpu_generator(fixed):
    """https://github.com/Lightning-AI/pytorch-lightning/pull/14384"""
    x = torch.ones(256, device="cuda")
    host_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(x)
    torch.set_rng_state(host_state)
    if fixed:
        torch.cuda.set_rng_state(gpu_state)
    assert torch.equal(F.dropout(x), first), "the replay drew another mask"


@bug(RuntimeError, "Expected a ('cuda' device type for generator|generator on cuda)")
def shuffling_with_cuda_as_the_default_device(fixed):
    """https://github.com/NarcissusEx/CuNeRF/issues/8"""
    with torch.device("cuda"):
        generator = torch.Generator("cuda") if fixed else None
        loader = DataLoader(range(6), batch_size=6, shuffle=True, generator=generator)
        assert sorted(next(iter(loader)).tolist()) == list(range(6))


@bug(RuntimeError, "Cannot re-initialize CUDA in forked subprocess")
def forked_worker_uploads_its_samples(fixed):
    """https://github.com/pytorch/pytorch/issues/77159"""

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            sample = torch.full((3,), float(index))
            return sample if fixed else sample.cuda()

    model = nn.Linear(3, 1).cuda()
    for batch in DataLoader(Samples(), num_workers=1, multiprocessing_context="fork", timeout=30):
        model(batch.cuda())


@bug(RuntimeError, "cannot pin")
def loader_pins_data_already_on_the_gpu(fixed):
    """https://github.com/DavidWBressler/GCNN/issues/2"""
    tokens = torch.arange(8, device="cuda").view(4, 2)
    assert len(list(DataLoader(tokens, batch_size=2, pin_memory=not fixed))) == 2


@bug(AssertionError, "memory grows")
def validation_total_keeps_every_graph(fixed):
    """https://github.com/leftthomas/SRGAN/issues/43"""
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).cuda().eval()
    total, used = 0, []
    with torch.set_grad_enabled(not fixed):
        for _ in range(6):
            total = total + model(torch.ones(1024, 64, device="cuda")).mean()
            used.append(torch.cuda.memory_allocated())
    assert used[-1] - used[1] < 2**18, "memory grows with each batch"


@bug(RuntimeError, "does not have a deterministic implementation")
def adaptive_pooling_in_deterministic_mode(fixed):
    """https://github.com/pytorch/pytorch/issues/108341"""
    maps = torch.ones(1, 2, 8, 8, device="cuda", requires_grad=True)
    pool = nn.AvgPool2d(4) if fixed else nn.AdaptiveAvgPool2d(2)
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        pool(maps).sum().backward()
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


@bug(TypeError, "torch.ByteTensor")
def map_location_moves_the_generator_state(fixed):
    """https://github.com/lanl/hippynn/pull/12"""
    file = io.BytesIO()
    torch.save({"weight": torch.ones(2, device="cuda:1"), "rng": torch.get_rng_state()}, file)
    file.seek(0)
    state = torch.load(file, map_location="cuda:0")["rng"]
    torch.set_rng_state(state.cpu() if fixed else state)


@bug(RuntimeError, "overwritten by a subsequent run")
def cuda_graph_output_kept_across_calls(fixed):
    """https://github.com/pytorch/pytorch/issues/170604"""
    double = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    kept = []
    try:
        for step in range(3):
            out = double(torch.full((4,), float(step), device="cuda"))
            kept.append(out.clone() if fixed else out)
        assert [out[0].item() for out in kept] == [0, 2, 4]
    finally:
        torch.compiler.reset()


def case(name):
    # Only "did not raise" counts as a miss: a fixed form that breaks still fails its test.
    miss = pytest.mark.xfail(
        name in MISSED, reason=WHY_MISSED.get(name, ""), raises=pytest.fail.Exception, strict=True
    )
    return pytest.param(name, marks=miss)


@pytest.mark.parametrize("name", [case(name) for name in BUGS])
def test_the_fix_passes_and_the_bug_raises(name):
    function, error, match = BUGS[name]
    function(fixed=True)
    with pytest.raises(error, match=match):
        function(fixed=False)
