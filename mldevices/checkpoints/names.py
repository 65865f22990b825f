"""Finding one part of a checkpoint: by a model's names, or by ``key=``."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mldevices.adaptors.walk.kinds import Path
from mldevices.checkpoints.source import Mappings, Parts, Source, refusal
from mldevices.errors import DeviceError, listed, quote

# The child under which `torch.compile` keeps the module that it wraps.
COMPILED = "_orig_mod"


# A state dict. Its keys are text, but a checkpoint's other dicts may have keys of any type.
State = Mapping[Any, object]


class Match(NamedTuple):
    """One way to read a state dict as a model's."""

    path: Path
    state: State
    # What the model's names start with, and what stands for that in the file.
    prefixes: tuple[str, str]
    # For each of the model's names that is found: its key in `state`.
    keys: dict[str, str]
    # How many of the model's tensors it has under no name.
    missing: int

    def key(self) -> str:
        """Return the `key=` that selects it."""
        return ".".join([*map(str, self.path), *filter(None, [self.prefixes[1][:-1]])])

    def outside(self) -> list[object]:
        return [k for k in self.state if not _plain(str(k)).startswith(self.prefixes[1])]

    def renamed(self, names: Iterable[str]) -> dict[object, object]:
        """Return what lies under its prefix, as a model with these names would have saved it."""
        ours, theirs = self.prefixes
        # A compiled module and its wrapper have one plain prefix. The module's is later, and wins.
        homes = {_plain(prefix): prefix for name in names for prefix in _prefixes(name)}

        def rename(key: str) -> str | None:
            if not _plain(key).startswith(theirs):
                return None
            name = ours + _plain(key).removeprefix(theirs)
            home = next((p for p in reversed(_prefixes(name)) if p in homes), "")
            return homes.get(home, "") + name.removeprefix(home)

        return renamed(self.state, rename)


def renamed(state: State, rename: Callable[[str], str | None]) -> dict[object, object]:
    """Return a state dict under other names, less those that get None, with torch's metadata."""
    names = {key: rename(key) if isinstance(key, str) else key for key in state}
    result = OrderedDict((new, state[key]) for key, new in names.items() if new is not None)
    metadata = getattr(state, "_metadata", None)
    if isinstance(metadata, Mapping):
        paths = ((rename(path and f"{path}."), notes) for path, notes in metadata.items())
        vars(result)["_metadata"] = {path[:-1]: notes for path, notes in paths if path is not None}
    return result


def _plain(name: str) -> str:
    return ".".join(p for p in name.split(".") if p != COMPILED) if COMPILED in name else name


def state_dicts(data: object) -> Iterator[tuple[Path, State]]:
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


def nearest(needed: list[list[str]], data: object) -> list[Match]:
    """Return the matches in `data` that lack the fewest tensors.

    `needed` has a list of names for each tensor, any one of which will do.
    """
    names = {_plain(name): name for choices in needed for name in choices}
    needed = [list(map(_plain, choices)) for choices in needed]
    starts = _common_prefixes(needed)
    found: list[Match] = []
    for path, state in state_dicts(data):
        keys = {_plain(key): key for key in state if isinstance(key, str)}
        here: list[Match] = []
        for ours, theirs in _bridges(needed, starts, keys):
            wanted = {n: theirs + n.removeprefix(ours) for n in names if n.startswith(ours)}
            given = {name: keys[key] for name, key in wanted.items() if key in keys}
            missing = sum(given.keys().isdisjoint(choices) for choices in needed)
            given = {names[name]: key for name, key in given.items()}
            if all(given != other.keys for other in here):
                here.append(Match(path, state, (ours, theirs), given, missing))
            if not missing and not ours and not theirs:
                break
        found += here
    least = min((match.missing for match in found), default=0)
    found = [match for match in found if match.missing == least]
    return found or [Match((), {}, ("", ""), {}, len(needed))]


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: i + 1] for i, c in enumerate(name) if c == ".")]


def _common_prefixes(needed: list[list[str]]) -> list[str]:
    """Return the prefixes that most of a model's tensors have, the shortest first."""
    counts = Counter(p for names in needed for p in {p for n in names[:2] for p in _prefixes(n)})
    return sorted((p for p, count in counts.items() if 2 * count > len(needed)), key=len)


def _bridges(
    needed: list[list[str]], starts: list[str], keys: Mapping[str, str]
) -> list[tuple[str, str]]:
    """Return the pairs of prefixes that are worth trying, as a few of the names suggest."""
    if not keys:
        return []
    pairs = {("", ""): None}
    samples = [name for names in needed[:: len(needed) // 8 + 1] for name in names[:2]]
    for ours in starts:
        for rest in (name.removeprefix(ours) for name in samples if name.startswith(ours)):
            end = f".{rest}"
            for key in sorted(key for key in keys if key == rest or key.endswith(end)):
                theirs = key.removesuffix(rest)
                # One part of a file may be the whole model, but is not taken for another part.
                if not (ours and theirs) or all(other.startswith(theirs) for other in keys):
                    pairs[ours, theirs] = None
    return list(pairs)


class Selected(Source):
    """What lies under a key, under keys that are joined by dots, or under a prefix of names."""

    def __init__(self, whole: Source, key: str) -> None:
        if not isinstance(key, str):
            raise DeviceError(f'key= takes text, such as "ema" or "state.model", not {quote(key)}.')
        super().__init__(whole.path, whole.size)
        self._whole, self._key, self.is_whole = whole, key, False

    def check(self, data: object) -> None:
        self._whole.check(data)

    def parts(self, mappings: Mappings) -> Parts:
        prefix, names, found = f"{self._key}.", {}, False
        for part in self._whole.parts(mappings):
            if not part.is_piece:
                part = part._replace(data=self._select(part.data, self._key))
                yield part
                return
            names.update(dict.fromkeys(_heads(part.data)))
            data = {str(name): x for name, x in part.data.items()}
            if self._key in data:
                yield part._replace(data=data[self._key], is_piece=False)
                return
            data = {n.removeprefix(prefix): x for n, x in data.items() if n.startswith(prefix)}
            found = found or bool(data)
            yield part._replace(data=data)
            del part, data
        if not found:
            raise self._lacks(names)

    def _select(self, data: object, key: str) -> object:
        items = data if isinstance(data, Mapping) else {}
        items = dict(enumerate(data)) if isinstance(data, list | tuple) else items
        inside = {str(name): x for name, x in items.items()}
        if key in inside:
            return inside[key]
        prefix = f"{key}."
        if any(name.startswith(prefix) for name in inside):
            return renamed(items, lambda n: n[len(prefix) :] if n.startswith(prefix) else None)
        for name in sorted(inside, key=len, reverse=True):
            if key.startswith(f"{name}."):
                return self._select(inside[name], key[len(name) + 1 :])
        if not items:
            self.check(data)
        raise self._lacks(_heads(items))

    def _lacks(self, names: Collection[str]) -> DeviceError:
        there = f"The keys there are {listed(names)}" if names else "What is there has no keys"
        return refusal(self.path, f"has nothing under key={quote(self._key)}. {there}")


def _heads(data: Iterable[object]) -> list[str]:
    return list(dict.fromkeys(str(name).partition(".")[0] for name in data))
