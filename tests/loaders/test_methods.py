"""A loader's own methods, called through the pipe."""

import random
import types

import numpy as np
import pytest
from support import need
from support.models import SEEDS

import mldevices as md

HALF = md.cpu_device(dtype="float16")


class Stream:
    """One pass over five batches, until it is reset."""

    def __init__(self, end=5):
        self.position, self.end = 0, end

    def __iter__(self):
        return self

    def __next__(self):
        if self.position >= self.end:
            raise StopIteration
        self.position += 1
        return np.full(1, float(self.position))

    def next(self):
        return self.__next__()

    def reset(self):
        self.position = 0

    def first(self):
        return {"x": np.ones(1)}

    def renamed(self, name):
        self.name = name
        return self

    def shorter(self):
        return Stream(2)

    def some(self, count):
        yield from Stream(count)


def play(seed, loader, bare):
    rng, seen = random.Random(seed), []
    for _ in range(8):
        action = rng.choice("loop loop next reset bare first renamed shorter some".split())
        if action in ("loop", "renamed", "bare"):
            if action == "bare":
                for batch in loader:  # Its thread has stopped when this ends.
                    seen.append(batch)
                    break
                bare.reset()
            for batch in loader.renamed("a") if action == "renamed" else loader:
                seen.append(batch)
                if rng.random() < 0.5:
                    break
        elif action == "next":
            try:
                seen.append(loader.next())
            except StopIteration:
                seen.append(loader.first()["x"])
        elif action == "reset":
            loader.reset()
        elif action == "first":
            seen.append(loader.first()["x"])
        else:
            seen += loader.shorter() if action == "shorter" else loader.some(2)
    return seen


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("seed", SEEDS)
def test_any_method_gives_the_plain_batches_on_the_device(seed, prefetch):
    plain, bare = Stream(), Stream()
    with md.DeviceIterator(HALF, bare, prefetch) as piped:
        got = play(seed, piped, bare)
    assert [x.tolist() for x in got] == [x.tolist() for x in play(seed, plain, plain)]
    assert {x.dtype.name for x in got} <= {"float16"}


def echo():
    size = 1
    while True:
        size = (yield np.ones(size)) or 1


def test_send_gives_a_moved_batch():
    piped = echo() | HALF
    next(piped)
    batch = piped.send(3)
    assert (batch.shape, batch.dtype.name) == ((3,), "float16")


def test_send_is_refused_where_the_generator_has_run_ahead():
    with md.DeviceIterator(HALF, echo(), prefetch=2) as piped:
        next(piped)
        with pytest.raises(md.DeviceError, match="prefetch=0"):
            piped.send(3)


def test_what_is_no_batch_is_given_as_it_is():
    torch = need("torch")
    data, model = torch.utils.data.TensorDataset(torch.ones(2)), torch.nn.Linear(1, 1)

    class Loader(Stream):
        def parts(self, which):
            return {"data": data, "model": model}[which]

        def state_dict(self):
            return {"weights": np.ones(1)}

    piped = Loader() | HALF
    assert piped.parts("data") is data
    assert piped.parts("model").weight.dtype == torch.float32
    assert piped.state_dict()["weights"].dtype.name == "float64"


@pytest.mark.parametrize("with_array", [False, True])
@pytest.mark.parametrize("cls", [types.SimpleNamespace, type("Info", (), {})])
def test_a_list_that_is_refilled_inside_an_object_is_each_batchs_own(cls, with_array):
    def batches():
        info = cls()
        info.names, info.x = [], np.ones(1) if with_array else None
        for i in range(4):
            info.names[:] = [i]
            yield np.ones(1), info

    got = list(md.DeviceIterator(HALF, batches(), prefetch=2))
    assert [info.names for _, info in got] == [[0], [1], [2], [3]]
