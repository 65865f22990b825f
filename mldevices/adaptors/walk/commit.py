"""The last step of a move: changes to the caller's own objects, all or none."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from mldevices.adaptors.walk.collect import Visit
from mldevices.adaptors.walk.kinds import InPlace
from mldevices.errors import DeviceError, summarize


class Edit(NamedTuple):
    """One change. `undo` is safe whether `do` ran wholly, partly or not at all."""

    do: Callable[[], Any]
    undo: Callable[[], Any]
    visit: Visit


def commit(edits: list[Edit], changed: Iterable[Visit]) -> None:
    """Make all the edits, or, if anything at all interrupts them, none."""
    started = 0
    try:
        for edit in edits:
            started += 1
            try:
                edit.do()
            except DeviceError:
                raise
            except Exception as error:
                raise edit.visit.fault(f"cannot be changed in place: {summarize(error)}.", error)
        for branch in changed:
            if isinstance(branch.kind, InPlace):
                branch.kind.after_move(branch.obj)
    except BaseException:
        with ExitStack() as undoing:  # It runs them all, last first, even if one fails.
            for edit in edits[:started]:
                undoing.callback(edit.undo)
        raise
