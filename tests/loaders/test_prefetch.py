"""A piped loader gives what the plain loop gives, with prefetching or without."""

import inspect
import itertools
import pickle
import sqlite3
import threading
import time

import numpy as np
import pytest
from hypothesis import example, given, settings
from support import device_or_skip, need, python, read
from support.loops import STEPS, Samples, assert_agree, torch

import mldevices as md

DataLoader = torch.utils.data.DataLoader
pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader")


class Epochs:
    def __init__(self, noisy):
        self.samples = Samples(noisy)

    def __iter__(self):
        return map(self.samples.__getitem__, range(7))


class Stream:
    """It goes on where it stopped, and its `__iter__` does something harmless."""

    def __init__(self, noisy):
        self.samples, self.position, self.loops = Samples(noisy), 0, 0

    def __iter__(self):
        self.note_loop()
        return self

    def note_loop(self):
        self.loops += 1

    def __next__(self):
        if self.position == 7:
            raise StopIteration
        self.position += 1
        return self.samples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Rewinding(Stream):
    resumed = False

    def __iter__(self):
        self.position, self.resumed = self.position if self.resumed else 0, False
        return self

    def load_state_dict(self, state):
        self.position, self.resumed = state["position"], True


def torchs(**how):
    return lambda noisy: DataLoader(Samples(noisy), 2, shuffle=noisy, **how)


LOADERS = {
    "generator": lambda noisy: (Samples(noisy, bad=5)[i] for i in range(7)),
    "map": lambda noisy: iter(Epochs(noisy)),
    "epochs": Epochs,
    "stream": Stream,
    "rewinding": Rewinding,
    "DataLoader": torchs(),
}
WORKERS = {"workers": torchs(num_workers=1), "kept": torchs(num_workers=1, persistent_workers=True)}


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [None, 1, 3])
@pytest.mark.parametrize("name", LOADERS)
@settings(max_examples=60)
@given(STEPS)
@example(["next", "next", "next", "save", "next", "resume", "epoch", "draw"])
def test_any_steps(name, prefetch, steps):
    assert_agree(LOADERS[name], device_or_skip("pyopencl@opencl:0"), prefetch, steps)


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("name", WORKERS)
@settings(max_examples=3)
@given(STEPS)
@example(["next", "break", "epoch", "draw", "epoch"])
def test_any_steps_with_workers(name, prefetch, steps):
    assert_agree(WORKERS[name], device_or_skip("pyopencl@opencl:0"), prefetch, steps)


def test_the_loader_runs_on_the_callers_thread_when_asked(opencl, request):
    database = sqlite3.connect(":memory:")
    request.addfinalizer(database.close)
    rows, asked = database.execute("values (1), (2), (3)"), []

    def batches():
        for row in rows:
            asked.append((threading.get_ident(), torch.is_autocast_enabled("cpu")))
            yield np.float32(row)

    with torch.autocast("cpu"):
        for i, batch in enumerate(batches() | opencl, 1):
            assert (read(batch)[0], asked) == (i, [(threading.get_ident(), True)] * i)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_endless_stream_read_in_slices(opencl, prefetch):
    piped = md.DeviceIterator(opencl, (np.float32([i]) for i in itertools.count()), prefetch)
    got = [read(x)[0] for _ in range(4) for x in itertools.islice(piped, 3)]
    assert got == list(range(12))


class Endless:
    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield self.count


@pytest.mark.slow
def test_a_stream_that_makes_a_new_iterator_for_each_loop(opencl):
    piped = Endless() | opencl
    assert [x for _ in range(3) for x in itertools.islice(piped, 2)] == [1, 2, 3, 4, 5, 6]


class Sized(Endless):
    def __len__(self):
        return 100


class Repeating(Sized):
    def __init__(self):
        self.inner = itertools.count()

    def __iter__(self):
        yield from itertools.islice(self.inner, 100)


def hidden_position():
    numbers = itertools.count()
    return type("Stream", (), {"__iter__": lambda self: (np.full(2, i) for i in numbers)})()


class Streamed(Endless, torch.utils.data.IterableDataset):
    pass


class Shuffling:
    def __iter__(self):
        return iter(torch.rand(9, 2))


def take_one(piped):
    batches = iter(piped)
    first = next(batches)
    assert piped.prefetch
    while not batches._feed.waiting():
        time.sleep(0.001)
    return first


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize(
    "make", [Endless, Sized, Repeating, hidden_position, lambda: DataLoader(Streamed())]
)
def test_a_loop_that_would_skip_prefetched_batches_is_refused(make, anew):
    source = make()
    piped = md.DeviceIterator("cpu", source, 2)
    take_one(piped)
    with pytest.raises(md.DeviceError, match=r"left \d prefetched batches.*iter\(loader\)"):
        next(iter(source | md.cpu_device() if anew else piped))


def test_a_loader_that_starts_afresh_is_not():
    class Rewinding(Sized):
        def __iter__(self):
            self.count, self.epochs = 0, getattr(self, "epochs", 0) + 1
            return (torch.rand(2) for _ in super().__iter__())

    for source in (Epochs(False), Rewinding(), DataLoader(torch.rand(50), shuffle=True)):
        piped = md.DeviceIterator("cpu", source, 2)
        assert len([take_one(piped) for _ in range(3)]) == 3
    with md.DeviceIterator("cpu", Shuffling(), 2) as piped:
        take_one(piped), piped.close(), take_one(piped)


def test_a_copy_that_would_lack_prefetched_batches_is_refused():
    piped = md.DeviceIterator("cpu", Stream(False), 2)
    take_one(piped)
    with pytest.raises(md.DeviceError, match="a copy of it would lack them"):
        pickle.dumps(piped)


def test_batches_are_safe_from_a_refill_where_no_thread_may_run(monkeypatch):
    def refill():
        labels = [0]
        for labels[0] in range(3):
            yield np.ones(1), labels

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1)
    piped = md.DeviceIterator("cpu", refill(), 2)
    assert (piped.prefetch, [labels for _, labels in list(piped)]) == (0, [[0], [1], [2]])


def test_a_protocol_finds_its_state():
    for source, has_state in ((Stream(False), True), (Epochs(False), False)):
        found = inspect.getattr_static(source | md.cpu_device(), "load_state_dict", None)
        assert bool(found) == has_state


def test_a_position_that_cannot_be_kept_says_so():
    class Uncopyable(Stream):
        def state_dict(self):
            return threading.Lock()

    source = Uncopyable(False)
    with md.DeviceIterator("cpu", source, 2) as piped:
        next(piped)
        while source.position < 2:
            pass
        with pytest.raises(md.DeviceError, match=r"run ahead.*prefetch=0"):
            piped.state_dict()


def test_a_loader_beside_a_model_is_piped():
    model, loader = torch.nn.Linear(1, 1), DataLoader(torch.ones(2))
    half, other = md.cpu_device(dtype="float16"), DataLoader(range(2))
    for rest in (model, np.ones(1)):
        loaders = {"train": loader, "again": loader, "more": [iter(loader), Stream(False)]}
        _, out, kept = half((rest, loaders, {"kept": other}), skip="kept")
        assert out["train"] is out["again"] and kept["kept"] is other
        assert loaders["train"] is loader
        for piped in (out["train"], *out["more"]):
            assert "float16" in str(next(iter(piped)).dtype)
    assert model.weight.dtype == torch.float16
    assert md.describe([loader], half).steps == (("x[0]", "pipe its batches", 0),)


def test_a_script_may_end_while_the_thread_is_inside_torch():
    printed = python("""
        import torch, mldevices as md
        def batches():
            yield 0
            while True:
                for _ in range(300):
                    torch.ones(500, 500) @ torch.ones(500, 500)
                yield 1
        kept = iter(md.DeviceIterator("cpu", batches(), 2))
        print(next(kept))
    """)
    assert printed == "0\n"


def test_mlx_on_other_threads():
    need("mlx.core"), need("psutil")
    python("""
        import threading, mlx.core as mx, psutil, mldevices as md
        half = md.cpu_device(dtype="float16")
        class Lazy:
            def __iter__(self):
                return (mx.ones(2) * i for i in range(3))
        piped, counts = md.DeviceIterator(half, Lazy(), 2), []
        for _ in range(100):
            assert [(x + 1).tolist()[0] for x in piped] == [1, 2, 3]
            counts.append(psutil.Process().num_threads())
        assert max(counts) <= counts[0] + 2, counts

        x, out = mx.array([1.0]), []
        thread = threading.Thread(target=lambda: out.append(x | half))
        thread.start(), thread.join()
        assert (out[0] + 1).tolist() == [2]
        assert mx.compile(lambda x: x | half)(x).dtype == mx.float16
    """)
