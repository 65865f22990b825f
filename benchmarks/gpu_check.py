"""``make gpu-check``: the contract suite and the GPU races, with the packed path off and on.

It installs nothing and needs no network. The report is ``gpu-report/report.md``.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.report import machine

ROOT = Path(__file__).parents[1]
_SUITE = ["pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "not model"]
_SUITE += ["-k", "not second_torch_device", "tests/contract", "tests/training"]
_HAS_GPU = "import mldevices; print(mldevices.gpu_device(force=True))"


def _python(*arguments: str, packed: str = "0") -> tuple[bool, str]:
    env = {**os.environ, "MLDEVICES_PACKED": packed, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True, check=False
    )
    return done.returncode == 0, (done.stdout + (done.stderr if done.returncode else "")).strip()


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report", help="the report's folder")
    parser.add_argument("--only", choices=["tests", "races"], help="run one half")
    args = parser.parse_args()
    found, chosen = _python("-c", _HAS_GPU)
    if not found:
        print(f"gpu-check needs a GPU. {chosen.rpartition('DeviceError: ')[2]}", file=sys.stderr)
        return 2

    steps = [("Devices", ["mldevices"], "0")]
    for packed, state in (("0", "off"), ("1", "on")):
        if args.only != "races":
            steps.append((f"Contract suite, packed path {state}", _SUITE, packed))
        if args.only != "tests":
            steps.append((f"Races, packed path {state}", ["benchmarks.gpu_races"], packed))
    args.out.mkdir(parents=True, exist_ok=True)
    path, passed = args.out / "report.md", True
    text = f"# GPU check of {chosen}\n\n{machine(['numpy', 'torch', 'jax'])}\n"
    for title, command, packed in steps:
        print(f"{title}...", flush=True)
        ok, output = _python("-m", *command, packed=packed)
        passed = passed and ok
        body = output if ok and output.startswith("|") else f"```\n{output}\n```"
        text += f"\n## {title}: {'ran' if ok else 'FAILED'}\n\n{body}\n"
        path.write_text(text, encoding="utf-8")  # After each step, in case time runs out.
    print(f"{'Passed' if passed else 'FAILED'}. The report is {path}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
