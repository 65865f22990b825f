"""Finding the config files, and reading them however they were saved."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mldevices.errors import DeviceError, printable, quote

MAX_BYTES = 1 << 20
PROJECT_FILE, PYPROJECT = "mldevices.toml", "pyproject.toml"
# Settings get pasted from web pages. The second is how Latin-1's no-break space decodes.
_SPACES = str.maketrans("\xa0\udca0", "  ")


class Text(NamedTuple):
    """A file's text with plain newlines, and what it takes to save the rest as it was."""

    text: str
    encoding: str = "utf-8"
    # The text as it was saved.
    raw: str = ""


def user_file() -> str:
    try:
        import platformdirs
    except ImportError:  # A bare checkout on a GPU host has no dependencies installed.
        home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        return os.path.join(home, "mldevices", "config.toml")
    return os.path.join(platformdirs.user_config_dir("mldevices", appauthor=False), "config.toml")


def read_text(path: str) -> Text:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DeviceError(f"{printable(path)} cannot be read: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise DeviceError(f"{printable(path)} is over 1 MiB, the limit for a config file.")
    encoding = json.detect_encoding(data)
    try:
        raw = data.decode(encoding, "surrogateescape")
    except UnicodeError as error:
        raise DeviceError(f"{printable(path)} is not {encoding}. Save it as UTF-8.") from error
    return Text(re.sub(r"\r\n?", "\n", raw.translate(_SPACES)), encoding, raw)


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
        raise DeviceError(
            f"{printable(path)} is not valid TOML: {printable(str(error)[:200])}, in {quote(line)}."
            ' Write each setting once, as key = "value" with straight quotes.'
        ) from None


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
        if re.search(r"tool\W+mldevices", text):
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
