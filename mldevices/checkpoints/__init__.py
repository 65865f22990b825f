"""Reading a checkpoint straight onto a device."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from mldevices.adaptors.move import general
from mldevices.checkpoints import formats
from mldevices.devices.hardware import detection
from mldevices.devices.selection import as_device
from mldevices.devices.values import Device


def load(path: str | os.PathLike[str], dev: Any) -> Any:
    """Read a checkpoint onto ``dev``, a few arrays at a time, with the device's options applied.

    It reads safetensors (a file, an index of shards, or their folder), ``.npz``, ``.npy`` and
    torch's files. No code from the file runs, and the result doesn't depend on the file.

    >>> import tempfile
    >>> import numpy as np
    >>> from mldevices import cpu_device
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/weights.npz", w=np.ones(2))
    ...     load(f"{folder}/weights.npz", cpu_device(dtype="float16"))
    {'w': array([1., 1.], dtype=float16)}
    """
    device = as_device(dev)
    source = formats.recognise(os.path.expanduser(os.fspath(path)))
    whole: dict[str, Any] = {}
    try:
        with closing(source.read()) as parts, _progress(source) as progress:
            for part in parts:
                library = _library_for(device, part.libraries)
                # Waiting for each batch is what bounds the memory in transit.
                target = device.with_options(library=library, copy=part.mapped, non_blocking=False)
                if not part.is_piece:
                    return general.move(part.data, target, loading=progress)
                whole.update(general.move(part.data, target, loading=progress))
                whole.update((name, whole[same]) for name, same in part.ties.items())
                del part
        return whole if device.adaptor.share else general.unshare(whole)
    except BaseException:
        whole.clear()  # The traceback keeps this frame, which must not keep the device's memory.
        raise


def _library_for(dev: Device, libraries: tuple[str, ...]) -> str | None:
    """Return the first of `libraries` that reaches `dev`, unless that names its own."""
    if dev.adaptor.library or not libraries:
        return dev.adaptor.library
    able = (name for name in libraries if not detection.why_not(name, dev._place))
    return next(able, None) or detection.default_library(dev._target)


@contextmanager
def _progress(source: formats.Source) -> Iterator[general.Progress]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield general.UNWATCHED
        return
    from tqdm import tqdm

    with tqdm(desc="Loading", total=source.size, unit="B", unit_scale=True, delay=1) as bar:
        yield bar.update
