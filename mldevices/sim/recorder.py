"""The simulated GPU's state, for any library: its memory, and what is recorded of its use."""

import os
import sys
import sysconfig
import threading
import warnings
import weakref
from collections import deque
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from mldevices.devices.drivers import Driver, VirtualDevice
from mldevices.devices.places import Place
from mldevices.errors import PACKAGE, format_bytes, format_table

PLACE = Place("plugin", 0, "sim")
FULL = "sim:0 is out of memory"
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class Event(NamedTuple):
    """A copy or a wait, and the user's line that caused it."""

    file: str
    line: int
    what: str
    bytes: int = 0


class Costs:
    """Copies and waits, summed by line. It prints as a table, with the worst line first."""

    def __init__(self) -> None:
        # By file, line and what happened: how often, and the bytes.
        self.sums: dict[tuple[str, int, str], tuple[int, int]] = {}

    def add(self, event: Event, times: int = 1) -> None:
        count, size = self.sums.get(event[:3], (0, 0))
        self.sums[event[:3]] = count + times, size + event.bytes

    def __str__(self) -> str:
        lines: dict[str, dict[str, tuple[int, int]]] = {}
        for (file, line, what), cost in self.sums.items():
            lines.setdefault(f"{file}:{line}", {})[what] = cost
        totals = {at: tuple(map(sum, zip(*costs.values()))) for at, costs in lines.items()}
        rows = [("times", "copied", "what", "line")]
        for at in sorted(lines, key=totals.__getitem__, reverse=True):
            rows.append((str(totals[at][0]), format_bytes(totals[at][1]), ", ".join(lines[at]), at))
        return format_table(rows) if lines else "No copies and no waits."


@dataclass(eq=False, repr=False)
class Recording:
    """What happened on the simulated GPU in one `simulate` block. It prints as a table."""

    _capacity: int | None = None
    _like: str = "cuda"
    _used: int = 0
    # The peak since torch was last asked to reset it.
    _recent_peak: int = 0
    # The bytes of each allocation that `_used` counts, and those of them that have died.
    _sizes: dict["weakref.ref[Allocation]", int] = field(default_factory=dict)
    _freed: deque["weakref.ref[Allocation]"] = field(default_factory=deque)
    #: The most bytes that the block's arrays held at once.
    peak_memory: int = 0
    #: Each copy to or from the host, with its ``file``, ``line``, ``what`` and ``bytes``.
    transfers: list[Event] = field(default_factory=list)
    #: Each time that the host had to wait for a value, in the same form.
    waits: list[Event] = field(default_factory=list)

    def __repr__(self) -> str:
        costs = Costs()
        for event in self.transfers + self.waits:
            costs.add(event)
        return f"{costs}\nPeak memory: {format_bytes(self.peak_memory)}"


# Those of the open blocks, the innermost last.
recordings: list[Recording] = []
_lock = threading.RLock()


@dataclass
class _Process:
    # Whether a spec has named the `sim` device outside any block.
    is_named: bool = False
    # For `mldevices sim --report`.
    costs: Costs | None = None
    # As `torch.cuda.set_sync_debug_mode` has set it: 1 warns of a wait, and 2 raises.
    sync_debug_mode: int = 0
    # How often the host has waited.
    waits: int = 0


process = _Process()


def is_wanted() -> bool:
    return process.is_named or bool(recordings)


class Allocation:
    """Counts against the blocks that were open when it was made, for as long as it lives.

    No Python runs when it dies, as a Ctrl-C there would be lost.
    """

    def __init__(self, size: int, problem: str = FULL) -> None:
        with _lock:
            for recording in recordings:
                used = _in_use(recording)
                if recording._capacity is not None and used + size > recording._capacity:
                    raise MemoryError(
                        f"{problem}. Tried to allocate {format_bytes(size)}; it has "
                        f"{format_bytes(recording._capacity)}, with {format_bytes(used)} in use."
                    )
            for recording in recordings:
                recording._sizes[weakref.ref(self, recording._freed.append)] = size
                recording._used += size
                recording.peak_memory = max(recording.peak_memory, recording._used)
                recording._recent_peak = max(recording._recent_peak, recording._used)


def _in_use(recording: Recording) -> int:
    with _lock:
        while recording._freed:  # Ctrl-C lands only at a call, and this loop makes none.
            recording._used -= recording._sizes[recording._freed[0]]
            del recording._sizes[recording._freed[0]], recording._freed[0]
        return recording._used


def close(recording: Recording) -> None:
    with _lock:
        recordings.remove(recording)
        recording._sizes.clear()
        recording._freed.clear()


def memory() -> tuple[int | None, int | None]:
    """Return the free and total bytes, if a block has limited them."""
    for recording in reversed(recordings):
        if recording._capacity is not None:
            return recording._capacity - _in_use(recording), recording._capacity
    return None, None


def usage() -> tuple[int, int]:
    """Return the innermost block's bytes in use, and their peak. Outside a block, none count."""
    return (_in_use(recordings[-1]), recordings[-1]._recent_peak) if recordings else (0, 0)


def reset_peak() -> None:
    for recording in recordings:
        recording._recent_peak = _in_use(recording)


def is_like_metal() -> bool:
    return bool(recordings) and recordings[-1]._like == "metal"


def lacks(dtype: str) -> bool:
    return is_like_metal() and dtype.startswith(("float64", "complex128", "float8"))


def add_to(driver: Driver, native: object = None) -> None:
    driver.virtual[PLACE] = VirtualDevice(native, lacks, memory)


def note_transfer(to_device: bool, size: int) -> None:
    what = "to device" if to_device else "to host"
    for recording in recordings:
        recording.transfers.append(_event(what, size))
    if process.costs:
        process.costs.add(_event(what, size))


def note_wait(operation: str, is_asked_for: bool = False) -> None:
    """A wait for an event or a whole device `is_asked_for`: torch's sync debug mode allows it."""
    process.waits += 1
    if not is_asked_for:
        note_sync()
    for recording in recordings:
        recording.waits.append(_event(operation, 0))
    if process.costs:
        process.costs.add(_event(operation, 0))


def note_sync() -> None:
    """Warn or raise, as torch's sync debug mode asks.

    A blocking upload calls this alone: it waits, but for no value, so it is not recorded.
    """
    if process.sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if process.sync_debug_mode == 1:
        frame = user_frame()
        message = "called a synchronizing CUDA operation"
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)


def _event(what: str, size: int) -> Event:
    frame = user_frame()
    return Event(frame.f_code.co_filename, frame.f_lineno, what, size)


def user_frame() -> FrameType:
    """Return the nearest frame that is not ours, torch's, NumPy's or the standard library's."""
    frame = sys._getframe()
    while frame.f_back:
        file = frame.f_code.co_filename
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        standard = package in sys.stdlib_module_names and file.startswith((_STANDARD, "<frozen"))
        if not (standard or package in ("torch", "numpy") or file.startswith(PACKAGE)):
            break
        frame = frame.f_back
    return frame


def end_at_user(error: BaseException) -> None:
    """Drop the frames below the user's from a traceback, as the error arrives there."""

    def trace(frame: FrameType, event: str, arg: Any) -> None:
        if event == "exception" and arg[1] is error:
            arg[2].tb_next = None
        frame.f_trace = None
        sys.settrace(None)

    if sys.gettrace() is None:  # A debugger or a coverage tool keeps its place.
        user_frame().f_trace = trace
        sys.settrace(lambda frame, event, arg: None)
