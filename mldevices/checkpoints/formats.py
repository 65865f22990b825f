"""Which file a path means, its format, and the readers of every format but torch's."""

import importlib
import itertools
import json
import ntpath
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import IO, Any

import numpy as np

from mldevices.adaptors.transfer.host import numpy_dtype
from mldevices.checkpoints import torch_files
from mldevices.checkpoints.source import (
    Mappings,
    Part,
    Parts,
    Source,
    damaged,
    name_for_torch,
    pieces,
    reading,
    refusal,
)
from mldevices.devices import detection
from mldevices.errors import DeviceError, quote, summarize

_MAX_INDEX = 100 << 20
# The weights in a folder of transformers, diffusers and PEFT, each in the order that it looks.
TRANSFORMERS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
PEFT = ("adapter_model.safetensors", "adapter_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".npy", ".index.json")
_ORBAX = {"_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"}
# By their first bytes: the formats that we don't read, and what does.
_OTHERS = (
    (rb"GGUF", "a GGUF file", "the gguf package"),
    (rb"\x89HDF", "an HDF5 file", "h5py or Keras"),
    (rb"\x80[\x02-\x05]", "a pickle, which can run code", "pickle if you trust it"),
    (rb"([\x81-\x8f]|\xde..)[\xa1-\xbf\xd9]", "a msgpack file", "flax.serialization"),
)


def recognise(path: str) -> Source:
    return _file(_in_folder(path) if os.path.isdir(path) else path, may_be_index=True)


def folder_of(source: Source, names: tuple[str, ...]) -> str | None:
    """Return the folder from which a package whose files have these names reads just this."""
    folder, name = os.path.split(source.path)
    folder = folder or os.curdir
    has = [os.path.exists(os.path.join(folder, n)) for n in ("config.json", "adapter_config.json")]
    is_read = source.is_whole and name in names and _weights_in(folder) == [name]
    return folder if is_read and has == [True, False] else None


def _read_it_yourself(path: str, what: str, reader: str) -> DeviceError:
    return refusal(path, f"is {what}. Read it with {reader}, and pipe the result: data | dev")


def _weights_in(folder: str) -> list[str]:
    """Return the file that each package would load."""
    found = (
        [name for name in names if os.path.lexists(os.path.join(folder, name))]
        for names in (TRANSFORMERS, DIFFUSERS, PEFT)
    )
    return [names[0] for names in found if names]


def _in_folder(folder: str) -> str:
    found = _weights_in(folder)
    if len(found) > 1:
        raise refusal(folder, f"has several checkpoints: {', '.join(found)}. Name the one to load")
    if found:
        return os.path.join(folder, found[0])
    with reading(folder):
        names = sorted(os.listdir(folder))
    if _ORBAX.intersection(names):
        raise _read_it_yourself(folder, "an Orbax checkpoint", "orbax.checkpoint")
    inside = [n for n in names if n.endswith(_SUFFIXES) or _weights_in(os.path.join(folder, n))]
    hint = f"Name one of {', '.join(map(quote, inside[:20]))} in it" if inside else "Name the file"
    raise refusal(folder, f"is a folder without model.safetensors or the like. {hint}")


def _file(path: str, may_be_index: bool) -> Source:
    if os.path.exists(path) and not os.path.isfile(path):
        raise refusal(path, "is not a file")
    with reading(path), open(path, "rb") as file:
        head, size = file.read(64), os.fstat(file.fileno()).st_size
        if head.startswith(_NPY_MAGIC):
            return Npy(path, size)
        if head.startswith(b"\x80") and torch_files.OLD_MAGIC in head:
            return torch_files.TorchFile(path, size, can_map=False)
        if head[8:9] == b"{" and head[5:8] == bytes(3):
            return Safetensors(path, size)
        if head.startswith(b"PK"):
            return _zipped(path, file, size)
        if may_be_index and path.lower().endswith(".json") and size <= _MAX_INDEX:
            index = json.loads(head + file.read())
            return Shards(path, index)
    if head.startswith(b"version https://git-lfs"):
        raise refusal(path, "is only a pointer to the file. Fetch that with git lfs pull")
    for start, what, reader in _OTHERS:
        if re.match(start, head, re.DOTALL):
            raise _read_it_yourself(path, what, reader)
    raise refusal(path, "is not a safetensors, .npz, .npy or torch file" if size else "is empty")


def _zipped(path: str, file: IO[bytes], size: int) -> Source:
    members = zipfile.ZipFile(file).infolist()
    in_archive = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in in_archive:
        raise _read_it_yourself(path, "a TorchScript program", "torch.jit.load")
    if "data.pkl" in in_archive:
        # torch would map the bytes of a compressed member as they are.
        stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        return torch_files.TorchFile(path, size, can_map=stored)
    if all(member.filename.endswith(".npy") for member in members):
        return Npz(path, sum(member.file_size for member in members))
    raise _read_it_yourself(
        path, "a zip file, but no .npz or torch file", "the package that wrote it"
    )


_NPY_MAGIC = np.lib.format.MAGIC_PREFIX
# How NumPy says that there are fewer bytes than the header promises.
_NPY_CUT_SHORT = ("EOF", "Failed to read all data", "mmap length is greater", "cannot reshape")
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
            if any(words in str(error) for words in _NPY_CUT_SHORT):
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

            def read(number: int) -> np.ndarray:
                with _reading_array(self.path, f"array {number}"):
                    return np.asarray(np.load(file))

            numbers = itertools.takewhile(lambda _: self._has_another(file), itertools.count())
            yield from map(lambda piece: Part(piece, is_piece=True), pieces(numbers, read))  # noqa: C417

    def _has_another(self, file: IO[bytes]) -> bool:
        at = file.tell()
        head = file.read(len(_NPY_MAGIC))
        file.seek(at)
        if head and head != _NPY_MAGIC:
            raise damaged(self.path, f"it ends in {self.size - at} bytes that are no array")
        return head == _NPY_MAGIC

    def join(self, pieces: dict[object, object]) -> object:
        return list(pieces.values())


class _Members(Mapping[str, np.ndarray]):
    """An open ``.npz``, whose errors name the entry."""

    def __init__(self, path: str, file: Mapping[str, np.ndarray]) -> None:
        self._path, self._file = path, file

    def __getitem__(self, name: str) -> np.ndarray:
        with _reading_array(self._path, f"the entry {quote(name)}"):
            return self._file[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._file

    def __len__(self) -> int:
        return len(self._file)


def _is_sparse(members: Mapping[str, np.ndarray]) -> bool:
    """Return whether `scipy.sparse.save_npz` wrote them."""
    names = set(members)
    if not {"format", "shape", "data"} <= names <= _SPARSE_PARTS:
        return False
    return members["format"].tolist() in (b"csr", b"csc", b"bsr", b"dia", b"coo")


class Npz(Source):
    @contextmanager
    def opened(self) -> Iterator[_Members]:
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


# How safetensors says that there are fewer bytes than the header promises.
_SAFETENSORS_CUT_SHORT = re.compile(
    "incomplete|header ?length|header ?too ?(small|large)", re.IGNORECASE
)
# The types that NumPy only has through ml_dtypes.
_SMALL_FLOATS = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class Safetensors(Source):
    def parts(self, mappings: Mappings) -> Parts:
        libraries = (*filter(detection.is_users, ("torch", "jax", "mlx")), "numpy")
        mapped = detection.is_imported("torch")  # Its tensors map the file, and have every dtype.
        part = partial(Part, mapped=mapped, is_piece=True, libraries=libraries)
        with (
            reading(self.path),
            name_for_torch(self.path) as alias,
            self._open(alias, "pt" if mapped else "np") as file,
        ):
            names = file.keys()
            if mapped:
                yield part({name: _tensor(file, name, mappings) for name in names})
            else:
                yield from map(part, pieces(names, partial(self._array, file)))

    def _open(self, name: str, framework: str) -> Any:
        import safetensors

        try:
            return safetensors.safe_open(name, framework)
        except safetensors.SafetensorError as error:
            if _SAFETENSORS_CUT_SHORT.search(str(error)):
                raise damaged(self.path, summarize(error)) from error
            raise

    def _array(self, file: Any, name: str) -> np.ndarray:
        entry = file.get_slice(name)
        if entry.get_dtype() not in _SMALL_FLOATS:
            return np.asarray(file.get_tensor(name))
        dtype = numpy_dtype(_SMALL_FLOATS[entry.get_dtype()])
        if dtype is None:
            raise ImportError(name="ml_dtypes")
        # safetensors looks for these in NumPy itself. It has checked the header that is used here.
        start, end = self._spans[name]
        data = np.fromfile(self.path, np.uint8, end - start, offset=start)
        return np.reshape(data.view(dtype), entry.get_shape())

    @cached_property
    def _spans(self) -> dict[str, list[int]]:
        with open(self.path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            start = file.tell()
        return {name: [start + n for n in entry["data_offsets"]] for name, entry in header.items()}


def _tensor(file: Any, name: str, mappings: Mappings) -> object:
    x = file.get_tensor(name)
    return x.clone() if mappings.must_copy(x.untyped_storage()) else x


class Shards(Source):
    """A checkpoint in several files, with an index in JSON."""

    def __init__(self, path: str, index: object) -> None:
        homes = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(homes, dict) or not all(isinstance(v, str) for v in homes.values()):
            raise refusal(path, "is not an index of shards, as it has no weight_map of file names")
        names = list(dict.fromkeys(homes.values()))
        for name in filter(_is_outside, names):
            raise refusal(path, f"names {quote(name)}, which is outside its folder")
        folder = os.path.dirname(path)
        self._shards = {
            name: _file(os.path.join(folder, name), may_be_index=False) for name in names
        }
        self._homes: dict[str, str] = homes
        super().__init__(path, sum(shard.size for shard in self._shards.values()))

    def parts(self, mappings: Mappings) -> Parts:
        homes, missing = self._homes, set(self._homes)
        for file, shard in self._shards.items():
            for part in shard.parts(mappings):
                if not isinstance(part.data, dict):
                    raise refusal(self.path, "names a shard that is not a dict of arrays")
                data = {k: x for k, x in part.data.items() if homes.get(k, file) == file}
                missing.difference_update(data)
                yield part._replace(data=data, is_piece=True)
                del part, data
        if missing:
            name = min(missing)
            problem = f"lists {quote(name)}, which no shard holds that the index names for it"
            raise refusal(self.path, problem)

    def check(self, data: object) -> None:
        for shard in self._shards.values():
            shard.check(data)


def _is_outside(name: str) -> bool:
    """Go by Windows' rules everywhere, since those take in the others'."""
    path = ntpath.normpath(name)
    return bool(ntpath.splitdrive(path)[0]) or path.partition("\\")[0] in ("", "..")
