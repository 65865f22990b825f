"""Settings: reading them from the environment and the config files, and storing one."""

import contextlib
import io
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mldevices.devices import patterns
from mldevices.devices.dtypes import parse_dtype
from mldevices.devices.options import parse_library
from mldevices.devices.places import parse_index
from mldevices.devices.specs import ANY_INDEX, FREE, parse_spec
from mldevices.errors import DeviceError, printable, quote, summarize, unknown, warn

T = TypeVar("T")
MAX_BYTES = 1 << 20
PROJECT_FILE, PYPROJECT = "mldevices.toml", "pyproject.toml"
# A byte that is not UTF-8, as in a comment that was saved as Latin-1, passes through unchanged.
_OTHER_BYTES = "surrogateescape"


class Text(NamedTuple):
    """A file's text with plain newlines, and the line ending that it was saved with."""

    text: str = ""
    newline: str = "\n"


def user_file() -> str:
    try:
        import platformdirs
    except ImportError as error:
        raise DeviceError(
            "mldevices needs platformdirs to find its config file: pip install platformdirs"
        ) from error
    return os.path.join(platformdirs.user_config_dir("mldevices", appauthor=False), "config.toml")


def _in_turn(use: Callable[[], T]) -> T:
    """On Windows, one process can't replace a file while another reads it, nor the reverse."""
    for _ in range(200 if os.name == "nt" else 0):
        with contextlib.suppress(PermissionError):
            return use()
        time.sleep(0.01)
    return use()


def read_text(path: str) -> Text:
    try:
        with _in_turn(lambda: open(path, "rb")) as raw:
            encoding = json.detect_encoding(raw.peek(4))  # Stored files may be in UTF-16.
            file = io.TextIOWrapper(raw, encoding, _OTHER_BYTES)
            text, newlines = file.read(MAX_BYTES + 1), file.newlines
    except UnicodeError as error:
        raise DeviceError(
            f"{printable(path)} is not whole {encoding}. Save it as UTF-8."
        ) from error
    except OSError as error:
        raise DeviceError(f"{printable(path)} cannot be read: {error.strerror}.") from error
    if len(text) > MAX_BYTES:
        raise DeviceError(f"{printable(path)} is over 1 MiB, the limit for a config file.")
    return Text(text, newlines) if isinstance(newlines, str) else Text(text)


def parse_toml(path: str, text: str) -> dict[str, Any]:
    import tomllib

    try:
        # tomllib takes time and memory in the square of a key's dots.
        if re.search(r"""(?m)^[ \t\[]*+(?:[\w"' \t-]++\.){100}""", text):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise DeviceError(f"{printable(path)} is nested too deeply for a config file.") from None
    except ValueError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().split("\n")[-1]
        raise DeviceError(f"{printable(path)} {_fault(text, line, error)}") from None


def _fault(text: str, line: str, error: ValueError) -> str:
    """Say why a text is not TOML. An editor shows no sign of the first two causes."""
    if "\N{NO-BREAK SPACE}" in line:
        cause, fix = "has a no-break space", "Replace it with a plain space."
    elif re.search("[\udc80-\udcff]", line):
        cause, fix = "has a byte of another encoding, such as Latin-1", "Retype the line as UTF-8."
    else:
        cause = "is not valid TOML"
        fix = 'Write each setting once, as key = "value" with straight quotes.'
    return f"{cause}: {printable(str(error)[:200])}, in {quote(line)}. {fix}"


def settings_table(document: Any) -> Any:
    """Return the table of settings. People also head it as they would in pyproject.toml."""
    for header in ("tool", "mldevices"):
        if list(document) == [header] and isinstance(document[header], dict):
            document = document[header]
    return document


def _read_pyproject(path: str) -> dict[str, Any] | None:
    text = read_text(path).text
    try:
        tool = parse_toml(path, text).get("tool")
    except DeviceError:
        if re.search(r"tool\W+mldevices", text.replace("\0", "")):  # UTF-16 pads with zeros.
            raise
        return None  # Another tool's broken file is not ours to report.
    table = tool.get("mldevices") if isinstance(tool, dict) else None
    if table is not None and not isinstance(table, dict):
        raise DeviceError(f"{printable(path)}: write the settings under [tool.mldevices].")
    return table


def find_project(folder: str) -> str | None:
    """Return the nearest project file at or above `folder`."""
    while folder:
        path = os.path.join(folder, PROJECT_FILE)
        if os.path.isfile(path):
            return path
        path = os.path.join(folder, PYPROJECT)
        if os.path.isfile(path) and _read_pyproject(path) is not None:
            return path
        parent = os.path.dirname(folder)
        folder = "" if parent == folder else parent
    return None


def read_settings(path: str) -> dict[str, Any]:
    if os.path.basename(path) == PYPROJECT:
        return _read_pyproject(path) or {}
    table: dict[str, Any] = settings_table(parse_toml(path, read_text(path).text))
    return table


def read_all(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path and table of the nearest project file, then of the user's file."""
    for path in (find_project(folder), user_file()):
        if path and os.path.isfile(path):
            yield path, read_settings(path)


ENVIRONMENT = "the environment"
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def _parse_flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise unknown("value", text, _FLAGS)
    return _FLAGS[text.lower()]


_PARSERS: dict[str, Callable[[str], Any]] = {
    "backend": parse_spec,
    "index": lambda text: "free" if text.lower() == "free" else parse_index(text),
    "dtype": lambda text: None if text.lower() == "none" else parse_dtype(text),
    "library": lambda text: None if text.lower() == "none" else parse_library(text),
    "skip": lambda text: [text],
    "non_blocking": _parse_flag,
    "force": _parse_flag,
    "quiet": _parse_flag,
}
# In a variable or a command, these are written as in TOML.
_PATTERNS: dict[str, tuple[type, Callable[[Any], patterns.Patterns]]] = {
    "dtype": (dict, patterns.parse_dtypes),
    "skip": (list, patterns.parse_skip),
}
KEYS = tuple(_PARSERS)
_VARIABLES = {key: f"MLDEVICES_{key.upper()}" for key in KEYS}


class Layer(NamedTuple):
    """The checked settings of one source."""

    source: str
    values: dict[str, Any]

    def name(self, key: str) -> str:
        """Return what a user would call the setting `key` of this source."""
        if self.source == ENVIRONMENT:
            return _VARIABLES[key]
        return f"{key} in {self.source}" if self.source.endswith(".toml") else self.source


def parse_key(key: str) -> str:
    if key.strip().lower() not in KEYS:
        raise unknown("key", key, KEYS)
    return key.strip().lower()


def parse_setting(key: str, value: object) -> dict[str, Any]:
    """Return the settings that one key gives: a backend such as "cuda:1" gives an index too."""
    if key in _PATTERNS and isinstance(value, str) and re.match(r"""\s*({|\[\s*["'\]])""", value):
        value = parse_toml("The value", f"value = {value}")["value"]
    if key in _PATTERNS and isinstance(value, _PATTERNS[key][0]):
        return {key: _PATTERNS[key][1](value).plain}
    if key == "skip" and not isinstance(value, str):
        raise DeviceError(f"{quote(value)} is not a pattern or a list of patterns.")
    if not isinstance(value, str | int):
        raise DeviceError(f"{quote(value)} is not text, a whole number, true or false.")
    parsed = _PARSERS[key](value.strip() if isinstance(value, str) else quote(value))
    if key == "backend" and parsed.index != ANY_INDEX:
        return {key: parsed, "index": "free" if parsed.index == FREE else parsed.index}
    return {key: parsed}


def parse_layer(source: str, table: Mapping[str, object]) -> Layer:
    layer = Layer(printable(source), {})
    for written, value in table.items():
        where = layer.source
        try:
            key = parse_key(written)
            where = layer.name(key)
            if isinstance(value, str) and not value.strip():
                continue
            for name, setting in parse_setting(key, value).items():
                if layer.values.setdefault(name, setting) != setting:
                    raise DeviceError(f"{name} is given twice, with different values. Keep one.")
        except DeviceError as error:
            raise DeviceError(f"{where}: {error}") from None
    return layer


_WATCHED = (*_VARIABLES.values(), "XDG_CONFIG_HOME", "HOME")
_edition = 0


def fingerprint() -> tuple[object, ...]:
    """Return a value that changes with the working directory, the variables, and `forget`."""
    try:
        folder = os.getcwdb()
    except OSError:
        folder = b""
    return (folder, _edition, *map(os.environ.get, _WATCHED))


@lru_cache(maxsize=1)
def _file_layers(folder: bytes, *rest_of_fingerprint: object) -> list[Layer]:
    return list(starmap(parse_layer, read_all(os.fsdecode(folder))))


def layers() -> list[Layer]:
    """Return the environment, the project's file and the user's file, strongest first."""
    variables = {key: os.environ.get(name, "") for key, name in _VARIABLES.items()}
    return [parse_layer(ENVIRONMENT, variables), *_file_layers(*fingerprint())]


def forget() -> None:
    global _edition
    _edition += 1


# Changing one key.

_LOCK_SECONDS = 10


def store(key: str, value: Any, path: str | None = None) -> Path:
    """Set `key` in the file at `path`, by default the user's; a `value` of None removes it.

    The write is atomic, and keeps the file's comments and other keys.
    """
    path = path or user_file()
    key = key.strip().lower()
    # A misspelt key can be removed, if the file has it.
    if value is not None or not os.path.isfile(path) or key not in _keys_in(path):
        parse_key(key)
    if value is not None:
        parsed = parse_setting(key, value)[key]
        value = value.strip() if key == "backend" or parsed is None else parsed
    if value is not None or os.path.exists(path):
        try:
            _edit(path, key, value)
        except (OSError, ImportError) as error:
            raise DeviceError(f"{printable(path)} cannot be written: {summarize(error)}") from error
    forget()
    if value is not None:
        _warn_if_overridden(key, path)
    return Path(path)


def _keys_in(path: str) -> list[str]:
    return [key.strip().lower() for key in read_settings(path)]


def _warn_if_overridden(key: str, path: str) -> None:
    with contextlib.suppress(DeviceError):  # A broken file is reported when it is used.
        for layer in layers():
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
        old = read_text(target) if os.path.exists(target) else Text()
        parse_toml(path, old.text)
        document: Any = tomlkit.parse(old.text)
        if os.path.basename(path) == PYPROJECT:
            table = document["tool"]["mldevices"]
        else:
            table = settings_table(document)
        written = next((k for k in table if k.strip().lower() == key), key)
        if value is None:
            table.pop(written, None)
        elif isinstance(value, dict):
            table[written] = tomlkit.inline_table()
            table[written].update({pattern: dtype or "none" for pattern, dtype in value.items()})
        else:
            table[written] = value
            _check_index_agrees(path, table)
        _replace(target, old._replace(text=tomlkit.dumps(document)))


def _check_index_agrees(path: str, table: Any) -> None:
    """Refuse to write `backend = "cuda:1"` beside `index = 0`, which could not be read."""
    given = {k.strip().lower(): v for k, v in table.unwrap().items()}
    if ":" in str(given.get("backend")) and "index" in given:
        parse_layer(path, {key: given[key] for key in ("backend", "index")})


def _replace(path: str, new: Text) -> None:
    # The lock is held, so a fixed name is safe, and a killed writer's draft gets reused.
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.draft")
    try:
        with open(draft, "w", encoding="utf-8", errors=_OTHER_BYTES, newline=new.newline) as file:
            file.write(new.text)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            shutil.copymode(path, draft)
        _in_turn(lambda: os.replace(draft, path))
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
