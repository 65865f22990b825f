"""Changing one key of a config file, atomically, with its comments kept."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mldevices.devices import config
from mldevices.errors import DeviceError, printable, summarize, warn

_LOCK_SECONDS = 10


def store(key: str, value: Any, path: str | None = None) -> Path:
    """Set `key` in the file at `path`, by default the user's; a `value` of None removes it."""
    path = path or config.user_file()
    key = key.strip().lower()
    # A misspelt key can be removed, if the file has it.
    if value is not None or not os.path.isfile(path) or key not in _keys_in(path):
        config.parse_key(key)
    if value is not None:
        parsed = config.parse_setting(key, value)[key]
        value = value.strip() if key == "backend" or parsed is None else parsed
    if value is not None or os.path.exists(path):
        try:
            _edit(path, key, value)
        except (OSError, ImportError) as error:
            raise DeviceError(f"{printable(path)} cannot be written: {summarize(error)}") from error
    config.forget()
    if value is not None:
        _warn_if_overridden(key, path)
    return Path(path)


def _keys_in(path: str) -> list[str]:
    return [key.strip().lower() for key in config.read_settings(path)]


def _warn_if_overridden(key: str, path: str) -> None:
    with contextlib.suppress(DeviceError):  # A broken file is reported when it is used.
        for layer in config.layers():
            if key in layer.values:
                if layer.source != printable(path):
                    warn(f"{key} is stored, but {layer.name(key)} overrides it here.")
                return


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    import filelock

    with filelock.FileLock(path, timeout=_LOCK_SECONDS):
        try:
            yield
        finally:
            # A writer that waits sees that the file is gone. On Windows, filelock removes it.
            with contextlib.suppress(OSError):
                os.remove(path)


def _edit(path: str, key: str, value: Any) -> None:
    import tomlkit

    target = os.path.realpath(path)  # A link into someone's dotfiles stays a link.
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    with _locked(os.path.join(folder, f".{name}.lock")):
        old = config.read_text(target) if os.path.exists(target) else config.Text("")
        config.parse_toml(path, old.text)
        document: Any = tomlkit.parse(old.text)
        before = tomlkit.dumps(document)
        if os.path.basename(path) == config.PYPROJECT:
            table = document["tool"]["mldevices"]
        else:
            table = config.settings_table(document)
        written = next((k for k in table if k.strip().lower() == key), key)
        if value is None:
            table.pop(written, None)
        elif isinstance(value, dict):
            table[written] = tomlkit.inline_table()
            table[written].update({pattern: dtype or "none" for pattern, dtype in value.items()})
        else:
            table[written] = value
            _check_index_agrees(path, table)
        _replace(target, _spliced(old, before, tomlkit.dumps(document)))


def _spliced(old: config.Text, before: str, after: str) -> bytes:
    """Return the file with the change from `before` to `after`, and no other byte changed."""
    start, end = _difference(before, after)
    table = before[before.rfind("\n[", 0, start) + 1 : len(before) - end]
    if before != old.text and old.text.count(table) == 1:  # tomlkit regroups arrays of tables.
        changed = after[len(before) - end - len(table) : len(after) - end]
        after = old.text.replace(table, changed)
    start, end = _difference(old.text, after)
    saved = re.findall(r"(?s)\r\n|.", old.raw)  # One for each character of the text.
    newline = re.search(r"\r\n?|\n", old.raw)
    changed = after[start : len(after) - end].replace("\n", newline[0] if newline else "\n")
    whole = "".join([*saved[:start], changed, *saved[len(saved) - end :]])
    return whole.encode(old.encoding, "surrogateescape")


def _difference(a: str, b: str) -> tuple[int, int]:
    """Return how many characters two texts share at their starts, and then at their ends."""

    def shared(a: str, b: str) -> int:
        return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))

    start = shared(a, b)
    return start, shared(a[start:][::-1], b[start:][::-1])


def _check_index_agrees(path: str, table: Any) -> None:
    """Refuse to write `backend = "cuda:1"` beside `index = 0`, which could not be read."""
    given = {k.strip().lower(): v for k, v in table.unwrap().items()}
    if ":" in str(given.get("backend")) and "index" in given:
        config.parse_layer(path, {key: given[key] for key in ("backend", "index")})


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
