"""Changing one key of a config file, atomically, with its comments kept."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from mldevices.devices.config import files, settings
from mldevices.errors import DeviceError, printable, summarize, warn

_LOCK_SECONDS = 10


def store(key: str, value: Any, path: str | None = None) -> Path:
    """Set `key` in the file at `path`, by default the user's; a `value` of None removes it."""
    path = path or files.user_file()
    key = key.strip().lower()
    # A misspelt key can be removed, if the file has it.
    if value is not None or not os.path.isfile(path) or key not in _keys_in(path):
        settings.parse_key(key)
    if value is not None:
        parsed = settings.parse_setting(key, value)[key]
        value = value.strip() if key == "backend" or parsed is None else parsed
    if value is not None or os.path.exists(path):
        try:
            _edit(path, key, value)
        except (OSError, ImportError) as error:
            raise DeviceError(f"{printable(path)} cannot be written: {summarize(error)}") from error
    settings.forget()
    if value is not None:
        _warn_if_overridden(key, path)
    return Path(path)


def _keys_in(path: str) -> list[str]:
    return [key.strip().lower() for key in files.read_settings(path)]


def _warn_if_overridden(key: str, path: str) -> None:
    with contextlib.suppress(DeviceError):  # A broken file is reported when it is used.
        for layer in settings.layers():
            if key in layer.values:
                if layer.source != printable(path):
                    warn(f"{key} is stored, but {layer.name(key)} overrides it here.")
                return


def _edit(path: str, key: str, value: Any) -> None:
    import filelock
    import tomlkit

    target = os.path.realpath(path)  # A link into someone's dotfiles stays a link.
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    with filelock.FileLock(os.path.join(folder, f".{name}.lock"), timeout=_LOCK_SECONDS):
        old = files.read_text(target) if os.path.exists(target) else files.Text("")
        files.parse_toml(path, old.text)
        document: Any = tomlkit.parse(old.text)
        if os.path.basename(path) == files.PYPROJECT:
            table = document["tool"]["mldevices"]
        else:
            table = files.settings_table(document)
        written = next((k for k in table if k.strip().lower() == key), key)
        if value is None:
            table.pop(written, None)
        else:
            table[written] = value
            _check_index_agrees(path, table)
        _replace(target, old.encode(tomlkit.dumps(document)))


def _check_index_agrees(path: str, table: Any) -> None:
    """Refuse to write `backend = "cuda:1"` beside `index = 0`, which could not be read."""
    given = {k.strip().lower(): v for k, v in table.unwrap().items()}
    if ":" in str(given.get("backend")) and "index" in given:
        settings.parse_layer(path, {key: given[key] for key in ("backend", "index")})


def _replace(path: str, data: bytes) -> None:
    # The lock is held, so a fixed name is safe, and a killed writer's draft gets reused.
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.draft")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
