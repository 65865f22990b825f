"""Undoing a big model's move, which frees the old tensors as it goes.

They are made again from the new ones. After a narrowing cast they can't be.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from mldevices import interrupts
from mldevices.adaptors.plan import NOTHING_MOVED
from mldevices.adaptors.transfer.mover import Reversible
from mldevices.errors import DeviceError
from mldevices.interrupts import clear_frames


class Irreversible(ExitStack):
    """What a move has changed for good. It holds Ctrl-C back, and adds to the move's error."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self._holding = False

    def hold_interrupts(self) -> None:
        """From here to the end of the move, Ctrl-C waits: stopping would leave half a model."""
        if not self._holding:
            self._holding = True
            self.enter_context(interrupts.held())

    def __exit__(self, cls: Any, error: BaseException | None, trace: TracebackType | None) -> Any:
        if error and self.names:
            note = (
                f"These {len(self.names)} tensors had changed and can't be put back; all others "
                f"are as they were, and the same move again finishes it: {', '.join(self.names)}."
            )
            if isinstance(error, DeviceError):
                error.args = (f"{str(error).replace(NOTHING_MOVED, '')} {note}",)
            else:
                error.add_note(note)
        return super().__exit__(cls, error, trace)


class Freed:
    """Arrays that are about to be freed. It keeps none of them alive."""

    def __init__(
        self,
        mover: Reversible,
        arrays: list[Any],
        lossless: bool,
        names: Callable[[], list[str]],
        irreversible: Irreversible,
    ) -> None:
        self._remake = mover.make_undo(arrays) if lossless else None
        self._names, self._irreversible = names, irreversible

    def recover(self, results: list[Any]) -> list[Any] | None:
        """Return the arrays as they were, or None once the move's error has their names."""
        if self._remake:
            try:
                return self._remake(results)
            except Exception as error:  # There is no room for them, say.
                clear_frames(error)
        self._irreversible.names[:0] = self._names()
        return None
