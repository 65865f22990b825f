"""A trainer that is given a piped loader does what it does with the plain one."""

import copy
import itertools
import random
import sys
from pathlib import Path

import pytest
from support import device_or_skip, need
from support.models import SEEDS
from support.ranks import torchrun

import mldevices as md

torch, accelerate, lightning = need("torch"), need("accelerate"), need("lightning")
DEV = device_or_skip("torch@sim:0").with_options(dtype="float64")
WIDE = md.cpu_device(dtype="float64")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|GPU available|Checkpoint directory)")


def loader_for(seed, cls=torch.utils.data.DataLoader):
    rng = random.Random(seed)
    return cls(
        torch.arange(float(rng.randint(7, 12)))[:, None],
        rng.randint(1, 3),
        shuffle=rng.random() < 0.5,
        drop_last=rng.random() < 0.3,
    )


def by_accelerate(loader, seed):
    steps = 1 + seed % 3
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=steps)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    for epoch in (accelerator.skip_first_batches(loader, 1), loader):
        yield len(epoch)
        for batch in epoch:
            with accelerator.accumulate(model):
                yield batch
                yield accelerator.sync_gradients


def by_a_rank_of_accelerate(loader, seed):
    accelerate.PartialState(cpu=True)
    share = accelerate.data_loader.prepare_data_loader(
        dataloader=loader, num_processes=2, process_index=seed % 2
    )
    yield len(share)
    yield from itertools.chain(share, accelerate.skip_first_batches(share, 1))


def by_fabric(loader, seed):
    fabric = [lightning.Fabric, need("lightning_fabric").Fabric][seed % 2](accelerator="cpu")
    loader, _ = fabric.setup_dataloaders(loader, loader_for(0), move_to_device=False)
    yield len(loader)
    yield from itertools.chain(loader, loader)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("consume", [by_accelerate, by_a_rank_of_accelerate, by_fabric])
def test_a_trainer_gets_the_plain_batches_on_the_device(consume, seed):
    def seen(loader):
        torch.manual_seed(seed)
        return list(consume(loader, seed))

    plain = seen(loader_for(seed))
    piped = seen(md.DeviceIterator(DEV, loader_for(seed), 2 * (consume is by_accelerate)))
    assert [getattr(x, "tolist", x.__int__)() for x in piped] == [
        getattr(x, "tolist", x.__int__)() for x in plain
    ]
    assert {(x.device, x.dtype) for x in filter(torch.is_tensor, piped)} == {(DEV, torch.float64)}


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_resumes_in_mid_epoch(package):
    pl, stateful = need(package), need("torchdata.stateful_dataloader").StatefulDataLoader

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append((batch.tolist(), batch.dtype))
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(pipe):
        first, second = Module(), Module()
        saver = pl.callbacks.ModelCheckpoint(pipe.__name__, every_n_train_steps=2)
        how = {"accelerator": "cpu", **QUIET}
        pl.Trainer(max_steps=2, callbacks=saver, **how).fit(first, pipe())
        pl.Trainer(max_steps=4, **how).fit(second, pipe(), ckpt_path=saver.best_model_path)
        return first.seen + second.seen

    def plain():
        return stateful(torch.arange(6.0).double())

    def piped():
        return stateful(torch.arange(6.0)) | WIDE

    assert run(piped) == run(plain) == [([float(i)], torch.float64) for i in range(4)]


def test_a_trainer_that_cannot_be_taught_is_refused_on_several_ranks(monkeypatch):
    from mldevices.loaders import trainers

    module = "lightning.pytorch.trainer.connectors.data_connector"
    piped = loader_for(0) | WIDE
    monkeypatch.setattr(trainers, "_missing", [])
    monkeypatch.delattr(sys.modules[module]._DataConnector, "_prepare_dataloader")
    trainers._wrap_module(module)
    assert len(list(copy.copy(piped))) == len(piped)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.raises(md.DeviceError, match=r"_prepare_dataloader.*Pipe each batch"):
        iter(piped)


# The README's example, with a parked model and a saved config. Each of the two ways trains once.
SCRIPT = """
import contextlib, os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from mldevices import local_device, offloaded

rank = int(os.environ["LOCAL_RANK"])
DATA = [{"x": torch.tensor([i, 1.0, -i / 2]), "name": "cat"} for i in range(12)]

class Ours:
    device = local_device()
    park = staticmethod(offloaded)
    def place(self, model, optimizer, loader):
        return (model, optimizer, loader) | self.device
    def input(self, batch):
        return batch["x"]

class Theirs:
    device = torch.device("cuda", rank)
    park = staticmethod(contextlib.nullcontext)
    def place(self, model, optimizer, loader):
        return model.to(self.device), optimizer, loader
    def input(self, batch):
        return batch["x"].to(self.device)

def start(way, **how):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return way.place(model, optimizer, DataLoader(DATA, batch_size=2, **how))

def loss(way, model, batch):
    return (model(way.input(batch)) - torch.ones(1, device=way.device)).square().sum()

def rest(way, model):
    with way.park(model):
        assert model.weight.is_cpu == isinstance(way, Ours)

def plainly(way):
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    model, optimizer, loader = start(way, sampler=DistributedSampler(DATA))
    wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad(), loss(way, wrapped, batch).backward(), optimizer.step()
        rest(way, model)
    return model

def accelerate(way):
    from accelerate import Accelerator
    accelerator = Accelerator(gradient_accumulation_steps=2)
    wrapped, optimizer, loader = accelerator.prepare(*start(way, shuffle=True))
    assert len(loader) == 3
    for epoch in range(2):
        for batch in loader:
            with accelerator.accumulate(wrapped):
                accelerator.backward(loss(way, wrapped, batch))
                optimizer.step(), optimizer.zero_grad()
        rest(way, wrapped.module)
    return wrapped.module

def lightning(way):
    import lightning
    model, optimizer, loader = start(way, shuffle=True)
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return loss(way, self.model, batch)
        def on_train_epoch_end(self):
            rest(way, self.model)
        def configure_optimizers(self):
            return optimizer
    module = Module()
    module.model = model
    trainer = lightning.Trainer(devices=2, strategy="ddp", max_epochs=2, barebones=True)
    trainer.fit(module, loader)
    assert trainer.global_step == 6
    return model

def fabric(way):
    from lightning import Fabric
    fabric = Fabric(devices=2, strategy="ddp")
    fabric.launch()
    model, optimizer, loader = start(way, shuffle=True)
    (wrapped, optimizer), loader = fabric.setup(model, optimizer), fabric.setup_dataloaders(loader)
    assert len(loader) == 3
    for epoch in range(2):
        for batch in loader:
            optimizer.zero_grad(), fabric.backward(loss(way, wrapped, batch)), optimizer.step()
        rest(way, model)
    return model

for way in (Ours(), Theirs()):
    model = globals()[sys.argv[1]](way)
    config = {"device": way.device, "on_gpu": way.device.type == "cuda"}
    state = {name: x.cpu() for name, x in model.state_dict().items()}
    torch.save({"model": state, "config": config}, f"{type(way).__name__}{rank}.pt")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("trainer", ["plainly", "accelerate", "lightning", "fabric"])
def test_the_readmes_example_trains_on_two_gpus_as_it_does_with_to(trainer):
    Path("train.py").write_text(SCRIPT)
    simulator = [sys.executable, "-m", "mldevices", "sim", "--gpus", 2, "--"]
    torchrun("train.py", trainer, before=simulator)
    torch.manual_seed(0)
    untrained, expected = torch.nn.Linear(3, 1).weight, torch.load("Theirs0.pt")["model"]
    assert not torch.allclose(expected["weight"], untrained, atol=0.05)
    for rank in range(2):
        assert not torch.serialization.get_unsafe_globals_in_checkpoint(f"Ours{rank}.pt")
        assert b"mldevices" not in Path(f"Ours{rank}.pt").read_bytes()
        ours, theirs = torch.load(f"Ours{rank}.pt"), torch.load(f"Theirs{rank}.pt")
        assert repr(ours["config"]) == repr(theirs["config"])
        torch.testing.assert_close(ours["model"], expected, rtol=0, atol=0)
