"""The errors and warnings of the whole package, and how values are written in messages."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence

# One long cell doesn't widen every row.
_MAX_WIDTH = 72


def format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_WIDTH) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_bytes(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024 or unit == "TiB":
            break
    return f"{count:.1f} {unit}"


PACKAGE = os.path.dirname(__file__) + os.sep


class DeviceError(Exception):
    """The base of every error that mldevices raises.

    >>> from mldevices import DeviceError, as_device
    >>> try:
    ...     as_device("cdua")
    ... except DeviceError as error:
    ...     "Did you mean 'cuda'?" in str(error)
    True
    """


class MixedDevicesError(DeviceError):
    """The arrays of one structure are on different devices."""


class LeafError(DeviceError):
    """A fault in a leaf, worded to follow its path, which the code that finds it doesn't know."""


class DeviceWarning(UserWarning):
    """The base of every warning that mldevices gives."""


def at(path: str, error: BaseException) -> DeviceError:
    """Return `error` as the user should see it, with the path in front."""
    joint = " " if isinstance(error, LeafError) else ": "
    return caused(f"{path}{joint}{error}", error.__cause__)


def caused(message: str, cause: BaseException | None) -> DeviceError:
    error = DeviceError(message)
    error.__cause__ = cause
    return error


def warn(message: str) -> None:
    """Give a `DeviceWarning` that points at the caller's line, however deep we are."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DeviceWarning, stacklevel=level)


def printable(text: str) -> str:
    """Escape control codes, so that users' text can't drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quote(value: object, limit: int = 80) -> str:
    """Return a short, printable ``repr`` of a user's value."""
    try:
        text = repr(value)
    except Exception:
        text = f"<{type(value).__name__}>"
    return printable(text if len(text) <= limit else text[: limit - 3] + "...")


def listed(names: Iterable[object], most: int = 20) -> str:
    """Return the first of some names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(quote(name, 200) for name in names[:most]) + more


def summarize(error: BaseException, limit: int = 300) -> str:
    """Return a library's error on one line."""
    text = " ".join(str(error).split())[:limit]
    return printable(f"{type(error).__name__}: {text}".rstrip(": "))


def unknown(what: str, value: object, choices: Iterable[str]) -> DeviceError:
    """Return the error for a name that is not among ``choices``, with the nearest one."""
    import difflib

    choices = list(choices)
    typed = value[:40].strip().lower() if isinstance(value, str) else ""
    near = difflib.get_close_matches(typed, choices, n=1, cutoff=0.5)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return DeviceError(f"Unknown {what} {quote(value)}.{hint} Choose from: {', '.join(choices)}.")
