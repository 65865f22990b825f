"""``make bench``. A full run rewrites the figures in the docs; a run of some groups only prints."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Row

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PACKAGES = ["numpy", "torch", "jax", "optree", "accelerate", "safetensors", "transformers"]


def _rows_of(module: str) -> Iterable[Row]:
    """Import a group only when it runs, since its libraries take seconds."""
    return importlib.import_module(f"benchmarks.{module}").rows()


def _printed_by(*command: str) -> Iterable[Row]:
    return map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())


def _on_the_standin() -> Iterable[Row]:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return []
    return _printed_by("make", "--silent", "--no-print-directory", "bench-standin")


def _on_simulated_cuda() -> Iterable[Row]:
    launcher = (sys.executable, "-m", "mldevices", "sim", "--")
    return _printed_by(*launcher, sys.executable, "-m", "benchmarks.simulated")


GROUPS: dict[str, Callable[[], Iterable[Row]]] = {
    "models": partial(_rows_of, "models"),
    "batches": partial(_rows_of, "batches"),
    "cuda": _on_the_standin,
    "into": partial(_rows_of, "filling"),
    "memory": partial(_rows_of, "memory"),
    "sim": _on_simulated_cuda,
}


def _fill_in(page: Path, tables: str) -> None:
    marked = f"<!-- results -->\n{tables}<!-- end -->"
    old = page.read_text("utf-8")
    page.write_text(re.sub("(?s)<!-- results -->.*<!-- end -->", lambda _: marked, old), "utf-8")


def record(rows: list[Row], machine: str) -> None:
    races = [report.measured(row) for row in rows if "ratio" in row]
    memory = [report.measured(row) for row in rows if "ratio" not in row]
    results = {"machine": machine, "races": races, "memory": memory}
    (DOCS / "benchmarks.json").write_text(json.dumps(results, indent=1) + "\n")
    report.chart(races, DOCS / "benchmarks.png")
    _fill_in(DOCS / "benchmarks.md", report.markdown(results))
    _fill_in(ROOT / "README.md", report.headlines(results))


def main() -> None:
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of: {', '.join(GROUPS)}")
    wanted = parser.parse_args().groups
    if unknown := set(wanted) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    print(report.RACE_HEADER)
    rows = []
    for group in wanted or GROUPS:
        for row in GROUPS[group]():
            rows.append(row)
            print(report.line(row), flush=True)
    if not wanted:
        record(rows, report.machine(PACKAGES))


if __name__ == "__main__":
    main()
