"""Whatever consumes a piped loader gets the plain loader's batches, on the device."""

import copy
import itertools
import random

import pytest
from support import need
from support.models import SEEDS

import mldevices as md

torch = need("torch")


class Resuming:
    """It makes a new iterator for each loop, and goes on where it stopped."""

    def __init__(self, data):
        self.data, self.position = data, 0

    def __iter__(self):
        while self.position < len(self.data):
            self.position += 1
            yield self.data[self.position - 1]


class Epochs(Resuming):
    def __iter__(self):
        return iter(self.data)


class OnePass(Resuming):
    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.data):
            raise StopIteration
        self.position += 1
        return self.data[self.position - 1]


LOADERS = [
    lambda data: torch.utils.data.DataLoader(data, 2, shuffle=True),
    lambda data: (x for x in data),
    Resuming,
    Epochs,
    OnePass,
]
PIPES = [
    lambda loader, dev: loader | dev,
    lambda loader, dev: loader | md.cpu_device() | dev,
    lambda loader, dev: copy.copy(loader | dev),
    lambda loader, dev: md.DeviceIterator(dev, loader, 2),
    lambda loader, dev: md.DeviceIterator(dev, loader, 1),
]
IN_BUNDLES = [
    lambda loader, dev: ((torch.nn.Linear(1, 1), loader) | dev)[1],
    lambda loader, dev: ({"data": [loader]} | dev)["data"][0],
]
CONSUMERS = [
    list,
    lambda loader: list(itertools.islice(loader, 2)),
    lambda loader: [next(iter(loader), None)],
    lambda loader: [x for _, x in zip(range(3), loader)],
    lambda loader: list(itertools.chain(itertools.islice(loader, 1), loader)),
]


@pytest.mark.parametrize("seed", [*SEEDS, *range(1000, 1060)])
def test_any_consumer_gets_the_plain_batches_or_a_refusal(place, seed):
    rng = random.Random(seed)
    make, consumers = rng.choice(LOADERS), rng.choices(CONSUMERS, k=3)
    pipe = rng.choice(PIPES if make in (Resuming, Epochs) else PIPES + IN_BUNDLES)
    data = [{"x": torch.tensor([float(i)])} for i in range(rng.randint(6, 14))]

    def consumed(loader):
        for consume in consumers:
            torch.manual_seed(seed)
            yield [batch["x"] for batch in consume(loader) if batch]

    plain, piped = list(consumed(make(data))), pipe(make(data), place.with_options(dtype="float16"))
    try:
        for got, expected in zip(consumed(piped), plain, strict=True):
            assert [x.tolist() for x in got] == [x.tolist() for x in expected]
            assert {(x.device, x.dtype) for x in got} <= {(place, torch.float16)}
    except md.DeviceError as error:
        assert make is Resuming and piped.prefetch and "may be lost" in str(error)
