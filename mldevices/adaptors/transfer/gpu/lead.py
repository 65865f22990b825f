"""How far the host has run ahead of a GPU, and the memory that this ties up."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

# Memory that was filled ahead of the GPU's work can't be used again until that work is done, so a
# loop that never waits would fill the GPU. It may be this many bytes, or this many moves, ahead.
AHEAD = 64 << 20
_MOVES = 2

IsDone = Callable[[Any], bool]


class Lead:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Events on the caller's stream, each with the bytes sent since the one before.
        self._marks: deque[tuple[Any, int]] = deque()
        self._bytes = self._unmarked = 0
        # Host memory that copies still read, each with the event that follows them.
        self.kept: deque[tuple[Any, object]] = deque()

    def add(self, size: int, record: Callable[[], Any]) -> None:
        with self._lock:
            self._unmarked += size
            if self._unmarked >= AHEAD // 16:  # An event costs as much as a small copy.
                self._marks.append((record(), self._unmarked))
                self._bytes, self._unmarked = self._bytes + self._unmarked, 0

    def is_full(self, is_done: IsDone) -> bool:
        with self._lock:
            while self._bytes > AHEAD and len(self._marks) > _MOVES:
                event, size = self._marks[0]
                if not is_done(event):
                    return True
                del self._marks[0]
                self._bytes -= size
            return False

    def wait_for_room(self, is_done: IsDone) -> None:
        """Wait for the oldest work only, so that the GPU always has more to do."""
        with self._lock:
            while self.is_full(is_done):
                self._marks[0][0].synchronize()

    def release(self, is_done: IsDone) -> None:
        """Drop the host memory whose copies have ended."""
        with self._lock:
            while self.kept and is_done(self.kept[0][0]):
                self.kept.popleft()


# By the class of link, which stands for a library, and the GPU.
leads: dict[tuple[type, int], Lead] = defaultdict(Lead)
