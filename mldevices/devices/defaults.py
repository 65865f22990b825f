"""The default device of a user, of the process, and of a ``with`` block."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

from mldevices.devices import selection
from mldevices.devices.config.writer import store
from mldevices.devices.options import options_of
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, quote


def _default(source: str, spec: Any, options: Mapping[str, Any]) -> selection.Default:
    # Without `ambient=False`, "auto" would mean the default that it replaces.
    return selection.Default(source, selection.resolve(spec, options, ambient=False), options)


def set_device(spec: Any, **options: Unpack[selection.SpecOptions]) -> Device | None:
    """Make ``spec`` what `gpu_device` gives in this process, and return it. ``None`` undoes it.

    >>> from mldevices import gpu_device
    >>> _ = set_device("cpu")
    >>> gpu_device()
    CPUDevice('cpu')
    >>> set_device(None)
    """
    default = None if spec is None else _default("set_device", spec, options)
    selection.process_default = default
    return default.device if default else None


@contextmanager
def use_device(spec: Any, **options: Unpack[selection.SpecOptions]) -> Iterator[Device]:
    """Make ``spec`` what `gpu_device` gives inside a block, in this thread or task alone.

    >>> from mldevices import gpu_device
    >>> with use_device("cpu", dtype="float16"):
    ...     gpu_device()
    CPUDevice('cpu', dtype='float16')
    """
    default = _default("use_device", spec, options)
    token = selection.block_default.set(default)
    try:
        yield default.device
    finally:
        selection.block_default.reset(token)


def set_gpu_backend(name: str | Device | None) -> Path:
    """Store the preferred backend in the user's config file, and return the file's path.

    ``name`` is any spec, and ``None`` removes the preference. It applies at once, in this
    process and in later ones, unless the environment or a project's file names a backend.
    """
    if not isinstance(name, Device):
        return store("backend", name)
    # `library` doesn't count, since we often set it ourselves.
    lost = [option for option in options_of(name.adaptor) if option != "library"]
    if lost:
        raise DeviceError(
            f"set_gpu_backend stores only a place, so {quote(name)} would lose {', '.join(lost)}. "
            f"Pass {name._spec!r}, and store options with `mldevices config set`."
        )
    return store("backend", name._spec)
