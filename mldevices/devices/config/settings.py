"""The checked settings of each source."""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import starmap
from typing import Any, NamedTuple

from mldevices.devices import patterns
from mldevices.devices.config import files
from mldevices.devices.dtypes import parse_dtype
from mldevices.devices.hardware.specs import ANY_INDEX, FREE, parse_index, parse_spec
from mldevices.devices.options import parse_library
from mldevices.errors import DeviceError, printable, quote, unknown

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


def parse_setting(key: str, value: Any) -> dict[str, Any]:
    """Return the settings that one key gives: a backend such as "cuda:1" gives an index too."""
    if key in _PATTERNS and isinstance(value, str) and re.match(r"""\s*({|\[\s*["'\]])""", value):
        value = files.parse_toml("The value", f"value = {value}")["value"]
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


def parse_layer(source: str, table: Mapping[str, Any]) -> Layer:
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


def fingerprint() -> tuple[Any, ...]:
    """Return a value that changes with the working directory, the variables, and `forget`."""
    try:
        folder = os.getcwdb()
    except OSError:
        folder = b""
    return (folder, _edition, *map(os.environ.get, _WATCHED))


@lru_cache(maxsize=1)
def _file_layers(folder: bytes, *rest_of_fingerprint: Any) -> list[Layer]:
    return list(starmap(parse_layer, files.read_all(os.fsdecode(folder))))


def layers() -> list[Layer]:
    """Return the environment, the project's file and the user's file, strongest first."""
    variables = {key: os.environ.get(name, "") for key, name in _VARIABLES.items()}
    return [parse_layer(ENVIRONMENT, variables), *_file_layers(*fingerprint())]


def forget() -> None:
    global _edition
    _edition += 1
