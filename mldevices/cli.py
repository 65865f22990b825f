"""The ``mldevices`` command.

Each subcommand but `sim` gathers plain values, which are printed as JSON or rendered as text.
"""

import argparse
import json
import os
import signal
import statistics
import sys
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mldevices import __version__, extensions
from mldevices.catalog import LIBRARIES
from mldevices.devices import config, detection, free, selection
from mldevices.devices.config import ENVIRONMENT, KEYS, layers
from mldevices.devices.detection import default_library
from mldevices.devices.drivers import GPU_BACKENDS, driver_for
from mldevices.devices.free import parse_size
from mldevices.devices.named import cpu_device, named_device
from mldevices.devices.options import options_of
from mldevices.devices.places import Place
from mldevices.devices.selection import as_device
from mldevices.errors import DeviceError, format_bytes, format_table, printable, summarize
from mldevices.sim.profiles import MOST_GPUS, PROFILES


def _parser() -> ArgumentParser:
    def add_json(parser: ArgumentParser) -> ArgumentParser:
        # With no default, a subcommand doesn't undo a --json that came before it.
        parser.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, for scripts"
        )
        return parser

    parser = ArgumentParser(
        prog="mldevices",
        description="With no command: list each backend, and the device that gpu_device() chooses.",
    )
    add_json(parser).add_argument("--version", action="version", version=f"mldevices {__version__}")
    parser.set_defaults(gather=_gather_report, render=_render_report)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    settings = add_json(commands.add_parser("config", help="show, set or unset settings"))
    settings.set_defaults(gather=_gather_config, render=_render_config, key=None)
    actions = settings.add_subparsers(title="actions", metavar="ACTION")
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
    speed.set_defaults(gather=_gather_bench, render=_render_bench)
    speed.add_argument("device", nargs="?", default="auto", help="a spec such as cuda:0")
    speed.add_argument("--library", help="the library to move with")
    speed.add_argument("--mib", type=int, default=64, help="the largest size (default: 64)")
    speed.add_argument("--repeats", type=int, default=5, help="timings for each size (default: 5)")

    simulated = commands.add_parser("sim", help="run a command on simulated GPUs")
    simulated.set_defaults(run=partial(_run_sim, parser=simulated))
    simulated.add_argument(
        "--like", choices=PROFILES, default="cuda", help="which GPU (default: cuda, an A100)"
    )
    simulated.add_argument("--gpus", type=int, default=1, metavar="N", help="how many (default: 1)")
    simulated.add_argument(
        "--memory", metavar="SIZE", help="the memory of each (default: that GPU's own)"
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


# `mldevices`: each backend and library, and the device that would be chosen.


def _gather_report(args: Namespace) -> dict[str, Any]:
    found: dict[str, Any] = {"version": __version__, "chosen": None}
    # First, as the survey imports every library, which a user's program would not.
    try:
        choice = selection.choose(None, None, False, {}, claim=False)
        found["chosen"] = {
            "device": choice.device._spec,
            "options": options_of(choice.device.adaptor),
            "why": choice.why,
            "warning": choice.warning or None,
        }
    except DeviceError as error:
        found["error"] = str(error)
    found["backends"] = [
        _survey(backend, library)
        for backend in (*GPU_BACKENDS, "xla", "cpu")
        for library, known in LIBRARIES.items()
        if backend in known.backends
    ]
    found["backends"] += [_survey_plugin(plugin.name) for plugin in extensions.plugins()]
    found["backends"] += [
        _entry("plugin", name, [], why) for name, why in extensions.BROKEN.items()
    ]
    return found


def _version(library: str) -> str | None:
    module = sys.modules.get(LIBRARIES[library].module if library in LIBRARIES else library)
    version = getattr(module, "__version__", None)
    if version:
        return str(version)
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=library)), None)


def _survey(backend: str, library: str) -> dict[str, object]:
    probe = detection.probe(library, backend)
    devices, problem = [], probe.reason if not probe.automatic else None
    try:
        found = [named_device(Place(backend, i), {"library": library}) for i in probe.indices]
        driver = driver_for("numpy" if backend == "cpu" else library)
        for dev, key, memory in free.survey(found):
            name, live = driver.model(dev._place, dev._handle), free.look(key).live
            devices.append({"spec": dev._spec, "name": name, **memory._asdict(), "claims": live})
    except Exception as error:
        problem = summarize(error)
    return _entry(backend, library, devices, problem)


def _survey_plugin(library: str) -> dict[str, object]:
    try:
        places = driver_for(library).places()
    except Exception as error:
        return _entry("plugin", library, [], summarize(error))
    devices = [
        {"spec": str(place), "name": "", "free": None, "total": None, "claims": 0}
        for place in places
    ]
    return _entry("plugin", library, devices, None if devices else "no device found")


def _entry(
    backend: str, library: str, devices: Sequence[object], problem: str | None
) -> dict[str, object]:
    return {
        "backend": backend,
        "library": library,
        "version": _version(library),
        "devices": devices,
        "reason": problem,
    }


def _details(entry: dict[str, Any]) -> list[str]:
    lines = []
    for device in entry["devices"]:
        sizes = [
            f"{format_bytes(device[k])} {k}" for k in ("free", "total") if device[k] is not None
        ]
        sizes += [f"claimed by {device['claims']}"] if device["claims"] else []
        lines.append(", ".join([f"{device['spec']} {device['name']}", *sizes]))
    return [*lines, entry["reason"]] if entry["reason"] else lines


def _render_report(found: dict[str, Any]) -> str:
    rows = [["backend", "library", "version", "devices, or why there are none"]]
    for entry in found["backends"]:
        lead = [entry["backend"], entry["library"], entry["version"] or "-"]
        rows += [[*(["", "", ""] if i else lead), line] for i, line in enumerate(_details(entry))]
    text = format_table(rows)
    chosen = found["chosen"]
    if chosen:
        options = "".join(f", {key}={value}" for key, value in chosen["options"].items())
        text += f"\n\ngpu_device() gives {chosen['device']}{options}: {chosen['why']}."
        cause = (chosen["warning"] or "").partition("\n")[0]
        if cause not in ("", selection.ON_THE_CPU):  # A configured backend has failed.
            text += f"\n{cause}"
    return text


# `mldevices config`.


def _gather_config(args: Namespace) -> dict[str, Any]:
    if args.key is not None:
        path = None
        if args.project:
            path = config.find_project(os.getcwd()) or os.path.abspath(config.PROJECT_FILE)
        written = config.store(args.key, args.value, path)
        return {"key": args.key.strip().lower(), "value": args.value, "file": str(written)}
    settings: dict[str, Any] = {key: {"value": None, "source": None} for key in KEYS}
    for layer in reversed(layers()):
        for key, value in layer.values.items():
            shown = value.backend if key == "backend" else value
            source = layer.name(key) if layer.source == ENVIRONMENT else layer.source
            settings[key] = {"value": shown, "source": source}
    return {"settings": settings, "user_file": config.user_file()}


def _render_config(found: dict[str, Any]) -> str:
    if "key" in found:
        done = "is unset" if found["value"] is None else f"is {found['value'].strip()}"
        return printable(f"{found['key']} {done} in {found['file']}")
    rows = [("key", "value", "from")]
    for key, setting in found["settings"].items():
        value = setting["value"]
        shown = json.dumps(value) if isinstance(value, bool | list | dict) else str(value)
        rows.append((key, "-" if value is None else shown, setting["source"] or "not set"))
    return f"{format_table(rows)}\n\nThe user's file is {printable(found['user_file'])}"


_BENCH_LIMITS = {"mib": 4096, "repeats": 1000}


# `mldevices bench`: transfer rates to and from a device.


def _timed(
    work: Callable[[object], object], x: object, wait: Callable[[], None]
) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work(x)
    wait()
    return result, time.perf_counter() - start


def _gather_bench(args: Namespace) -> dict[str, Any]:
    import numpy as np
    from tqdm import tqdm

    for name, limit in _BENCH_LIMITS.items():
        if not 1 <= getattr(args, name) <= limit:
            raise DeviceError(f"--{name} must be from 1 to {limit}.")
    options = {"library": args.library} if args.library else {}
    dev = as_device(args.device, **options).with_options(dtype=None)
    home = cpu_device(library="numpy")
    sizes, rows = sorted({4 << 10, 1 << 20, args.mib << 20}), []
    with tqdm(
        total=len(sizes) * (args.repeats + 1), unit="trip", leave=False, desc=dev._spec
    ) as bar:
        for size in sizes:
            data = np.random.default_rng(0).random(size // 4, "float32")
            trips = []
            for _ in range(args.repeats + 1):
                there, up = _timed(dev, data, dev.synchronize)
                back, down = _timed(home, there, lambda: None)
                if not np.array_equal(back, data):
                    raise DeviceError(f"The data that came back from {dev} differs from what went.")
                trips.append((up, down))
                bar.update()
            up, down = map(statistics.median, zip(*trips[1:], strict=True))  # The first warms up.
            rows.append({"bytes": size, "to_device": size / up, "to_host": size / down})
    shared = bool(np.shares_memory(back, data))
    library = default_library(dev._target)
    return {"device": dev._spec, "library": library, "shared": shared, "rates": rows}


def _render_bench(found: dict[str, Any]) -> str:
    rows = [("size", f"to {found['device']}", "to the host")]
    for row in found["rates"]:
        up, down = (f"{format_bytes(row[key])}/s" for key in ("to_device", "to_host"))
        rows.append((format_bytes(row["bytes"]), up, down))
    note = "\nNothing was copied, as this device is the host." if found["shared"] else ""
    return f"{format_table(rows)}\n\nMedians for NumPy data, through {found['library']}.{note}"


# `mldevices sim`.


def _run_sim(args: Namespace, parser: ArgumentParser) -> int:
    from mldevices.sim import launch

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        parser.error("give a command, as in: mldevices sim -- pytest")
    profile = PROFILES[args.like]
    if profile.backend == "metal" and args.gpus != 1:
        parser.error("a Mac has one GPU, so with --like metal, --gpus must be 1")
    if not 1 <= args.gpus <= MOST_GPUS:
        parser.error(f"--gpus must be from 1 to {MOST_GPUS}")
    memory = profile.memory if args.memory is None else parse_size(args.memory, "--memory")
    code = launch.run(command, args.like, args.gpus, min(memory, 1 << 62), args.report)
    if code < 0:  # End as the command did, so that a shell sees the signal.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    return code
