"""Tables and a chart of the results."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from textwrap import fill
from typing import Any

from benchmarks.harness import Row

RACE_HEADER = "| Work | Peer | Ours | Theirs | Times faster | Target |\n|---|---|--:|--:|--:|--:|"
# The rows that the README shows.
_HEADLINES = (
    "nn.TransformerEncoder, already there",
    "nn.TransformerEncoder, cast and back",
    "MiniLM, cast and back",
    "CUDA stand-in, host time alone: BATCH, up",
    "CUDA stand-in, host time alone: BATCH, down",
)


def machine(packages: Iterable[str]) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = [f"{d.name} {d.version}" for p in packages for d in metadata.distributions(name=p)]
    return (
        f"{next(names, platform.machine())}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, {', '.join(versions)}"
    )


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _target(row: Row) -> str:
    if "target" not in row:
        return ""
    if row["target"] is None:
        return "  |"
    return f" {row['target']:.3g}{'' if row['met'] else ', **missed**'} |"


def line(row: Row) -> str:
    if "ratio" in row:
        cells = [_duration(row["ours_seconds"]), _duration(row["peer_seconds"])]
        cells.append(f"{row['ratio']:.2f}")
    else:
        cells = [f"{round(row[side])} MiB" for side in ("ours_mib", "peer_mib")]
    return f"| {row['work']} | {row['peer']} | {' | '.join(cells)} |{_target(row)}"


def measured(row: Row) -> Row:
    """Return a row as the docs have it, without its target."""
    return {key: value for key, value in row.items() if key not in ("target", "met")}


def _race_table(races: Iterable[Row]) -> list[str]:
    header = ["| Work | Peer | Ours | Theirs | Times faster |", "|---|---|--:|--:|--:|"]
    return [*header, *map(line, races), ""]


def markdown(results: dict[str, Any]) -> str:
    memory = ["| Extra memory for | Peer | Ours | Theirs |", "|---|---|--:|--:|"]
    memory += map(line, results["memory"])
    races = _race_table(results["races"])
    return "\n".join([f"Measured on {results['machine']}.", "", *races, *memory, ""])


def headlines(results: dict[str, Any]) -> str:
    return "\n".join(_race_table(row for row in results["races"] if row["work"] in _HEADLINES))


def chart(races: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = races[::-1]
    labels = [fill(f"{row['work']} vs {row['peer']}", 64) for row in rows]
    figure = Figure(figsize=(10, 0.35 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if row["ratio"] >= 1 else "#d98032" for row in rows]
    axes.barh(labels, [row["ratio"] - 1 for row in rows], left=1, color=colours)
    axes.set(xscale="log", xlabel="times faster (orange: slower)")
    axes.set_xticks([0.25, 0.5, 1, 2, 5, 10, 20], ["0.25", "0.5", "1", "2", "5", "10", "20"])
    axes.minorticks_off()
    axes.margins(y=0.01)
    figure.savefig(path, dpi=90)
