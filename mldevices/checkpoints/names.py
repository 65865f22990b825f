"""Finding a model's names among a checkpoint's."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mldevices.adaptors.walk.paths import Path
from mldevices.errors import quote

_MOST_LISTED = 20


class Names(NamedTuple):
    """What a model takes from a file."""

    # For each name that a file may have: the model's own.
    known: dict[str, str]
    # For each tensor that it needs: the names, any of which will do.
    needed: list[list[str]]


class Match(NamedTuple):
    """One way to read a state dict as a model's."""

    path: Path
    state: Mapping[Any, Any]
    # What the model's names start with, and what stands for that in the file.
    prefixes: tuple[str, str]
    # For each of the model's own names that is found: its key in `state`.
    keys: dict[str, str]
    missing: list[str]


def state_dicts(data: Any) -> Iterator[tuple[Path, Mapping[Any, Any]]]:
    """Yield all that may be a state dict, the outermost first."""
    found: list[tuple[Path, Any]] = [((), data)]
    seen = {id(data)}
    for path, x in found:
        if isinstance(x, Mapping):
            yield path, x
        elif callable(getattr(x, "state_dict", None)):  # A class that the user has allowed.
            yield path, x.state_dict()
        inside = (
            x.items() if isinstance(x, dict) else enumerate(x) if type(x) in (list, tuple) else ()
        )
        for key, child in inside:
            may_hold = isinstance(child, dict | list | tuple) or hasattr(child, "state_dict")
            if may_hold and id(child) not in seen:
                seen.add(id(child))
                found.append(((*path, key), child))


def matches(names: Names, data: Any) -> list[Match]:
    """Return the ways in which `data` has all that is needed; or else the one that is nearest."""
    starts = _common_prefixes(names.needed)
    complete: list[Match] = []
    nearest = Match((), {}, ("", ""), {}, [choices[0] for choices in names.needed])
    for path, state in state_dicts(data):
        keys = {key for key in state if isinstance(key, str)}
        found: list[Match] = []
        for prefixes in _bridges(names.needed, starts, keys):
            match = Match(path, state, prefixes, *_pair(names, prefixes, keys))
            if not match.missing and all(match.keys != other.keys for other in found):
                found.append(match)
                if prefixes == ("", ""):
                    break
            if len(match.missing) < len(nearest.missing) or not nearest.state:
                nearest = match
        complete += found
    return complete or [nearest]


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: i + 1] for i, c in enumerate(name) if c == ".")]


def _common_prefixes(needed: list[list[str]]) -> list[str]:
    """Return the prefixes that most of a model's tensors have, the shortest first."""
    counts = Counter(p for names in needed for p in {p for n in names for p in _prefixes(n)})
    return sorted((p for p, count in counts.items() if 2 * count > len(needed)), key=len)


def _bridges(needed: list[list[str]], starts: list[str], keys: set[str]) -> list[tuple[str, str]]:
    """Return the pairs of prefixes that are worth trying, as a few of the names suggest."""
    if not keys:
        return []
    pairs = {("", ""): None}
    samples = [name for names in needed[:: len(needed) // 4 + 1] for name in names]
    for ours in starts:
        for rest in (name.removeprefix(ours) for name in samples if name.startswith(ours)):
            for key in sorted(key for key in keys if key == rest or key.endswith(f".{rest}")):
                theirs = key.removesuffix(rest)
                # One part of a file may be the whole model, but is not taken for another part.
                if not (ours and theirs) or all(other.startswith(theirs) for other in keys):
                    pairs[ours, theirs] = None
    return list(pairs)


def _pair(
    names: Names, prefixes: tuple[str, str], keys: set[str]
) -> tuple[dict[str, str], list[str]]:
    ours, theirs = prefixes
    wanted = {n: theirs + n.removeprefix(ours) for n in names.known if n.startswith(ours)}
    found = {name: key for name, key in wanted.items() if key in keys}
    missing = [choices[0] for choices in names.needed if found.keys().isdisjoint(choices)]
    return {names.known[name]: key for name, key in found.items()}, missing


def listed(names: Iterable[Any]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(quote(name, 200) for name in names[:_MOST_LISTED]) + more
