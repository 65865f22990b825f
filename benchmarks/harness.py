"""Paired timing: ours and a peer take turns in one process."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_SAMPLE_SECONDS = 0.004
# One line of a table, as `docs/benchmarks.json` stores it.
Row = dict[str, Any]


def memory_row(work: str, peer: str, ours: float, theirs: float, ceiling: float) -> Row:
    """Return the row for each side's extra memory, in MiB."""
    row = {"work": work, "peer": peer, "ours_mib": ours, "peer_mib": theirs}
    return row | {"target": ceiling, "met": ours <= ceiling}


@dataclass(frozen=True)
class Race:
    """Two ways to do one job. Each must wait for its own transfers."""

    work: str
    peer: str
    target: float | None
    ours: Callable[[Any], Any]
    theirs: Callable[[Any], Any]
    # Gives the input. It runs before each sample, and is not timed.
    data: Callable[[], Any]
    # Turns a result into something that `==` can compare.
    digest: Callable[[Any], Any]
    # Whether each sample is one call, on input that no earlier call has seen.
    once: bool = False
    rounds: int = 41


def _sample(function: Callable[[Any], Any], data: Any, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        function(data)
    result = function(data)
    seconds = time.perf_counter() - start
    del result
    return seconds / calls


def run(race: Race) -> Row:
    sides = (race.ours, race.theirs)
    for _ in range(4):  # These warm up caches and compilers on both sides.
        ours, theirs = race.ours(race.data()), race.theirs(race.data())
    if race.digest(ours) != race.digest(theirs):
        raise AssertionError(f"{race.work}: our result differs from that of {race.peer}")
    del ours, theirs
    calls = [
        1 if race.once else max(round(_SAMPLE_SECONDS / _sample(side, race.data(), 3)), 1)
        for side in sides
    ]
    # The collector stays on, but need not scan the libraries that are imported here.
    gc.collect()
    gc.freeze()
    times: list[list[float]] = [[], []]
    for turn in range(race.rounds):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(_sample(sides[side], race.data(), calls[side]))
    gc.unfreeze()
    low, ratio, high = statistics.quantiles([b / a for a, b in zip(*times)], n=4)
    return {
        "work": race.work,
        "peer": race.peer,
        "ours_seconds": statistics.median(times[0]),
        "peer_seconds": statistics.median(times[1]),
        "ratio": ratio,
        "quartiles": [low, high],
        "target": race.target,
        "met": None if race.target is None else ratio >= race.target,
    }
