"""The formats of checkpoints, told by their content and read by their own libraries."""

import importlib
import json
import os
import pickle
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from mldevices.adaptors.move.batching import batched
from mldevices.adaptors.move.chunks import CHUNK
from mldevices.adaptors.transfer.host import numpy_dtype
from mldevices.devices.hardware import detection
from mldevices.errors import DeviceError, printable, quote, summarize
from mldevices.interrupts import raise_if_interrupt

_MAX_INDEX = 100 << 20
_IN_FOLDER = ("model.safetensors.index.json", "model.safetensors")
_OLD_TORCH = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


class Part(NamedTuple):
    """What a file holds, or a piece of a flat dict of arrays."""

    data: Any
    # Whether its arrays still read from the file.
    mapped: bool
    is_piece: bool = False
    # The libraries that it should arrive in if the device names none, the best first.
    libraries: tuple[str, ...] = ()
    # For a name that was not stored: the name of the same array.
    ties: Mapping[str, str] = MappingProxyType({})


Parts = Generator[Part, None, None]


class Source(NamedTuple):
    read: Callable[[], Parts]
    size: int


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:
        raise_if_interrupt(error)
        if isinstance(error, OSError) and error.strerror:
            raise _refusal(path, f"cannot be read: {error.strerror}") from error
        if isinstance(error, ImportError):
            raise _refusal(path, f"needs {error.name} to be read. Install it") from error
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            wanted = str(error).partition("GLOBAL ")[2].partition(" ")[0]
            raise _refusal(
                path,
                f"would run {quote(wanted)}, and load runs no code from a file. If you trust it, "
                "allow that with torch.serialization.add_safe_globals",
            ) from error
        raise _refusal(
            path, f"is cut short, damaged or not plain arrays ({summarize(error)})"
        ) from error


def _refusal(path: str, problem: str) -> DeviceError:
    return DeviceError(f"{printable(path)} {problem}.")


def recognise(path: str, may_be_index: bool = True) -> Source:
    if os.path.isdir(path) and may_be_index:
        inside = (os.path.join(path, name) for name in _IN_FOLDER)
        found = next(filter(os.path.exists, inside), None)
        if not found:
            raise _refusal(path, f"is a folder without {' or '.join(_IN_FOLDER)}. Name the file")
        path = found
    if os.path.exists(path) and not os.path.isfile(path):
        raise _refusal(path, "is not a file")
    with _reading(path), open(path, "rb") as file:
        head, size = file.read(64), os.fstat(file.fileno()).st_size
        if head.startswith(b"\x93NUMPY"):
            return Source(partial(_npy, path), size)
        if head.startswith(_OLD_TORCH):
            return Source(partial(_torch, path, False), size)
        if head[8:9] == b"{" and head[5:8] == bytes(3):
            return Source(partial(_safetensors, path), size)
        if head.startswith(b"PK"):
            members = zipfile.ZipFile(file).infolist()
            if any(member.filename.endswith("/data.pkl") for member in members):
                return Source(partial(_torch, path, True), size)
            if all(member.filename.endswith(".npy") for member in members):
                return Source(partial(_npz, path), sum(member.file_size for member in members))
        if may_be_index and path.lower().endswith(".json") and size <= _MAX_INDEX:
            return _sharded(path, json.loads(head + file.read()))
    if head.startswith(b"version https://git-lfs"):
        raise _refusal(path, "is only a pointer to the file. Fetch that with git lfs pull")
    raise _refusal(path, "is not a safetensors, .npz, .npy or torch file")


def _sharded(path: str, index: Any) -> Source:
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shards, dict):
        raise _refusal(path, "is not an index of shards, as it has no weight_map")
    names = list(dict.fromkeys(shards.values()))
    for name in names:
        if os.path.isabs(name) or os.path.normpath(name).startswith(os.pardir):
            raise _refusal(path, f"names {quote(name)}, which is outside its folder")
    sources = [recognise(os.path.join(os.path.dirname(path), name), False) for name in names]

    def read() -> Parts:
        missing = set(shards)
        for source in sources:
            for part in source.read():
                if not isinstance(part.data, dict):
                    raise _refusal(path, "names a shard that is not a dict of arrays")
                missing.difference_update(part.data, part.ties)
                yield part._replace(is_piece=True)
                del part
        if missing:
            raise _refusal(path, f"lists {quote(min(missing))}, which no shard holds")

    return Source(read, sum(source.size for source in sources))


def _pieces(names: Iterable[str], read: Callable[[str], Any]) -> Iterator[dict[str, Any]]:
    arrays = ((name, read(name)) for name in names)
    # `map`, unlike a loop, keeps no piece while the next is read.
    return map(lambda pair: dict(pair[0]), batched(arrays, lambda item: item[1].nbytes, CHUNK))  # noqa: C417


def _npy(path: str) -> Parts:
    with _reading(path):
        array = np.asarray(np.load(path, mmap_mode="c"))
    yield Part(array, mapped=True)


def _npz(path: str) -> Parts:
    with _reading(path), np.load(path) as file:
        part = partial(Part, mapped=False, is_piece=True)
        yield from map(part, _pieces(file, file.get))


def _torch(path: str, is_zip: bool) -> Parts:
    with _reading(path):
        torch = importlib.import_module("torch")
        data = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    yield Part(data, is_zip, libraries=("torch",))


def _safetensors(path: str) -> Parts:
    libraries = (*filter(detection.is_users, ("torch", "jax", "mlx")), "numpy")
    mapped = detection.is_imported("torch")  # Its tensors map the file, and have every dtype.
    part = partial(Part, mapped=mapped, is_piece=True, libraries=libraries)
    with _reading(path):
        import safetensors

        with safetensors.safe_open(path, "pt" if mapped else "np") as file:
            names = file.keys()
            if mapped:
                yield part({name: file.get_tensor(name) for name in names})
            else:
                numpy_dtype("bfloat16")  # NumPy knows the name once this has imported ml_dtypes.
                yield from map(part, _pieces(names, file.get_tensor))
            # This is how safetensors' own `save_model` notes the ties that it drops.
            stored, notes = set(names), file.metadata() or {}
            taken = stored | {"format"}
            ties = {k: v for k, v in notes.items() if v in stored and k not in taken}
            if ties:
                yield part({}, ties=ties)
