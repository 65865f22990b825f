"""A checkpoint in several files, with an index in JSON."""

import ntpath
import os
from collections.abc import Callable
from typing import Any

from mldevices.checkpoints.source import Mappings, Parts, Source, refusal
from mldevices.errors import quote


class Shards(Source):
    def __init__(self, path: str, index: Any, recognise: Callable[[str], Source]) -> None:
        homes = index.get("weight_map") if isinstance(index, dict) else None
        if not isinstance(homes, dict) or not all(isinstance(v, str) for v in homes.values()):
            raise refusal(path, "is not an index of shards, as it has no weight_map of file names")
        names = list(dict.fromkeys(homes.values()))
        for name in filter(_is_outside, names):
            raise refusal(path, f"names {quote(name)}, which is outside its folder")
        folder = os.path.dirname(path)
        self._shards = {name: recognise(os.path.join(folder, name)) for name in names}
        self._homes: dict[str, str] = homes
        super().__init__(path, sum(shard.size for shard in self._shards.values()))

    def parts(self, mappings: Mappings) -> Parts:
        homes, missing = self._homes, set(self._homes)
        for file, shard in self._shards.items():
            for part in shard.parts(mappings):
                if not isinstance(part.data, dict):
                    raise refusal(self.path, "names a shard that is not a dict of arrays")
                data = {k: x for k, x in part.data.items() if homes.get(k, file) == file}
                missing.difference_update(data)
                yield part._replace(data=data, is_piece=True)
                del part, data
        if missing:
            name = min(missing)
            problem = f"lists {quote(name)}, which no shard holds that the index names for it"
            raise refusal(self.path, problem)

    def check(self, data: Any) -> None:
        for shard in self._shards.values():
            shard.check(data)


def _is_outside(name: str) -> bool:
    """Go by Windows' rules everywhere, since those take in the others'."""
    path = ntpath.normpath(name)
    return bool(ntpath.splitdrive(path)[0]) or path.partition("\\")[0] in ("", "..")
