"""Containers keep their type, order, attributes and sharing."""

import argparse
import collections
import dataclasses
import enum
import functools
import io
import logging
import pathlib
import queue
import random
import threading
import types
import typing

import numpy as np
import pytest
from support import dtype_of, library_of

import mldevices as md

Point = collections.namedtuple("Point", "x y")


class Typed(typing.NamedTuple):
    x: object
    y: int = 1


class Batch:
    def __init__(self, x):
        self.x, self.name = x, "cat"

    def get(self):
        return self.x

    def to(self, *args, **kwargs):
        raise AssertionError("an unknown .to was trusted")


class Slotted:
    __slots__ = ("__x", "unset")

    def __init__(self, x):
        self.__x = x

    x = property(lambda self: self.__x)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(typing.Generic[typing.AnyStr]):
    x: object


class Guarded(dict):
    """Its constructor and its setters refuse to run a second time."""

    def __init__(self, *, x):
        dict.__setitem__(self, "x", x)
        vars(self)["extra"] = x

    def __setitem__(self, *_):
        raise AssertionError

    __setattr__ = __setitem__


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(collections.abc.Mapping):
    def __init__(self, x):
        self._items = {"x": x}

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return 1


class TaggedTuple(tuple):
    def __new__(cls, x):
        self = super().__new__(cls, [1])
        self.x = x
        return self


def item(key):
    return lambda c: c[key]


def x_of(c):
    return c.x


def call(c):
    return c()


CONTAINERS = {
    "list subclass": (lambda t: type("Row", (list,), {})([t]), item(0)),
    "tuple subclass": (TaggedTuple, x_of),
    "namedtuple": (lambda t: Point(t, 2), x_of),
    "NamedTuple": (Typed, x_of),
    "OrderedDict": (lambda t: collections.OrderedDict(x=t), item("x")),
    "Counter": (lambda t: collections.Counter({"x": t}), item("x")),
    "ChainMap": (lambda t: collections.ChainMap({}, {"x": t}), item("x")),
    "UserDict": (lambda t: collections.UserDict(x=t), item("x")),
    "UserList": (lambda t: collections.UserList([t]), item(0)),
    "dict subclass": (lambda t: Guarded(x=t), item("x")),
    "dict subclass's attribute": (lambda t: Guarded(x=t), lambda c: c.extra),
    "AttrDict": (lambda t: AttrDict(x=t), x_of),
    "Mapping": (ReadOnly, item("x")),
    "mappingproxy": (lambda t: [types.MappingProxyType({"x": t})], lambda c: c[0]["x"]),
    "dict values": (lambda t: {"x": t}.values(), lambda c: next(iter(c))),
    "set": (lambda t: {Batch(t)}, lambda c: next(iter(c)).x),
    "frozenset": (lambda t: frozenset([Batch(t)]), lambda c: next(iter(c)).x),
    "Namespace": (lambda t: argparse.Namespace(x=t), x_of),
    "SimpleNamespace": (lambda t: types.SimpleNamespace(x=t), x_of),
    "object": (Batch, x_of),
    "slots": (Slotted, x_of),
    "frozen dataclass": (Frozen, x_of),
    "closure": (lambda t: lambda: t, call),
    "default": (lambda t: lambda x=t: x, call),
    "keyword default": (lambda t: lambda *, x=t: x, call),
    "partial": (lambda t: functools.partial(lambda x: x, t), call),
    "partial keyword": (lambda t: functools.partial(lambda x: x, x=t), call),
    "bound method": (lambda t: Batch(t).get, call),
}


@pytest.fixture
def half(dev):
    return dev.with_options(dtype="float16")


@pytest.fixture
def t():
    return np.ones(2, "float32")


def arrived(x, dev):
    return (dtype_of(x), library_of(x), md.get_device(x)) == ("float16", dev.adaptor.library, dev)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_keeps_its_type_and_the_input_is_unchanged(half, t, name, either_path):
    wrap, unwrap = CONTAINERS[name]
    container = wrap(t)
    out = container | half
    assert type(out) is type(container)
    assert arrived(unwrap(out), half)
    assert unwrap(container) is t
    assert md.get_device(out) == half
    assert (out | half) is out


def test_no_initializer_runs_again(half, t):
    calls = []

    @dataclasses.dataclass
    class Counted:
        x: object
        twice: object = dataclasses.field(init=False)

        def __post_init__(self):
            calls.append(self)
            self.twice = self.x * 2

    out = Counted(t) | half
    assert arrived(out.x, half)
    assert arrived(out.twice, half)
    assert len(calls) == 1


def test_factory_maxlen_and_order_are_kept(half, t):
    ordered = collections.OrderedDict(a=t, b=1)
    ordered.move_to_end("a")
    lists, recent, mixed, ordered = (
        collections.defaultdict(list, a=t),
        collections.deque([t], maxlen=3),
        {"b": t, "a": t, 3: t},
        ordered,
    ) | half
    assert arrived([lists["a"], recent[0], ordered["a"]][0], half)
    assert (lists.default_factory, recent.maxlen) == (list, 3)
    assert lists["a"] is recent[0] is ordered["a"] is mixed[3]
    assert (list(mixed), list(ordered)) == (["b", "a", 3], ["b", "a"])


def test_only_what_is_above_a_changed_leaf_is_rebuilt(half, t):
    batch = {"x": t, "n": 7, "name": "cat", "none": None, "r": range(5), "meta": {"tags": ["a"]}}
    out = batch | half
    assert [key for key in batch if out[key] is not batch[key]] == ["x"]


def test_runtime_objects_are_never_entered(half, t):
    class Colour(enum.Enum):
        RED = (t,)

    class Holder:
        x = t

    module, waiting = types.ModuleType("m"), queue.Queue()
    thread, logger, file = threading.Thread(args=(t,)), logging.Logger("l"), io.StringIO()
    module.x = logger.x = file.x = t
    waiting.put(t)
    things = [Colour.RED, Holder, module, waiting, thread, logger, file, threading.Lock()]
    things += [pathlib.Path("a"), b"b", random.Random(0), np.random.default_rng(0), half]
    things += [types.SimpleNamespace(batches=iter([t]))]
    assert (things | half) is things
    assert (file | half) is file
    assert md.get_device(things) is None


def test_shared_containers_and_cycles(half, t):
    shared, ring = [t], ([], Batch(t))
    ring[0].append(ring)
    ring[1].owner = ring
    first, second, out = (shared, shared, ring) | half
    assert first is second is not shared
    assert out[0][0] is out is out[1].owner is not ring
    assert out[1].x is first[0]
    assert ring[0][0] is ring
    assert ring[1].x is t


def test_closures_keep_their_shared_variables_and_their_recursion(half, t):
    def make():
        x, calls = t, 0

        def get(depth=2):
            nonlocal calls
            calls += 1
            return get(depth - 1) if depth else x

        def put(value):
            nonlocal x
            x = value

        return get, put

    original = make()
    get, put = original | half
    assert arrived(get(), half)
    assert get.__name__ == "get"
    put("new")
    assert get() == "new"
    assert original[0]() is t


def test_registered_types(half, t):
    class Image(Batch):
        pass

    class Photo(Image):
        pass

    class Handle(Batch):
        pass

    photo = Photo(t)
    assert (photo | half).name == "cat"
    md.register_node(Image, lambda i: ({"pixels": i.x}, type(i)), lambda cls, c: cls(c["pixels"]))
    assert arrived((photo | half).x, half)
    assert md.describe([photo]).rows[0].path == "x[0]['pixels']"
    md.register_leaf(Photo)
    assert (photo | half) is photo
    md.register_leaf(Handle, lambda obj, dev: (obj.name, dev))
    assert [Handle(t)] | half == [("cat", half)]


def test_a_wrappers_storage_is_not_shared_with_the_input(half, t):
    batch = collections.UserDict(n=1)
    batch.extra = t
    (batch | half)["n"] = 2
    assert batch["n"] == 1
