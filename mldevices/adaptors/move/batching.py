"""Doing a large move a little at a time, for a big model and for a checkpoint."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


def batched(
    items: Iterable[T], size_of: Callable[[T], int], limit: int
) -> Iterator[tuple[list[T], int]]:
    """Yield each batch, with its bytes, as soon as it reaches `limit`. No item is read ahead."""
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        del item  # Only the batch may keep it, while the next one is read.
        if total >= limit:
            yield batch, total
            batch, total = [], 0
    if batch:
        yield batch, total


def sharing_groups(memories: Mapping[T, Iterable[Hashable]]) -> list[list[T]]:
    """Group the items that use the same memory, directly or through others. Keep their order."""
    roots: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while key in roots:
            roots[key] = roots.get(roots[key], roots[key])
            key = roots[key]
        return key

    for item, used in memories.items():
        for memory in used:
            if root(memory) != root(item):
                roots[root(memory)] = root(item)
    groups: dict[Hashable, list[T]] = {}
    for item in memories:
        groups.setdefault(root(item), []).append(item)
    return list(groups.values())
