"""NumPy's ``.npy`` and ``.npz``."""

import importlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from mldevices.checkpoints.source import (
    Mappings,
    Part,
    Parts,
    Source,
    damaged,
    pieces,
    reading,
    refusal,
)
from mldevices.errors import quote, summarize

MAGIC = np.lib.format.MAGIC_PREFIX
# How NumPy says that there are fewer bytes than the header promises.
_CUT_SHORT = ("EOF", "Failed to read all data", "mmap length is greater", "cannot reshape")
_SPARSE_PARTS = {
    *("format", "shape", "data", "_is_array"),
    *("indices", "indptr", "offsets", "row", "col", "coords"),
}


@contextmanager
def _reading_array(path: str, which: str) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except ValueError as error:
            if "allow_pickle" in str(error) or "Python objects" in str(error):
                raise refusal(
                    path,
                    f"has Python objects, such as None or a dict, in {which}. Only pickle reads "
                    "those, and it can run code. If you trust the file, pipe what np.load gives "
                    "with allow_pickle=True",
                ) from error
            if any(words in str(error) for words in _CUT_SHORT):
                raise damaged(path, f"in {which}, {summarize(error)}") from error
            raise


class Npy(Source):
    """One array; or several in a row, as Equinox saves, which come as a list."""

    def parts(self, mappings: Mappings) -> Parts:
        with _reading_array(self.path, "its first array"):
            first = np.load(self.path, mmap_mode="c")
        with reading(self.path), open(self.path, "rb") as file:
            file.seek(first.offset + first.nbytes)
            has_more = self._has_another(file)
        if not has_more:
            copied = mappings.must_copy(first)
            yield Part(np.array(first) if copied else np.asarray(first), mapped=not copied)
            return
        with reading(self.path), open(self.path, "rb") as file:

            def read(number: int) -> Any:
                with _reading_array(self.path, f"array {number}"):
                    return np.load(file)

            numbers = itertools.takewhile(lambda _: self._has_another(file), itertools.count())
            yield from map(lambda piece: Part(piece, is_piece=True), pieces(numbers, read))  # noqa: C417

    def _has_another(self, file: IO[bytes]) -> bool:
        at = file.tell()
        head = file.read(len(MAGIC))
        file.seek(at)
        if head and head != MAGIC:
            raise damaged(self.path, f"it ends in {self.size - at} bytes that are no array")
        return head == MAGIC

    def join(self, pieces: dict[Any, Any]) -> Any:
        return list(pieces.values())


class _Members(Mapping[str, Any]):
    """An open ``.npz``, whose errors name the entry."""

    def __init__(self, path: str, file: Any) -> None:
        self._path, self._file = path, file

    def __getitem__(self, name: str) -> Any:
        with _reading_array(self._path, f"the entry {quote(name)}"):
            return self._file[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._file

    def __len__(self) -> int:
        return len(self._file)


def _is_sparse(members: Mapping[str, Any]) -> bool:
    """Return whether `scipy.sparse.save_npz` wrote them."""
    names = set(members)
    if not {"format", "shape", "data"} <= names <= _SPARSE_PARTS:
        return False
    return members["format"].tolist() in (b"csr", b"csc", b"bsr", b"dia", b"coo")


class Npz(Source):
    @contextmanager
    def opened(self) -> Iterator[Any]:
        with reading(self.path):
            file = np.load(self.path)
        with file:
            yield _Members(self.path, file)

    def parts(self, mappings: Mappings) -> Parts:
        with self.opened() as members:
            if _is_sparse(members):
                with reading(self.path):
                    matrix = importlib.import_module("scipy.sparse").load_npz(self.path)
                yield Part(matrix)
                return
            read = pieces(members, members.__getitem__)
            yield from map(lambda piece: Part(piece, is_piece=True), read)  # noqa: C417
