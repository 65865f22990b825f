"""The life of a `DeviceIterator`."""

import collections
import itertools
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
from support import need, python, read

import mldevices as md

HALF = md.cpu_device(dtype="float16")


def threads():
    return [t for t in threading.enumerate() if t.name.startswith("mldevices")]


def wait_until(condition):
    for _ in range(2000):
        if condition():
            return
        time.sleep(0.005)
    pytest.fail("it never happened")


class Counting:
    dataset = "digits"

    def __init__(self, size):
        self.size, self.fetched = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        for i in range(self.size):
            self.fetched += 1
            yield np.full(2, float(i))


def test_what_counts_as_a_loader():
    for loader in (Counting(1), iter([np.ones(1)]), map(np.ones, [1]), (x for x in [np.ones(1)])):
        piped = loader | HALF
        assert isinstance(piped, md.DeviceIterator)
        assert [x.dtype for x in piped] == ["float16"]
    assert type([np.ones(1)] | HALF) is list
    assert next(Counting(1) | HALF | md.cpu_device(dtype="float32")).dtype == "float32"


@pytest.mark.parametrize("prefetch", [0, 2])
def test_len_epochs_and_attributes(prefetch):
    loader = md.DeviceIterator(HALF, Counting(3), prefetch)
    assert (len(loader), loader.dataset) == (3, "digits")
    assert [(a[0], b[0]) for a, b in zip(loader, loader, strict=True)] == [(0, 0), (1, 1), (2, 2)]
    assert [x[0] for x in loader] == [0, 1, 2]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_loader_that_is_its_own_iterator_and_rewinds(prefetch):
    class Rewinding:
        def __iter__(self):
            self.left = 2
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    loader = md.DeviceIterator(HALF, Rewinding(), prefetch)
    assert list(loader) == list(loader) == [1, 0]


def test_it_works_ahead_but_only_so_far():
    source = Counting(100)
    for i, _ in enumerate(itertools.islice(md.DeviceIterator(HALF, source, prefetch=3), 4)):
        wait_until(lambda i=i: source.fetched >= i + 4)
        time.sleep(0.02)
        assert source.fetched == i + 4


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_dropped_batch_is_freed(prefetch):
    batches = iter(md.DeviceIterator(HALF, Counting(5), prefetch))
    for _ in range(5):
        dropped = weakref.ref(next(batches))
        assert dropped() is None


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_error_arrives_in_its_place_with_its_traceback(prefetch):
    def faulty():
        yield from Counting(3)
        raise KeyError("row 4")

    seen = []
    with pytest.raises(KeyError, match="row 4") as caught:
        for batch in md.DeviceIterator(HALF, faulty(), prefetch):
            seen.append(batch[0])
    assert seen == [0, 1, 2]
    assert "faulty" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert not threads()


def test_however_a_loop_ends_its_thread_ends():
    loader = md.DeviceIterator(HALF, Counting(100), 2)
    for _ in loader:
        assert threads()
        break
    assert not threads()
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert not threads()
    with loader:
        kept = iter(loader)
        next(kept)
    assert not threads()
    assert list(kept) == []
    next(loader)
    del loader
    assert not threads()


def test_a_break_loses_no_batch_of_a_generator():
    source = iter(Counting(6))
    with md.DeviceIterator(HALF, source, 2) as loader:
        assert [x[0] for x in itertools.islice(loader, 2)] == [0, 1]
        assert not threads()
        assert next(loader)[0] == 2
        assert [x[0] for x in itertools.islice(loader, 2)] == [3, 4]
    assert source.gi_frame is None


def test_what_is_skipped_is_still_safe_from_a_refill():
    def refill():
        batch = {"names": np.array([None]), "kept": np.zeros(1)}
        for i in range(4):
            batch["names"][0] = batch["kept"][0] = i
            yield batch

    out = list(md.DeviceIterator(HALF.with_options(skip=lambda *_: True), refill(), 2))
    assert [(b["names"][0], b["kept"][0]) for b in out] == [(i, i) for i in range(4)]


def test_the_callers_context_reaches_the_loader():
    torch = need("torch")
    source = ((torch.is_grad_enabled(), md.gpu_device()) for _ in range(1))
    with torch.no_grad(), md.use_device(HALF):
        ((enabled, dev),) = md.DeviceIterator(HALF, source, 1)
    assert (enabled, dev.adaptor) == (False, HALF.adaptor)


def test_the_interpreter_exits_though_a_loader_never_returns():
    code = """
        import threading, mldevices as md
        def stuck():
            yield 1
            threading.Event().wait()
        batches = iter(md.DeviceIterator("cpu", stuck(), 2))
        print(next(batches))
    """
    assert python(code, timeout=60) == "1\n"


@pytest.mark.filterwarnings("ignore:os.fork", "ignore:This DataLoader")
def test_a_dataloader_with_forked_workers(opencl):
    data = need("torch.utils.data")
    source = data.DataLoader(range(8), 2, num_workers=2, multiprocessing_context="fork", timeout=60)
    loader = source | opencl
    assert (len(loader), loader.sampler) == (4, source.sampler)
    for _ in range(2):
        assert [read(x).tolist() for x in loader] == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_iterator_that_resets_itself_at_its_end(prefetch):
    class Resetting:
        i = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.i = (self.i + 1) % 3
            if not self.i:
                raise StopIteration
            return self.i

    loader = md.DeviceIterator(HALF, Resetting(), prefetch)
    assert list(loader) == list(loader) == [1, 2]
    loader.i = 1
    assert list(loader) == [2]


def test_a_new_epoch_waits_for_a_thread_that_is_still_in_the_loader(monkeypatch):
    monkeypatch.setattr("mldevices.loaders.prefetch._PATIENCE", 0)
    busy = threading.Lock()

    class Slow:
        def __iter__(self):
            assert not busy.locked()
            return map(self.load, range(3))

        def load(self, i):
            with busy:
                time.sleep(0.05)
            return i

    loader = Slow()
    for _ in md.DeviceIterator(HALF, loader, 2):
        wait_until(busy.locked)
        break
    assert list(md.DeviceIterator(HALF, loader, 2)) == [0, 1, 2]


def test_labels_inside_a_wrapper_are_safe_from_a_refill():
    def refill():
        batch = collections.UserDict(x=np.zeros(1), labels=[0])
        for i in range(3):
            batch["labels"][0] = batch["x"][0] = i
            yield batch

    out = list(md.DeviceIterator(HALF, refill(), 2))
    assert [(b["x"][0], b["labels"]) for b in out] == [(i, [i]) for i in range(3)]


def test_a_loader_that_is_a_thread():
    class Background(threading.Thread):
        def __iter__(self):
            yield np.ones(1)

    assert [x.dtype for x in Background() | HALF] == ["float16"]
