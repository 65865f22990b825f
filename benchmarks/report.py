"""Tables and a chart of the results."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

RACE_HEADER = "| Work | Peer | Ours | Theirs | Times faster | Target |\n|---|---|--:|--:|--:|--:|"
LIMIT_HEADER = "| What | Measured | Ceiling |\n|---|--:|--:|"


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


def _goal(goal: float | None, met: bool | None) -> str:
    return "" if goal is None else f"{goal:g}" if met else f"{goal:g}, **missed**"


def race_line(row: dict[str, Any]) -> str:
    times = " | ".join(_duration(row[f"{side}_seconds"]) for side in ("ours", "peer"))
    goal = _goal(row["target"], row["met"])
    return f"| {row['work']} | {row['peer']} | {times} | {row['ratio']:.2f} | {goal} |"


def limit_line(row: dict[str, Any]) -> str:
    goal = _goal(row["ceiling"], row["met"])
    return f"| {row['what']} | {row['value']:.4g} {row['unit']} | {goal} |"


def markdown(results: dict[str, Any]) -> str:
    races = "\n".join([RACE_HEADER, *map(race_line, results["races"])])
    limits = "\n".join([LIMIT_HEADER, *map(limit_line, results["limits"])])
    return f"Measured on {results['machine']}.\n\n{races}\n\n{limits}\n"


def chart(races: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(races) if row["target"]]
    labels = [f"{row['work']} vs {row['peer']}" for row in rows]
    figure = Figure(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if row["met"] else "#d98032" for row in rows]
    axes.barh(labels, [row["ratio"] - 1 for row in rows], left=1, color=colours)
    axes.scatter(
        [row["target"] for row in rows], labels, marker="|", color="black", s=150, zorder=3
    )
    axes.set(xscale="log", xlabel="times faster (tick: target; orange: missed)")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.set_xlim(left=0.8)
    figure.savefig(path, dpi=90)
