"""``make bench``. A full run rewrites the figures in the docs; a run of some groups only prints."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
PACKAGES = "numpy torch jax pyopencl optree lightning-fabric accelerate safetensors transformers"


def _on_the_standin() -> Iterable[dict[str, Any]]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    command = ["make", "--silent", "--no-print-directory", "bench-standin"]
    return map(
        json.loads, subprocess.check_output(command, cwd=DOCS.parent, text=True).splitlines()
    )


def main() -> None:
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    from benchmarks import harness, limits, races, report, simulated

    # These run in processes of their own.
    apart = {"cuda": _on_the_standin, "sim-cuda": simulated.on_simulated_cuda}
    # The simulated GPU changes torch for good, so it comes last.
    groups = sorted(races.GROUPS | limits.GROUPS | apart, key="sim".__eq__)
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(groups)}")
    wanted = parser.parse_args().groups
    if unknown := set(wanted) - set(groups):
        parser.error(f"no such group: {', '.join(unknown)}")

    machine = report.machine([*PACKAGES.split(), "tensordict"])
    results: dict[str, Any] = {"machine": machine, "races": [], "limits": []}
    for group in wanted or groups:
        rows = (
            apart[group]() if group in apart else map(harness.run, races.GROUPS.get(group, tuple)())
        )
        for row in rows:
            results["races"].append(row)
            print(report.race_line(row), flush=True)
        for figure in limits.GROUPS.get(group, tuple)():
            results["limits"].append(figure)
            print(report.limit_line(figure), flush=True)
    if not wanted:
        for table in ("races", "limits"):
            results[table] = list(map(report.measured, results[table]))
        (DOCS / "benchmarks.json").write_text(json.dumps(results, indent=1) + "\n")
        report.chart(results["races"], DOCS / "benchmarks.png")
        page = DOCS / "benchmarks.md"
        tables = f"<!-- results -->\n{report.markdown(results)}<!-- end -->"
        old = page.read_text(encoding="utf-8")
        page.write_text(
            re.sub("(?s)<!-- results -->.*<!-- end -->", lambda _: tables, old), "utf-8"
        )


if __name__ == "__main__":
    main()
