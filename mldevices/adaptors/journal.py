"""The journal of a transaction: the way back from each change that it has made."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Self

from mldevices import interrupts
from mldevices.adaptors.transfer.mover import Reversible
from mldevices.errors import DeviceError

NOTHING_MOVED = " Nothing was moved."


class Journal:
    """A context in which any error, Ctrl-C included, undoes all that was entered, last first."""

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []
        # The names of the tensors that have changed for good. The error lists them.
        self.lost: list[str] = []
        self._held: ExitStack | None = None

    def on_failure(self, undo: Callable[..., object], *args: object) -> None:
        """Call this before a change. `undo` must be safe even if that is never made."""
        self._undos.append(partial(undo, *args) if args else undo)

    def keep(self, table: dict[Any, Any] | set[object]) -> None:
        """Have a dict or a set get back what it holds now."""
        self.on_failure(_refill, table, dict(table) if isinstance(table, dict) else set(table))

    def hold_interrupts(self) -> None:
        """From here to the end, Ctrl-C waits: stopping would leave half a model."""
        if self._held is None:
            self._held = ExitStack()
            self._held.enter_context(interrupts.held())

    def commit(self) -> None:
        """Let the changes so far stand, whatever follows."""
        self._undos.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, cls: object, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if error is not None:
                self._undo(error)
        finally:
            self.commit()  # The entries keep old arrays alive.
            if self._held is not None:
                self._held.close()

    def _undo(self, error: BaseException) -> None:
        with interrupts.held(), ExitStack() as stack:  # It runs them all, even if one fails.
            for undo in self._undos:
                stack.callback(undo)
        if not self.lost:
            return
        note = (
            f"These {len(self.lost)} tensors had changed and can't be put back; all others "
            f"are as they were, and the same move again finishes it: {', '.join(self.lost)}."
        )
        if isinstance(error, DeviceError):
            error.args = (f"{str(error).replace(NOTHING_MOVED, '')} {note}",)
        else:
            error.add_note(note)

    def before_freeing(
        self, mover: Reversible, arrays: list[Any], lossless: bool, names: Callable[[], list[str]]
    ) -> Callable[[list[Any]], list[Any] | None]:
        """Return a function that makes `arrays` again from their results, and doesn't keep them.

        After a narrowing cast, or if there is no room, it notes them as lost and returns None.
        """
        remake = mover.make_undo(arrays) if lossless else None

        def recover(results: list[Any]) -> list[Any] | None:
            if remake:
                try:
                    return remake(results)
                except Exception as error:
                    interrupts.clear_frames(error)
            self.lost[:0] = names()
            return None

        return recover


def _refill(table: Any, content: Any) -> None:
    """A table that is as it was is left alone, as other code may be iterating over it."""
    if isinstance(table, dict) and list(table) == list(content):
        if all(table[key] is content[key] for key in content):
            return
    table.clear()
    table.update(content)
