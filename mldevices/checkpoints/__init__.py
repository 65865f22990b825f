"""Reading a checkpoint straight onto a device."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar, overload

from mldevices.adaptors import transaction
from mldevices.checkpoints.formats import recognise
from mldevices.checkpoints.names import Selected
from mldevices.checkpoints.source import Mappings, Part, Source
from mldevices.devices import detection
from mldevices.devices.selection import as_device
from mldevices.devices.values import Device
from mldevices.errors import DeviceError

Model = TypeVar("Model")
FileName = str | bytes | os.PathLike[str] | os.PathLike[bytes]


@overload
def load(path: FileName, dev: object, *, into: None = None, key: str | None = None) -> Any: ...
@overload
def load(path: FileName, dev: object, *, into: Model, key: str | None = None) -> Model: ...
def load(path: FileName, dev: object, *, into: object = None, key: str | None = None) -> Any:
    """Read a checkpoint onto ``dev``, a few arrays at a time, with the device's options applied.

    It reads safetensors, ``.npz``, ``.npy`` and torch's files, an index of shards, and a folder of
    transformers, diffusers or PEFT. No code from the file runs, and the result doesn't depend on
    the file. With ``into``, it fills that torch module, which may be on the meta device, by its
    own loader and returns it. ``key`` picks a part of the file, such as ``"ema"`` or
    ``"state.model"``.

    >>> import tempfile
    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/weights.npz", w=np.ones(2))
    ...     load(f"{folder}/weights.npz", cpu_device(dtype="float16"))
    {'w': array([1., 1.], dtype=float16)}
    """
    device = as_device(dev)
    source = recognise(os.path.expanduser(os.fsdecode(path)))
    if key is not None:
        source = Selected(source, key)
    if into is not None:
        return _fill(into, source, device)

    # A move copies what it finds. What it can't find, such as a tensor that is a dict's key, is
    # still mapped afterwards. The file is then read again, with a copy made of just that.
    first = Mappings()
    result = _read(source, device, first)
    hidden = first.in_use()
    if not hidden:
        return result
    del result
    second = Mappings(to_copy=hidden)
    result = _read(source, device, second)
    if not second.in_use():
        return result
    del result
    return _read(source, device, Mappings(to_copy=range(second.count)))


def _fill(model: Model, source: Source, dev: Device) -> Model:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        raise DeviceError(
            f"into= takes a torch module, not a {type(model).__name__}. For anything else, put "
            "what load(path, dev) gives in it yourself."
        )
    from mldevices.checkpoints.into import load_into  # It imports torch.

    with _progress(source) as progress, _without_collections():
        load_into(model, source, dev, progress)
    return model


def _read(source: Source, dev: Device, mappings: Mappings) -> object:
    whole: dict[object, object] = {}
    try:
        with closing(source.parts(mappings)) as parts, _progress(source) as progress:
            for part in parts:
                source.check(part.data)
                library = _library_for(dev, part)
                # Waiting for each batch is what bounds the memory in transit.
                target = dev.with_options(library=library, copy=part.mapped, non_blocking=False)
                if not part.is_piece:
                    return transaction.move(part.data, target, loading=progress)
                whole.update(transaction.move(part.data, target, loading=progress))
                del part
        return source.join(whole if dev.adaptor.share else transaction.unshare(whole))
    except BaseException:
        whole.clear()  # The traceback keeps this frame, which must not keep the device's memory.
        raise


def _library_for(dev: Device, part: Part) -> str | None:
    """Return the library that arrays must join, or None to leave that to the move."""
    if dev.adaptor.library or not part.libraries:
        return dev.adaptor.library
    able = [name for name in part.libraries if not detection.why_not(name, dev._place)]
    if not able:
        return detection.default_library(dev._target)
    return None if part.has_own_library else able[0]


@contextmanager
def _progress(source: Source) -> Iterator[transaction.Progress]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield transaction.UNWATCHED
        return
    from tqdm import tqdm

    with tqdm(desc="Loading", total=source.size, unit="B", unit_scale=True, delay=1) as bar:
        yield bar.update


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which our records of a big model's tensors would set off.

    It would free nothing, and with transformers imported it takes as long as copying 600 MiB.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
