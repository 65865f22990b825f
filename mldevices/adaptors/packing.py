"""Which small arrays share one copy to or from a GPU."""

from __future__ import annotations

import os
from collections.abc import Sequence

SMALL = 256 << 10
PACK = 32 << 20
# Large arrays are staged through two pinned buffers of this size.
STAGE = 16 << 20
_FEWEST = 4


def enabled() -> bool:
    """The packed path is off until it has passed on a real GPU; `make gpu-check` tries both."""
    return os.environ.get("MLDEVICES_PACKED", "").strip() == "1"


def packs(sizes: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """Given each array's bytes, return the indices in each pack, and those that go alone."""
    groups: list[list[int]] = [[]]
    alone, room = [], PACK
    for i, size in enumerate(sizes):
        if not 0 < size <= SMALL:
            alone.append(i)
            continue
        if size > room:
            groups.append([])
            room = PACK
        groups[-1].append(i)
        room -= size
    if len(groups[-1]) < _FEWEST:
        alone += groups.pop()
    return groups, alone
