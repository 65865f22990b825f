"""Models that change a chunk at a time. The chunks are made small, so that the models can be."""

import copy
import signal

import pytest
from support import SECOND_TORCH, need, python, widest

import mldevices as md
from mldevices.adaptors import batches

torch = need("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(batches, "WHOLE", 300)
    monkeypatch.setattr(batches, "CHUNK", 100)


class OwnWay(nn.Sequential):
    def _apply(self, fn, recurse=True):
        return super()._apply(fn, recurse)


def trained(cls=nn.Sequential):
    torch.manual_seed(0)
    model = cls(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.Linear(6, 6))
    model[3].weight = model[0].weight
    model[2].weight.data = model[2].weight.data.T
    flat = torch.rand(12)
    model[0].bias.data, model[2].bias.data = flat[:6], flat[6:]
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(0, 1, 18).view(3, 6).to(model[0].weight)).square().sum().backward()
    optimizer.step()


def contents(model, optimizer):
    found = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    found += [x for state in optimizer.state.values() for x in state.values()]
    return [(x.dtype, x.device, x.stride(), x.storage_offset(), x.tolist()) for x in found]


def at_call(monkeypatch, number, action):
    """Have torch's mover meet `action` before one of its transfers."""
    from mldevices.adaptors.torch import MOVER

    move, calls = MOVER.to, []

    def counted(*args):
        calls.append(None)
        if len(calls) >= number:
            action()
        return move(*args)

    monkeypatch.setattr(MOVER, "to", counted)


def run_out():
    raise torch.OutOfMemoryError("full")


@pytest.mark.parametrize("cls", [nn.Sequential, OwnWay])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_chunks_give_what_one_piece_gives(place, dtype, cls, monkeypatch):
    dtype = widest(place) if dtype == "float64" else dtype
    ours, whole, dev = trained(cls), trained(cls), place.with_options(dtype=dtype)
    parameters = list(ours[0].parameters())
    ours | dev
    monkeypatch.setattr(batches, "WHOLE", 1 << 30)
    whole | dev
    assert contents(*ours) == contents(*whole)
    assert all(p is q for p, q in zip(parameters, ours[0].parameters(), strict=True))
    step(*ours), step(*whole)
    assert contents(*ours) == contents(*whole)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [nn.Sequential, OwnWay])
@pytest.mark.parametrize("error", [md.DeviceError, KeyboardInterrupt])
def test_a_change_that_loses_nothing_is_moved_back(place, monkeypatch, error, cls):
    pair, twin = trained(cls), trained(cls)
    mean = pair[0][1].running_mean
    interrupt = lambda: signal.raise_signal(signal.SIGINT)  # noqa: E731
    # With memory of its own, a GPU takes the move in one piece, of few transfers.
    late = 2 if place.native("torch").type in ("cuda", "xpu") else 9
    at_call(monkeypatch, late, run_out if error is md.DeviceError else interrupt)
    with pytest.raises(error):
        pair | place.with_options(dtype=widest(place))
    assert contents(*pair) == contents(*twin) and pair[0][1].running_mean is mean
    step(*pair), step(*twin)
    assert contents(*pair) == contents(*twin)


@pytest.mark.parametrize("cls", [nn.Sequential, OwnWay])
def test_a_narrowing_cast_finishes_before_ctrl_c(monkeypatch, cls):
    monkeypatch.setattr(batches, "WHOLE", 100)
    pair, half = trained(cls), md.cpu_device(dtype="bfloat16")
    expected = contents(*(trained(cls) | half))
    at_call(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pair | half
    assert contents(*pair) == expected


@pytest.mark.parametrize("cls", [nn.Sequential, OwnWay])
def test_a_narrowing_cast_that_fails_says_what_changed(monkeypatch, cls):
    monkeypatch.setattr(batches, "WHOLE", 100)
    model, half = trained(cls)[0], md.cpu_device(dtype="bfloat16")
    with monkeypatch.context() as patch, pytest.raises(md.DeviceError, match="out of memory") as e:
        at_call(patch, 3, run_out)
        model | half
    named = [*model.named_parameters(), *model.named_buffers()]
    changed = [f"x[{name[0]}]{name[1:]}" for name, x in named if x.dtype == torch.bfloat16]
    assert 0 < len(changed) < 7 and "Nothing was moved" not in str(e.value)
    assert sorted(str(e.value).rpartition(": ")[2].rstrip(".").split(", ")) == sorted(changed)
    assert {p.dtype for p in (model | half).parameters()} == {torch.bfloat16}


def test_every_check_comes_before_the_first_edit():
    pair = trained()
    pair[0][3].bias.data[0] = 1e6
    before = copy.deepcopy(contents(*pair))
    with pytest.raises(md.DeviceError, match="not be finite"):
        pair[0] | md.cpu_device(dtype="float16", strict=True)
    with pytest.raises(md.DeviceError, match="meta tensor"):
        (pair, torch.ones(1, device="meta")) | md.cpu_device(dtype="bfloat16")
    assert contents(*pair) == before


@pytest.mark.skipif(not SECOND_TORCH, reason="it reads the simulated GPU's memory")
@pytest.mark.parametrize("cls", [nn.Sequential, OwnWay])
def test_memory_is_freed_as_it_goes(cls):
    from mldevices.testing import simulate

    with simulate() as record:
        dev = md.gpu_device()
        model = cls(*(nn.Linear(32, 32, False, device=dev) for _ in range(20)))
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        for p in model.parameters():
            p.grad = torch.ones_like(p)
            optimizer.state[p]["momentum_buffer"] = torch.ones_like(p)
        before = record.peak_memory
        dev((model, optimizer), dtype="float16")
    assert record.peak_memory - before <= 2 * 32 * 32 * 4
    with simulate(memory=1000), pytest.raises(md.DeviceError, match="Nothing was moved"):
        trained() | md.gpu_device(dtype="bfloat16") | md.gpu_device(dtype="float64")


@pytest.mark.slow
def test_a_real_big_model_stays_within_the_bound():
    python("""
        import resource, torch, mldevices as md
        half = md.cpu_device(dtype="bfloat16")
        torch.nn.Linear(1, 1) | half
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(80)))
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        before = peak()
        model | half
        assert peak() - before <= 64, peak() - before
    """)


@pytest.mark.skipif(not SECOND_TORCH, reason="it reads the simulated GPU's memory")
def test_filling_needs_the_model_once_and_keeps_nothing_on_failure():
    from mldevices.testing import simulate

    def make():
        return nn.Sequential(*(nn.Linear(32, 32, False) for _ in range(20)))

    torch.save(make().state_dict(), "file")
    with torch.device("meta"):
        model = make()
    with simulate(memory=10 * 32 * 32 * 4):
        dev = md.gpu_device()
        with pytest.raises(md.DeviceError, match=r"x\[10\].weight needs 4096 bytes") as caught:
            md.load("file", dev, into=model)
        assert dev.memory_info().free == dev.memory_info().total and caught
    assert all(p.is_meta for p in model.parameters())
    with simulate() as record:
        md.load("file", md.gpu_device(dtype="float16"), into=model)
    assert record.peak_memory <= 21 * 32 * 32 * 2


@pytest.mark.skipif(not SECOND_TORCH, reason="it reads the simulated GPU's memory")
@pytest.mark.parametrize("is_big", [False, True])
def test_a_full_gpu_leaves_a_models_weights_as_they_were(monkeypatch, is_big):
    from mldevices.testing import simulate

    def make():
        return nn.Sequential(*(nn.Linear(32, 32, False) for _ in range(20)))

    if is_big:
        monkeypatch.setattr("mldevices.adaptors.batches.WHOLE", 0)
    source, model, x = make(), make(), torch.ones(32)
    torch.save(source.state_dict(), "file")
    before = model(x)
    with simulate(memory=10 * 32 * 32 * 4), pytest.raises(md.DeviceError, match="memory"):
        md.load("file", md.gpu_device(), into=model)
    assert model(x).equal(before)
    with simulate():
        assert md.load("file", md.gpu_device(), into=model).cpu()(x).equal(source(x))
