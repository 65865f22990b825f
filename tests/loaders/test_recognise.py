"""Telling a loader from a batch that can be unpacked."""

from dataclasses import dataclass

import numpy as np
import pytest
from support import need

import mldevices as md

HALF = md.cpu_device(dtype="float16")


class Listing:
    def __init__(self, **more):
        self.x, self.y = np.ones(2), np.ones(2)
        vars(self).update(more)

    def __iter__(self):
        return iter((self.x, self.y))


class Yielding(Listing):
    def __iter__(self):
        yield from vars(self).values()


class Comprehending(Listing):
    def __iter__(self):
        return iter([np.asarray(part) for part in (self.x, self.y)])


class Looping(Listing):
    def __iter__(self):
        for name in ("x", "y"):
            yield getattr(self, name)


class EventStream(Listing):
    pass


@pytest.mark.parametrize("more", [{}, {"mask": None}])
@pytest.mark.parametrize("cls", [Listing, Yielding, Comprehending, Looping, EventStream])
def test_an_iterable_of_nothing_but_arrays_is_a_batch(cls, more):
    out = cls(**more) | HALF
    assert (type(out), out.x.dtype) == (cls, "float16")


def test_a_batch_with_slots():
    class Pair:
        __slots__ = ("x", "y")
        __iter__ = Looping.__iter__

        def __init__(self):
            self.x, self.y = np.ones(1), np.ones(1)

    out = Pair() | HALF
    assert (type(out), out.y.dtype) == (Pair, "float16")


def test_an_iterable_with_an_array_and_a_to_method_is_a_batch():
    class Movable(Looping):
        def to(self, device):
            raise NotImplementedError

    out = Movable(names=["cat", "dog"], tokens=7) | HALF
    assert (type(out), out.x.dtype, out.tokens) == (Movable, "float16", 7)


class Slicing(Listing):
    def __iter__(self):
        return ((self.x[i : i + self.size], self.y[i : i + self.size]) for i in range(2))


def test_a_loader_that_holds_its_arrays_is_iterated():
    piped = Slicing(size=1) | HALF
    assert (type(piped), piped.size) == (md.DeviceIterator, 1)
    assert [(x.dtype, x.shape) for x, _ in piped] == [("float16", (1,))] * 2


def test_a_loader_of_nothing_but_arrays_is_moved_whole():
    class Rows(Listing):
        def __iter__(self):
            return zip(self.x[None], self.y[None])

    assert [x.dtype for x, _ in Rows() | HALF] == ["float16"]


def test_a_loader_whose_arrays_are_file_names_is_iterated():
    class Reading(Listing):
        def __iter__(self):
            return (np.ones(1) for _ in self.x)

    assert [x.dtype for x in Reading(x=np.array(["a.npy"])) | HALF] == ["float16"]


def test_a_batch_that_is_taken_for_a_loader_gives_no_array_that_was_not_moved():
    batch = Looping(names=["cat", "dog"], masks={"x": np.ones(2)})
    piped = batch | HALF
    x, y = piped
    assert (x.dtype, y.dtype, piped.names) == ("float16", "float16", ["cat", "dog"])
    for name in ("x", "masks"):
        with pytest.raises(md.DeviceError, match=rf"Looping.*\.{name}\b.*dataclass.*loader itself"):
            getattr(piped, name)
    assert ((batch,) | HALF)[0].x.dtype == "float16"


def test_the_arrays_of_a_certain_loader_are_given_as_they_are():
    class Counting(Listing):
        def __next__(self):
            raise StopIteration

    source = Counting()
    assert (source | HALF).x is source.x
    assert md.DeviceIterator(HALF, Slicing(size=1), prefetch=1).x.dtype == "float64"


@dataclass
class Record:
    content: object

    def __iter__(self):
        yield np.ones(1)


class Indexed:
    def __init__(self, content):
        self.content = content

    def __getitem__(self, i):
        return np.ones(1)

    __iter__ = Record.__iter__


@pytest.mark.parametrize("name", ["Batch", "FileLoader"])
@pytest.mark.parametrize("base", [Record, Indexed])
def test_a_record_or_an_indexed_iterable_is_data_if_there_is_anything_to_move(base, name):
    cls = type(name, (base,), {})
    assert (cls({"x": [np.ones(1)]}) | HALF).content["x"][0].dtype == "float16"
    empty = cls(["a.npy"])
    with pytest.raises(md.DeviceError, match=rf"{name}.*DeviceIterator\(dev, x\).*tuple"):
        empty | HALF
    assert [x.dtype for x in md.DeviceIterator(HALF, empty)] == ["float16"]
    assert ((empty,) | HALF)[0] is empty


def test_such_an_iterable_is_not_refused_as_the_result_of_a_loaders_method():
    class Describing(Slicing):
        def vocabulary(self):
            return Indexed(["cat"])

    assert (Describing(size=1) | HALF).vocabulary().content == ["cat"]


def test_a_piped_loader_and_its_loop_are_loaders():
    piped = Slicing(size=1) | md.cpu_device()
    for again in (piped, iter(piped)) | HALF:
        assert [x.dtype for x, _ in again] == ["float16"] * 2


def test_an_iterable_that_holds_a_loader_is_piped_beside_a_model():
    torch = need("torch")

    class Wrapper:
        def __init__(self):
            self.inner = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2)

        def __iter__(self):
            return iter(self.inner)

    class Vocabulary:
        def __iter__(self):
            return iter("ab")

    words = Vocabulary()
    piped = (torch.nn.Linear(2, 1), Wrapper(), words) | md.cpu_device(dtype="float64")
    model, loader, same = piped
    assert [model(x).dtype for x in loader] == [torch.float64] * 2 and same is words
