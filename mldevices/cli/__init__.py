"""The ``mldevices`` command."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from mldevices import __version__
from mldevices.cli import bench, report, settings, sim
from mldevices.devices.config import KEYS
from mldevices.errors import DeviceError


def _parser() -> argparse.ArgumentParser:
    def add_json(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        # With no default, a subcommand doesn't undo a --json that came before it.
        parser.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, for scripts"
        )
        return parser

    parser = argparse.ArgumentParser(
        prog="mldevices",
        description="With no command: list each backend, and the device that gpu_device() chooses.",
    )
    add_json(parser).add_argument("--version", action="version", version=f"mldevices {__version__}")
    parser.set_defaults(gather=report.gather, render=report.render)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    config = add_json(commands.add_parser("config", help="show, set or unset settings"))
    config.set_defaults(gather=settings.gather, render=settings.render, key=None)
    actions = config.add_subparsers(title="actions", metavar="ACTION")
    add_json(actions.add_parser("show", help="show each setting and its source (the default)"))
    for name, text in (("set", "store a setting"), ("unset", "remove a setting")):
        action = add_json(actions.add_parser(name, help=text))
        action.add_argument("key", help=f"one of: {', '.join(KEYS)}")
        if name == "set":
            action.add_argument("value")
        else:
            action.set_defaults(value=None)
        action.add_argument(
            "--project", action="store_true", help="edit the project's file, not the user's"
        )

    speed = add_json(commands.add_parser("bench", help="measure transfer rates"))
    speed.set_defaults(gather=bench.gather, render=bench.render)
    speed.add_argument("device", nargs="?", default="auto", help="a spec such as cuda:0")
    speed.add_argument("--library", help="the library to move with")
    speed.add_argument("--mib", type=int, default=64, help="the largest size (default: 64)")
    speed.add_argument("--repeats", type=int, default=5, help="timings for each size (default: 5)")

    simulated = commands.add_parser("sim", help="run a command on simulated CUDA GPUs")
    simulated.set_defaults(run=partial(sim.run, parser=simulated))
    simulated.add_argument("--gpus", type=int, default=1, metavar="N", help="how many (default: 1)")
    simulated.add_argument(
        "--memory", default="80GiB", metavar="SIZE", help="the memory of each (default: 80GiB)"
    )
    simulated.add_argument(
        "--report", action="store_true", help="print peak memory, copies and waits at the end"
    )
    simulated.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    warnings.formatwarning = lambda message, *_, **__: f"mldevices: warning: {message}\n"
    try:
        if "run" in args:
            return int(args.run(args))
        # Only looking at a GPU should not take most of its memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        found = args.gather(args)
        print(json.dumps(found, indent=2) if "json" in args else args.render(found), flush=True)
    except DeviceError as error:
        print(f"mldevices: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    failure = found.get("error")
    if failure:
        print(f"mldevices: {failure}", file=sys.stderr)
    return 1 if failure else 0
