"""The files of ``torch.save``, read with ``weights_only=True``."""

import gc
import importlib
import pickle
import re
import threading
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from mldevices.checkpoints.source import (
    Mappings,
    Part,
    Parts,
    Source,
    damaged,
    name_for_torch,
    reading,
    refusal,
)
from mldevices.devices.values import restore_device
from mldevices.errors import DeviceError, quote, summarize
from mldevices.interrupts import raise_if_interrupt

T = TypeVar("T")
# The number that a file from before torch 1.6 starts with, as pickle writes it.
OLD_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_IF_TRUSTED = "If you trust the file, pipe what torch.load gives with weights_only=False"
# A priority among torch's ways to restore a storage. No two may be equal.
_BEFORE_TORCHS_OWN = -4099
_MOST_CLASSES = 200
# torch's list of what may be unpickled belongs to the whole process.
_allowing = threading.RLock()


class _Thread(threading.local):
    mappings: Mappings | None = None


_thread = _Thread()


class TorchFile(Source):
    """A file of `torch.save`. It can be mapped only if it is a zip file with no compression."""

    def __init__(self, path: str, size: int, can_map: bool) -> None:
        super().__init__(path, size)
        self._can_map, self._stand_ins = can_map, StandIns()

    def parts(self, mappings: Mappings) -> Parts:
        yield Part(self._read(mappings), self._can_map, libraries=("torch",), has_own_library=True)

    def check(self, data: object) -> None:
        found = self._stand_ins.found_in(data)
        if found:
            raise self._would_run([*found, *sorted(self._stand_ins.classes.keys() - set(found))])

    def _read(self, mappings: Mappings) -> object:
        self._stand_ins = StandIns()
        # torch.load goes by this suffix, whatever the content.
        misleads = self.path.endswith(".safetensors")
        with reading(self.path), name_for_torch(self.path, misleads) as name:
            torch = _torch_that_reports()
            try:
                _thread.mappings = mappings if self._can_map else None
                with _allowing, _plain_values_allowed(torch.serialization):
                    return self._load(torch, name)
            except Exception as error:
                raise_if_interrupt(error)
                if "unexpected EOF" in str(error):
                    raise damaged(self.path, summarize(error)) from error
                if self._stand_ins.classes:
                    raise self._would_run(sorted(self._stand_ins.classes)) from error
                if isinstance(error, pickle.UnpicklingError):
                    raise self._explain(error.__context__ or error) from error
                raise
            finally:
                _thread.mappings = None

    def _load(self, torch: ModuleType, name: str) -> object:
        """Read it, with a stand-in for each class or function that is not allowed."""
        known = self._stand_ins.classes
        while True:
            try:
                with torch.serialization.safe_globals([(x, n) for n, x in known.items()]):
                    return torch.load(name, "cpu", weights_only=True, mmap=self._can_map)
            except pickle.UnpicklingError as error:
                wanted = re.search(r"GLOBAL (\S+)", str(error.__context__ or error))
                if not wanted or len(known) >= _MOST_CLASSES:
                    raise
                if zipfile.is_zipfile(name):
                    names = torch.serialization.get_unsafe_globals_in_checkpoint(name)
                else:  # The old format names them one by one, and Python's own without a module.
                    names = [wanted[1] if "." in wanted[1] else f"builtins.{wanted[1]}"]
                if known.keys() >= set(names):
                    raise
                self._stand_ins.add(names[:_MOST_CLASSES])

    def _would_run(self, names: list[str]) -> DeviceError:
        return refusal(
            self.path,
            f"would run {', '.join(map(quote, names))}, and load runs no code from a file. Take "
            "a part that has none of them with key= or into=. If you trust them, allow them with "
            "torch.serialization.add_safe_globals",
        )

    def _explain(self, error: BaseException) -> DeviceError:
        if "Unsupported operand" in str(error):
            problem = (
                f"uses a part of pickle that torch's safe reader lacks ({error}), as happens with "
                f"a pickle_protocol above 2. {_IF_TRUSTED}"
            )
        else:
            problem = f"holds what torch's safe reader refuses ({summarize(error)}). {_IF_TRUSTED}"
        return refusal(self.path, problem)


@cache
def _torch_that_reports() -> ModuleType:
    """Return torch, which now shows `_restore` each storage that it reads.

    A function as `map_location` would see them too, but then tensor subclasses can't be loaded.
    """
    torch = importlib.import_module("torch")
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, _no_location, _restore)
    return torch


def _no_location(storage: object) -> None:
    return None


def _restore(storage: Any, location: str) -> object:
    """Outside `load`, this gives None, and torch goes on to its own ways."""
    mappings = _thread.mappings
    if mappings is None:
        return None
    # Another zip tool doesn't align the members, and torch's kernels may rely on that.
    return storage.clone() if mappings.must_copy(storage) or storage.data_ptr() % 16 else storage


@contextmanager
def _plain_values_allowed(serialization: ModuleType) -> Iterator[None]:
    """Allow NumPy's plain values and our devices for a while. Leave the user's list as it is."""
    theirs = set(map(_pickled_name, serialization.get_safe_globals()))
    ours = _numpy_globals(real_class=not theirs.isdisjoint(_array_globals(True)))
    ours = ours | {_pickled_name(restore_device): restore_device}
    with serialization.safe_globals([(x, name) for name, x in ours.items() if name not in theirs]):
        yield


def _pickled_name(allowed: Any) -> str:
    return allowed[1] if type(allowed) is tuple else f"{allowed.__module__}.{allowed.__qualname__}"


def _array_globals(real_class: bool) -> dict[str, object]:
    """Return what makes an array. With the class itself, a file could turn bytes into pointers."""
    make = np.empty(0).__reduce__()[0]
    if real_class:
        return {"numpy.ndarray": np.ndarray, **dict.fromkeys(_names_of(make), make)}
    return {
        "numpy.ndarray": _blank_array,
        **dict.fromkeys(_names_of(make), _blank_array),
        # The class must be listed for its instances to be filled. No file can spell this name.
        "\nnumpy.ndarray": np.ndarray,
    }


def _blank_array(*_: object) -> np.ndarray:
    return np.empty(0)


def _names_of(x: object) -> set[str]:
    """Return the names under which NumPy 2 and NumPy 1 pickle a function or class."""
    name = _pickled_name(x)
    return {name, name.replace("._core.", ".core.")}


@cache
def _numpy_globals(real_class: bool) -> dict[str, object]:
    codes = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "SUMm"
    plain = [np.dtype, np.float32().__reduce__()[0], *(type(np.dtype(code)) for code in codes)]
    random = np.random
    bits = [random.MT19937, random.PCG64, random.PCG64DXSM, random.Philox, random.SFC64]
    for x in (random.RandomState(0), random.default_rng(0), bits[0](0), random.SeedSequence(0)):
        plain += [type(x), x.__reduce__()[0]]
    return {name: x for x in plain + bits for name in _names_of(x)} | _array_globals(real_class)


class StandIns:
    """Inert objects that take the place of a file's unknown classes, so that it can be read."""

    def __init__(self) -> None:
        # By the name in the file.
        self.classes: dict[str, type] = {}
        # Each stand-in class and instance, by its id, with the name that the file has for it.
        self._made: dict[int, tuple[object, str]] = {}

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self.classes[name] = self._note(self._new_class(name), name)

    def _note(self, x: T, name: str) -> T:
        self._made[id(x)] = x, name
        return x

    def _new_class(self, name: str) -> type:
        thread = threading.get_ident()

        def new(cls: type, *_: object) -> object:
            if threading.get_ident() != thread:  # torch has one list of allowed classes for all.
                raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {name}")
            if name == "builtins.getattr":  # The file may call what this gives.
                return cls
            if name == "collections.deque":
                return self._note([], name)
            # A file may set both items and a state on it. torch allows that only for a `Counter`.
            x: Any = Counter()
            x.__setstate__ = lambda state: None
            return self._note(x, name)

        return type("StandIn", (), {"__new__": new})

    def found_in(self, data: object) -> list[str]:
        """Return the names of those that `data` refers to, however indirectly."""
        found, seen, pending = set(), {id(data)}, [data] if self._made else []
        while pending:
            x = pending.pop()
            if id(x) in self._made:
                found.add(self._made[id(x)][1])
            elif not isinstance(x, type | ModuleType | FunctionType):
                new = {id(y): y for y in gc.get_referents(x) if id(y) not in seen}
                seen.update(new)
                pending += new.values()
        return sorted(found)
