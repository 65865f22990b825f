"""What the readers of all formats have in common."""

import gc
import os
import weakref
import zipfile
import zlib
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mldevices.adaptors.batches import CHUNK, batched
from mldevices.errors import DeviceError, printable, summarize
from mldevices.interrupts import raise_if_interrupt


class Part(NamedTuple):
    """What a file holds, or a piece of a flat dict of arrays."""

    data: Any
    # Whether its arrays may still read from the file.
    mapped: bool = False
    is_piece: bool = False
    # The libraries that it should arrive in if the device names none, the best first.
    libraries: tuple[str, ...] = ()
    # Whether the format records each array's library, which it keeps if that reaches the device.
    has_own_library: bool = False


Key = TypeVar("Key")
Parts = Generator[Part, None, None]


class Mappings:
    """The memory that one reading has mapped from files, numbered in the order of reading."""

    def __init__(self, to_copy: Container[int] = ()) -> None:
        self._to_copy = to_copy
        self._memories: dict[int, weakref.ref[object]] = {}
        self.count = 0

    def must_copy(self, memory: object) -> bool:
        """Return whether the reader is to give a copy of `memory`. If not, it is watched."""
        number, self.count = self.count, self.count + 1
        if number not in self._to_copy:
            self._memories[number] = weakref.ref(memory)
        return number in self._to_copy

    def in_use(self) -> set[int]:
        if any(memory() is not None for memory in self._memories.values()):
            gc.collect()  # Only garbage may hold it.
        return {number for number, memory in self._memories.items() if memory() is not None}


class Source:
    """A checkpoint in a known format. `size` is the bytes of its arrays, roughly."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        # False for one part of a file.
        self.is_whole = True

    def check(self, data: object) -> None:
        """Refuse what was read from it, if a class in that could not be made safely."""

    def parts(self, mappings: Mappings) -> Parts:
        raise NotImplementedError

    def join(self, pieces: dict[object, object]) -> object:
        """Return what the file holds, given the entries of all its pieces."""
        return pieces

    @contextmanager
    def opened(self) -> Iterator[object]:
        """Give all that it holds. Where the format allows, arrays are read as they are used."""
        parts = list(self.parts(Mappings()))
        if parts and not parts[-1].is_piece:
            yield parts[-1].data
        else:
            yield self.join({name: x for part in parts for name, x in part.data.items()})


def pieces(
    names: Iterable[Key], read: Callable[[Key], np.ndarray]
) -> Iterator[dict[Key, np.ndarray]]:
    arrays = ((name, read(name)) for name in names)
    # `map`, unlike a loop, keeps no piece while the next is read.
    return map(lambda pair: dict(pair[0]), batched(arrays, lambda item: item[1].nbytes, CHUNK))  # noqa: C417


def refusal(path: str, problem: str) -> DeviceError:
    return DeviceError(f"{printable(path)} {problem}.")


def damaged(path: str, reason: str) -> DeviceError:
    return refusal(path, f"is cut short or damaged ({reason}). Copy or download it again")


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Put the path in a reader's errors."""
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        if isinstance(error, OSError) and error.strerror:
            raise refusal(path, f"cannot be read: {error.strerror}") from error
        if isinstance(error, ImportError):
            raise refusal(path, f"needs {error.name} to be read. Install it") from error
        if isinstance(error, zipfile.BadZipFile | zlib.error | EOFError):
            raise damaged(path, summarize(error)) from error
        raise refusal(path, f"cannot be read: {summarize(error).rstrip('.')}") from error


@contextmanager
def name_for_torch(path: str, misleads: bool = False) -> Iterator[str]:
    """Give a name under which torch can map the file. It only takes those that are UTF-8."""
    with open(path, "rb") as file:
        other = f"/dev/fd/{file.fileno()}"
        has_other = os.name == "posix" and os.path.exists(other)
        if misleads and not has_other:
            raise refusal(path, "is a file of torch.save. Rename it to end in .pt")
        yield other if (misleads or not path.isprintable()) and has_other else path
