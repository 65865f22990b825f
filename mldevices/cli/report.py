"""Each backend and library, and the device that would be chosen."""

import sys
from argparse import Namespace
from typing import Any

from mldevices import __version__, extensions
from mldevices.catalog import LIBRARIES
from mldevices.devices import detection, free, selection
from mldevices.devices.drivers import GPU_BACKENDS, driver_for
from mldevices.devices.named import named_device
from mldevices.devices.options import options_of
from mldevices.devices.places import Place
from mldevices.errors import DeviceError, format_bytes, format_table, summarize


def gather(args: Namespace) -> dict[str, Any]:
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


def _survey(backend: str, library: str) -> dict[str, Any]:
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


def _survey_plugin(library: str) -> dict[str, Any]:
    try:
        places = driver_for(library).places()
    except Exception as error:
        return _entry("plugin", library, [], summarize(error))
    devices = [
        {"spec": str(place), "name": "", "free": None, "total": None, "claims": 0}
        for place in places
    ]
    return _entry("plugin", library, devices, None if devices else "no device found")


def _entry(backend: str, library: str, devices: list[Any], problem: str | None) -> dict[str, Any]:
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


def render(found: dict[str, Any]) -> str:
    rows = [["backend", "library", "version", "devices, or why there are none"]]
    for entry in found["backends"]:
        lead = [entry["backend"], entry["library"], entry["version"] or "-"]
        rows += [[*(["", "", ""] if i else lead), line] for i, line in enumerate(_details(entry))]
    text = format_table(rows)
    chosen = found["chosen"]
    if chosen:
        options = "".join(f", {key}={value}" for key, value in chosen["options"].items())
        text += f"\n\ngpu_device() gives {chosen['device']}{options}: {chosen['why']}."
        if chosen["warning"] and " asks for " in chosen["warning"]:
            text += "\n" + chosen["warning"].partition("\n")[0]
    return text
