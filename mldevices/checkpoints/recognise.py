"""Which file a path means, and its format, which is told by its content."""

import json
import os
import re
import zipfile
from functools import partial
from typing import IO

from mldevices.checkpoints import numpy_files, torch_files
from mldevices.checkpoints.safetensors_files import Safetensors
from mldevices.checkpoints.shards import Shards
from mldevices.checkpoints.source import Source, reading, refusal
from mldevices.errors import DeviceError, quote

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
        if head.startswith(numpy_files.MAGIC):
            return numpy_files.Npy(path, size)
        if head.startswith(b"\x80") and torch_files.OLD_MAGIC in head:
            return torch_files.TorchFile(path, size, can_map=False)
        if head[8:9] == b"{" and head[5:8] == bytes(3):
            return Safetensors(path, size)
        if head.startswith(b"PK"):
            return _zipped(path, file, size)
        if may_be_index and path.lower().endswith(".json") and size <= _MAX_INDEX:
            index = json.loads(head + file.read())
            return Shards(path, index, partial(_file, may_be_index=False))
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
        return numpy_files.Npz(path, sum(member.file_size for member in members))
    raise _read_it_yourself(
        path, "a zip file, but no .npz or torch file", "the package that wrote it"
    )
