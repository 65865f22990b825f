"""Whether a loader starts afresh in each loop, so that batches fetched ahead of the last can go."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from mldevices.adaptors.arrays import dense_parts
from mldevices.adaptors.transfer import host
from mldevices.adaptors.walk.graph import Graph
from mldevices.adaptors.walk.kinds import ATOMS
from mldevices.catalog import PACKAGES
from mldevices.errors import DeviceError, quote
from mldevices.loaders import positions

# The modules whose loaders are known to start afresh in each loop.
_RESTARTING = {module for package in PACKAGES for module in package.loaders}


def may_go_on(loader: Any) -> bool:
    """Return False if no loop over `loader` could give what the one before had fetched ahead."""
    if isinstance(loader, Sequence):
        return False
    if any(cls.__module__ in _RESTARTING for cls in type(loader).__mro__):
        return False
    return not getattr(loader, "num_workers", 0)  # Workers drop what they have fetched, too.


class Beginning:
    """How one loop began. `count_left` gives the batches that the `earlier` never handed out."""

    def __init__(
        self, loader: Any, earlier: "Beginning | None", count_left: Callable[[], int]
    ) -> None:
        self._earlier, self._count_left = earlier, count_left
        self._before = positions.marks_of(loader)
        self._digest: bytes | None = None
        self._after: positions.Marks | None = None

    def forget_earlier(self) -> None:
        self._earlier, self._count_left = None, int

    def note_first(self, loader: Any, batch: Any) -> None:
        """Raise if the loader may have gone on from where the loop before left it."""
        self._digest, self._after = _digest_of(batch), positions.marks_of(loader)
        earlier, count = self._earlier, self._count_left()
        self.forget_earlier()  # Or each loop would keep all before it.
        if not (earlier and earlier._after and count):
            return
        if self._digest is not None and self._digest == earlier._digest:
            return
        went_on = positions.went_on(earlier._after, self._before, self._after)
        if went_on or not _has_length(loader):
            raise DeviceError(
                f"The last loop over {quote(loader)} left {count} prefetched batches, and this one "
                "doesn't begin as that did, so they may be lost. If it goes on where it stopped, "
                "give DeviceIterator iter(loader), or prefetch=0. If it starts afresh, call "
                "close() on the DeviceIterator between loops."
            )


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _digest_of(batch: Any) -> bytes | None:
    graph, digest = Graph([batch]), hashlib.blake2b()
    for branch in graph.branches:
        digest.update(ascii([x for x in branch.parts.children if type(x) in ATOMS]).encode())
    try:
        for visit in graph.leaves:
            for mover, array in dense_parts(visit.kind, visit.obj):
                digest.update(host.as_bytes(mover.export([array], leaving=False)[0]))
    except Exception:  # It can't be read on the host, so it shows nothing.
        return None
    return digest.digest()
