"""``key=``: one part of a checkpoint."""

from collections.abc import Mapping
from typing import Any

from mldevices.checkpoints.names import renamed
from mldevices.checkpoints.source import Mappings, Parts, Source, refusal
from mldevices.errors import DeviceError, listed, quote


class Selected(Source):
    """What lies under a key, under keys that are joined by dots, or under a prefix of names."""

    def __init__(self, whole: Source, key: str) -> None:
        if not isinstance(key, str):
            raise DeviceError(f'key= takes text, such as "ema" or "state.model", not {quote(key)}.')
        super().__init__(whole.path, whole.size)
        self._whole, self._key, self.is_whole = whole, key, False

    def check(self, data: Any) -> None:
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

    def _select(self, data: Any, key: str) -> Any:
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

    def _lacks(self, names: Any) -> DeviceError:
        there = f"The keys there are {listed(names)}" if names else "What is there has no keys"
        return refusal(self.path, f"has nothing under key={quote(self._key)}. {there}")


def _heads(data: Any) -> list[str]:
    return list(dict.fromkeys(str(name).partition(".")[0] for name in data))
