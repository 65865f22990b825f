"""What works on the simulated GPU, what it lacks, and what it records."""

import copy
import gc
import io
import pickle
import sys

import numpy as np
import pytest
import torch
from support import need
from support.signals import interrupt
from torch.utils.data import DataLoader

import mldevices as md
from mldevices.testing import simulate


def test_what_cuda_allows(sim):
    x = torch.arange(4.0, device=sim)
    assert (x * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]
    x[torch.tensor([True, False, False, False])] = 9
    assert torch.empty(4).copy_(x).tolist() == [9, 1, 2, 3]
    with pytest.raises(RuntimeError, match=r"add: .* other is on cpu .* sim:0"):
        x + torch.ones(4)
    assert sys.gettrace() is None or "coverage" in sys.modules


def test_copies_saves_and_printing(sim):
    x = torch.arange(6.0, device=sim)
    torch.save([x, x[2:]], file := io.BytesIO())
    file.seek(0)
    for whole, part in (copy.deepcopy([x, x[2:]]), torch.load(file)):
        part += 1
        assert (whole.device, whole.tolist()) == (x.device, [0, 1, 3, 4, 5, 6])
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)
    assert repr(x[:2]) == "tensor([0., 1.], device='sim:0')"


def test_torchs_own_move_keeps_parameters_and_ties(sim):
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.LazyLinear(1)
    )
    weight = model[1].weight = model[0].weight
    model.to(sim)(torch.ones(2, device=sim)).backward()
    assert model[0].weight is model[1].weight is weight and weight.grad.device == torch.device(sim)


def test_a_plug_in_whose_tensors_cannot_take_the_cpus_data(sim, monkeypatch):
    monkeypatch.setattr(
        torch, "_has_compatible_shallow_copy_type", lambda a, b: a.device == b.device
    )
    model, seen = torch.nn.Linear(2, 1), []
    weight = model.weight
    weight.register_hook(seen.append)
    (model | sim)(torch.ones(2, device=sim)).backward()
    assert model.weight is weight and [grad.tolist() for grad in seen] == [[[1, 1]]]


def test_generators(sim):
    generator = torch.Generator("sim").manual_seed(1)
    twin = copy.deepcopy(generator)
    draws = [torch.rand(3, generator=g, device=sim).cpu() for g in (generator, twin)]
    assert torch.equal(*draws)
    assert torch.equal(draws[0], torch.rand(3, generator=torch.Generator().manual_seed(1)))
    assert isinstance(generator, torch.Generator) and isinstance(
        torch.default_generator, torch.Generator
    )
    assert (torch.Generator | None) and twin.device == torch.device(sim)
    with torch.random.fork_rng(device_type="sim"):
        inside = torch.rand(2, device=sim)
    assert torch.equal(inside, torch.rand(2, device=sim))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_pinned_loader(sim, workers):
    batches = list(DataLoader(torch.arange(4.0), 2, pin_memory=True, num_workers=workers))
    assert batches[0].is_pinned() and not torch.ones(1).is_pinned()
    assert batches[1].to(sim, non_blocking=True).to("cpu", non_blocking=True).tolist() == [2, 3]


def test_autocast_follows_cudas_policy(sim):
    x = torch.ones(2, 2, device=sim)
    with torch.autocast("sim", torch.float16):
        y = x @ x
        attended = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        assert (y.dtype, attended.dtype, y.softmax(0).dtype) == (torch.half, torch.half, x.dtype)
        assert (x.cpu() @ x.cpu()).dtype == x.dtype


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop", "Adagrad", "LBFGS"])
def test_optimizers(sim, name):
    def train(device, **options):
        w = torch.ones(3, device=device, requires_grad=True)
        optimizer = getattr(torch.optim, name)([w], lr=0.1, **options)

        def loss():
            optimizer.zero_grad()
            (value := (w - torch.arange(3, device=device)).square().sum()).backward()
            torch.nn.utils.clip_grad_norm_(w, 1.0)
            return value

        return [optimizer.step(loss).item() for _ in range(3)]

    assert train(sim) == pytest.approx(train("cpu"))
    if name == "AdamW":
        assert train(sim, fused=True) == pytest.approx(train("cpu", fused=True))


def test_a_padded_transformer_in_evaluation(sim):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).eval(), torch.rand(1, 3, 4)
    mask = torch.tensor([[False, False, True]])
    expected = model(x, src_key_padding_mask=mask)
    with torch.no_grad():
        got = model.to(sim)(x.to(sim), src_key_padding_mask=mask.to(sim))
    torch.testing.assert_close(got.cpu()[:, :2], expected[:, :2])


def test_operators_that_pass_numbers_or_lazy_zeros_on(sim):
    x = torch.tensor([-1.0, 2.0], device=sim, requires_grad=True)
    x.sgn().take_along_dim(torch.tensor([1], device=sim), 0).sum().backward()
    assert x.grad.tolist() == [0, 0]


def test_what_it_lacks_says_so(sim):
    x = torch.eye(2, device=sim)
    for lacking in (x.to_sparse, lambda: torch.eye(2).to_sparse().to(sim)):
        with pytest.raises(NotImplementedError, match="sim has no sparse"):
            lacking()
    with pytest.raises(NotImplementedError, match="sim lacks aten::cudnn_affine_grid_generator"):
        torch.cudnn_affine_grid_generator(x, 1, 1, 1, 1)
    with pytest.raises(RuntimeError, match="only device"):
        x.to("sim:1")
    with pytest.raises(md.DeviceError, match="out of range"):
        md.as_device("sim:1")


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors"])
def test_a_load_that_runs_out_of_memory_keeps_none(name, monkeypatch):
    monkeypatch.setattr("mldevices.adaptors.batches.WHOLE", 1)
    arrays = {key: np.ones(16 << 20, "uint8") for key in "abc"}
    np.savez("a.npz", **arrays), need("safetensors.numpy").save_file(arrays, "a.safetensors")
    with simulate(memory="40MiB"):
        dev = md.gpu_device(library="torch")
        with pytest.raises(md.DeviceError, match=r"x\['c'\] needs .* out of memory") as caught:
            md.load(name, dev)
        assert dev.memory_info().free == 40 << 20  # Though the error is still held.
        del caught


def test_memory_is_limited_and_measured():
    with simulate(memory="1MiB") as record:
        dev = md.gpu_device()
        x = torch.ones(100_000, device=dev)
        assert dev.memory_info() == (2**20 - 400_000, 2**20)
        for _ in range(3):
            (x + 1).view(-1, 10).abs_()
        for too_much in (lambda: x.repeat(2), lambda: torch.zeros(2**40, device=dev)):
            with pytest.raises(torch.OutOfMemoryError, match="sim:0 is out of memory"):
                too_much()
        with pytest.raises(md.DeviceError, match=r"x\['big'\] needs 800000 bytes"):
            {"big": torch.ones(200_000)} | dev
    assert record.peak_memory == 800_000
    assert x.repeat(9).sum() == 900_000


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_arrives_while_memory_is_freed():
    data = [np.ones(100, "float32") for _ in range(20)]
    with simulate(memory="1MiB") as record:
        dev = md.gpu_device()
        interrupt(lambda: data | dev, 300)
        gc.collect()
        assert dev.memory_info() == (2**20, 2**20)
        kept = data | dev
    assert pickle.loads(pickle.dumps(record)).peak_memory >= sum(x.nbytes for x in kept)


def test_like_metal():
    with simulate(like="metal"):
        dev = md.gpu_device()
        assert not dev.supports("float64")
        with pytest.raises(TypeError, match="no float64"):
            torch.from_numpy(np.ones(2)).to(dev)
        with pytest.warns(md.DeviceWarning, match="become float32"):
            assert (np.ones(2) | dev).dtype == torch.float32
    assert dev.supports("float64")
    with pytest.raises(md.DeviceError, match="Did you mean 'metal'"), simulate(like="metla"):
        pass


def test_copies_and_waits_have_the_users_line():
    with simulate() as record:
        line = sys._getframe().f_lineno
        x = {"x": torch.ones(4)} | md.gpu_device()
        for _ in range(3):
            x["x"].sum().item()
        x["x"][x["x"] > 0].cpu()
    assert record.transfers == [
        (__file__, line + 1, "to device", 16),
        (__file__, line + 4, "to host", 16),
    ]
    waits = [(event.line - line, event.what) for event in record.waits]
    assert waits == [(3, "item")] * 3 + [(4, "indexing by a mask"), (4, "wait for a copy")]
    rows = [row.split() for row in str(record).splitlines()[1:-1]]
    assert [(row[0], row[-1]) for row in rows] == [
        (times, f"{__file__}:{line + offset}") for times, offset in (("3", 4), ("3", 3), ("1", 1))
    ]


def test_a_jax_array_that_is_here_becomes_a_tensor_that_is_here():
    x = need("jax.numpy").arange(3.0) | md.as_device("sim", library="jax")
    out = x | md.as_device("sim", library="torch")
    assert (out.device.type, out.cpu().tolist()) == ("sim", [0, 1, 2])


def test_attention_keeps_no_table_of_scores():
    with simulate() as record:
        xs = [torch.rand(1, 4, 2048, 64, device="sim", requires_grad=True) for _ in range(3)]
        torch.nn.functional.scaled_dot_product_attention(*xs, is_causal=True).sum().backward()
        assert torch.accelerator.max_memory_allocated() == record.peak_memory < 17 << 20
        torch.accelerator.reset_peak_memory_stats()
        assert torch.accelerator.max_memory_allocated() == 12 << 20


def test_what_waits():
    with simulate() as record:
        x = torch.ones(2, device="sim")
        mask, counts = x > 0, x.long()
        x[mask] = 1.0
        x.repeat_interleave(counts, output_size=2), x[torch.tensor([True, False])]
        x.to("cpu", non_blocking=True)
        assert record.waits == []
        x.cpu(), x.tolist(), x[torch.tensor([0])], x.repeat_interleave(counts)
    waits = ["wait for a copy"] * 2 + ["a host index", "repeat_interleave"]
    assert [event.what for event in record.waits] == waits


def test_metals_own_rules():
    with simulate(like="metal"):
        x = torch.ones(1, 1, device="sim")
        assert (x.long() @ x.long()).item() == 1
        with torch.autocast("sim", torch.float16):
            assert torch.nn.BCELoss()(x, x).item() == 0
        with pytest.raises(TypeError, match="no float8"):
            x.to(torch.float8_e4m3fn)
