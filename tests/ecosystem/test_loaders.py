"""Other packages' loaders give, when piped, what the plain loop gives."""

import io
import tarfile

import numpy as np
import pytest
from hypothesis import example, given, settings
from support import device_or_skip, need
from support.loops import STEPS, Samples, assert_agree, play, torch
from support.twins import WAYS

import mldevices as md

DEV = device_or_skip("torch@sim:0")
pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader")
DEVICE, BRAIN = WAYS["device"], md.cpu_device(dtype="bfloat16")


def stateful(noisy, **how):
    loaders = need("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(Samples(noisy, bad=None), 1, shuffle=noisy, **how)


def grain(noisy):
    samples = need("grain").MapDataset.range(7).shuffle(0).map(lambda i: np.float32([i]))
    return samples.to_iter_dataset(need("grain").ReadOptions(0, 0))


def hugging_face(noisy):
    table = need("datasets").Dataset.from_dict({"x": [[float(i)] for i in range(7)]})
    return table.to_iterable_dataset(2).with_format("numpy")


LOADERS = {
    "torchdata": stateful,
    "grain": grain,
    "grain's iterator": lambda noisy: iter(grain(noisy)),
    "datasets": hugging_face,
}
RESUME = ["next", "next", "next", "save", "next", "resume", "epoch", "draw", "epoch"]


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize("name", LOADERS)
@settings(max_examples=40)
@given(STEPS)
@example(RESUME)
def test_any_steps(name, prefetch, steps):
    assert_agree(LOADERS[name], DEV, prefetch, steps)


@pytest.mark.parametrize("prefetch", [None, 3])
def test_a_stateful_loader_with_workers(prefetch):
    assert_agree(lambda noisy: stateful(noisy, num_workers=1), DEV, prefetch, RESUME)


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_new_run_goes_on_at_the_fourth_batch(prefetch):
    with md.DeviceIterator(DEV, stateful(False), prefetch) as piped:
        for i, _ in enumerate(piped):
            if i == 2:
                break
        state = piped.state_dict()
    resumed = stateful(False)
    resumed.load_state_dict(state)
    assert [batch[0, 0] for batch in resumed] == [3, 4, 5, 6]


def test_a_streamed_data_set_is_iterated():
    assert [md.get_device(row) for row in hugging_face(False) | DEV] == [DEV] * 7


@settings(max_examples=30)
@given(STEPS)
@example(["epoch", "draw", "epoch"])
def test_accelerate_sees_the_last_batch_when_the_loop_does(steps):
    def run(pipe):
        accelerator = need("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=3)
        loader = torch.utils.data.DataLoader(Samples(True, bad=None), 2, shuffle=True)
        loader = accelerator.prepare(loader)
        steps_ = [step for step in steps if step not in ("save", "resume")]
        return play(pipe(loader), steps_, lambda: loader.end_of_dataloader)

    assert run(DEV) == run(lambda loader: loader)


def test_a_web_loader_stays_piped_through_its_methods():
    web = need("webdataset")
    with tarfile.open("shard.tar", "w") as shard:
        for i in range(4):
            file = io.BytesIO()
            np.save(file, np.float32([i]))
            member = tarfile.TarInfo(f"{i}.npy")
            member.size = file.tell()
            shard.addfile(member, io.BytesIO(file.getvalue()))
    samples = web.WebDataset("shard.tar", shardshuffle=False).decode().to_tuple("npy")
    piped = (web.WebLoader(samples, batch_size=None) | DEVICE.dev).with_epoch(2)
    assert [(x.device.type, x.item()) for (x,) in piped] == [("sim", 0), ("sim", 1)]
    assert {x.device.type for (x,) in piped.batched(2)} == {"sim"}
