"""``mldevices config``."""

import json
import os
from argparse import Namespace
from typing import Any

from mldevices.devices import config
from mldevices.devices.config import ENVIRONMENT, KEYS, layers, writer
from mldevices.errors import format_table, printable


def gather(args: Namespace) -> dict[str, Any]:
    if args.key is not None:
        path = None
        if args.project:
            path = config.find_project(os.getcwd()) or os.path.abspath(config.PROJECT_FILE)
        written = writer.store(args.key, args.value, path)
        return {"key": args.key.strip().lower(), "value": args.value, "file": str(written)}
    settings: dict[str, Any] = {key: {"value": None, "source": None} for key in KEYS}
    for layer in reversed(layers()):
        for key, value in layer.values.items():
            shown = value.backend if key == "backend" else value
            source = layer.name(key) if layer.source == ENVIRONMENT else layer.source
            settings[key] = {"value": shown, "source": source}
    return {"settings": settings, "user_file": config.user_file()}


def render(found: dict[str, Any]) -> str:
    if "key" in found:
        done = "is unset" if found["value"] is None else f"is {found['value'].strip()}"
        return printable(f"{found['key']} {done} in {found['file']}")
    rows = [("key", "value", "from")]
    for key, setting in found["settings"].items():
        value = setting["value"]
        shown = json.dumps(value) if isinstance(value, bool | list | dict) else str(value)
        rows.append((key, "-" if value is None else shown, setting["source"] or "not set"))
    return f"{format_table(rows)}\n\nThe user's file is {printable(found['user_file'])}"
