"""Tables and a chart of the results."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

RACE_HEADER = "| Work | Peer | Ours | Theirs | Times faster | Target |\n|---|---|--:|--:|--:|--:|"
_MINOR_PEERS = ("Lightning", "accelerate", "TensorDict", "ours without")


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
    goal = f" {_goal(row['target'], row['met'])} |" if "target" in row else ""
    return f"| {row['work']} | {row['peer']} | {times} | {row['ratio']:.2f} |{goal}"


def limit_line(row: dict[str, Any]) -> str:
    goal = f" {_goal(row['ceiling'], row['met'])} |" if "ceiling" in row else ""
    value = f"{row['value']:.0f}" if row["unit"] == "MiB" else f"{row['value']:.3g}"
    return f"| {row['what']} | {value.replace('-0', '0')} {row['unit']} |{goal}"


def measured(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row as the docs have it, without its target."""
    return {key: value for key, value in row.items() if key not in ("target", "ceiling", "met")}


def markdown(results: dict[str, Any]) -> str:
    races = ["| Work | Peer | Ours | Theirs | Times faster |", "|---|---|--:|--:|--:|"]
    races += map(race_line, results["races"])
    limits = ["| What | Measured |", "|---|--:|", *map(limit_line, results["limits"])]
    return "\n".join([f"Measured on {results['machine']}.", "", *races, "", *limits, ""])


def chart(races: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in reversed(races) if row["peer"] not in _MINOR_PEERS]
    labels = [f"{row['work']} vs {row['peer']}" for row in rows]
    figure = Figure(figsize=(10, 0.25 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if row["ratio"] >= 1 else "#d98032" for row in rows]
    axes.barh(labels, [row["ratio"] - 1 for row in rows], left=1, color=colours)
    axes.set(xscale="log", xlabel="times faster (orange: slower)")
    axes.set_xticks([0.25, 0.5, 1, 2, 5, 10, 20], ["0.25", "0.5", "1", "2", "5", "10", "20"])
    axes.minorticks_off()
    axes.margins(y=0.01)
    figure.savefig(path, dpi=90)
