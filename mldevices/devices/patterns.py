"""The patterns of ``skip=`` and ``dtype=``, which are matched against a leaf's dotted names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate
from typing import Any

from mldevices.devices.dtypes import parse_dtype
from mldevices.errors import DeviceError, quote


class Patterns:
    """`plain` is the list or dict that the user gave, which is also what is stored."""

    def __init__(self, plain: list[str] | dict[str, str | None]) -> None:
        self.plain = plain
        # A pattern that names a layer covers all that is under it.
        self._matchers = {
            pattern: re.compile(f"{translate(pattern)}|{translate(pattern + '.*')}").match
            for pattern in plain
        }

    @property
    def needs_names(self) -> bool:
        return any(pattern != "*" for pattern in self.plain)

    def first_match(self, names: Sequence[str]) -> str | None:
        """A tied leaf has several names, and any of them counts."""
        for pattern, matches in self._matchers.items():
            if pattern == "*" or any(map(matches, names)):
                return pattern
        return None

    def __call__(self, names: Sequence[str], leaf: object) -> str | bool | None:
        pattern = self.first_match(names)
        if isinstance(self.plain, dict):
            return None if pattern is None else self.plain[pattern]
        return pattern is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and repr(self) == repr(other)  # Order counts.

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return repr(self.plain)


def parse_skip(skip: Any) -> Patterns:
    is_list = isinstance(skip, Iterable) and not isinstance(skip, str | Mapping)
    patterns = list(skip) if is_list else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise DeviceError(
            f"skip={quote(skip)} is not a function, a pattern or a list of patterns. Pass one "
            "such as skip='*.inv_freq', or skip=lambda path, leaf: 'ids' in path."
        )
    return Patterns(patterns)


def parse_dtypes(dtypes: Mapping[Any, Any]) -> Patterns:
    plain: dict[str, str | None] = {}
    for pattern, dtype in dtypes.items():
        if not isinstance(pattern, str) or isinstance(dtype, Mapping):
            raise DeviceError(
                f"{quote(pattern)} in dtype= is not a pattern with a dtype. Write each as "
                '"*norm*": "float32". In TOML, a pattern needs its quotes too.'
            )
        is_none = dtype is None or (isinstance(dtype, str) and dtype.strip().lower() == "none")
        plain[pattern] = None if is_none else parse_dtype(dtype)
    return Patterns(plain)


def plain(option: Any) -> Any:
    """Return an option as built-in values."""
    return option.plain if isinstance(option, Patterns) else option
