"""Staging: two host buffers take turns, so that the host works on one while the other travels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_ALIGNMENT = 256


@dataclass
class _Buffer:
    memory: Any
    used: int = 0
    # Waits for the copies that use the memory, once it is full.
    wait: Callable[[], Any] | None = None
    # What the host does with the memory after those copies.
    readers: list[Callable[[], Any]] = field(default_factory=list)

    def empty(self) -> None:
        for read in self.readers:
            read()
        self.used, self.wait, self.readers = 0, None, []


class Ring:
    """Hands out pieces of two buffers of `size` bytes, which are made when first needed.

    `allocate(size)` gives an array of bytes. `mark()` gives a function that waits for all the
    copies that were started before it.
    """

    def __init__(
        self, size: int, allocate: Callable[[int], Any], mark: Callable[[], Callable[[], Any]]
    ) -> None:
        self._size, self._allocate, self._mark = size, allocate, mark
        # The last is the one in use.
        self._buffers: list[_Buffer] = []

    def take(self, shape: tuple[int, ...], dtype: Any) -> Any:
        """Return a contiguous array. Start its copy before taking the next."""
        size = math.prod(shape) * dtype.itemsize
        if not self._buffers or self._buffers[-1].used + size > self._size:
            self._turn()
        buffer = self._buffers[-1]
        start = buffer.used
        buffer.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return buffer.memory[start : start + size].view(dtype).reshape(shape)

    def _turn(self) -> None:
        if self._buffers:
            self._buffers[-1].wait = self._mark()
        if len(self._buffers) < 2:
            self._buffers.append(_Buffer(self._allocate(self._size)))
            return
        older = self._buffers[0]
        assert older.wait is not None
        older.wait()
        older.empty()
        self._buffers.reverse()

    def then(self, read: Callable[[], Any]) -> None:
        """Call `read` once the copy into the last piece has ended."""
        self._buffers[-1].readers.append(read)

    def close(self) -> None:
        """Call the remaining readers, and free the buffers. All copies must have ended."""
        while self._buffers:
            self._buffers.pop(0).empty()
