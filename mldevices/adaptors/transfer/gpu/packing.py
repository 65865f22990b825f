"""Which small arrays share one copy to or from a GPU."""

import os
from collections import defaultdict
from collections.abc import Sequence

SMALL = 256 << 10
PACK = 4 << 20
FEWEST = 16


def enabled(default: bool) -> bool:
    return {"0": False, "1": True}.get(os.environ.get("MLDEVICES_PACKED", "").strip(), default)


def packs(
    shapes: Sequence[tuple[int, ...]], sizes: Sequence[int]
) -> tuple[list[list[int]], list[int]]:
    """Given each array's shape and bytes, return the indices in each pack, and those left alone.

    The arrays of a pack differ only in their first axis, so that one call can join or split
    them. A size of 0 keeps an array out.
    """
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    alone: list[int] = []
    for i, (shape, size) in enumerate(zip(shapes, sizes)):
        (alike[shape] if shape and 0 < size <= SMALL else alone).append(i)
    joinable: dict[tuple[int, ...], list[list[int]]] = defaultdict(list)
    for shape, members in alike.items():
        joinable[shape[1:]].append(members)
    groups: list[list[int]] = []
    for kinds in joinable.values():
        room = 0
        for members in kinds:
            size = sizes[members[0]]
            while members:
                if size > room:
                    groups.append([])
                    room = PACK
                taken, members = members[: room // size], members[room // size :]
                groups[-1] += taken
                room -= size * len(taken)
    alone += [i for group in groups if len(group) < FEWEST for i in group]
    return [group for group in groups if len(group) >= FEWEST], alone
