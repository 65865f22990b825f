"""``mldevices config``."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from mldevices.devices import config, config_files, config_writer
from mldevices.errors import printable
from mldevices.text import format_table


def gather(args: Namespace) -> dict[str, Any]:
    if args.key is not None:
        path = None
        if args.project:
            path = config_files.find_project(os.getcwd()) or os.path.abspath(
                config_files.PROJECT_FILE
            )
        written = config_writer.store(args.key, args.value, path)
        return {"key": args.key.strip().lower(), "value": args.value, "file": str(written)}
    settings: dict[str, Any] = {key: {"value": None, "source": None} for key in config.KEYS}
    for layer in reversed(config.layers()):
        for key, value in layer.values.items():
            shown = value.backend if key == "backend" else value
            source = layer.name(key) if layer.source == config.ENVIRONMENT else layer.source
            settings[key] = {"value": shown, "source": source}
    return {"settings": settings, "user_file": config_files.user_file()}


def render(found: dict[str, Any]) -> str:
    if "key" in found:
        done = "is unset" if found["value"] is None else f"is {found['value'].strip()}"
        return printable(f"{found['key']} {done} in {found['file']}")
    rows = [("key", "value", "from")]
    for key, setting in found["settings"].items():
        value = "-" if setting["value"] is None else str(setting["value"]).lower()
        rows.append((key, value, setting["source"] or "not set"))
    return f"{format_table(rows)}\n\nThe user's file is {printable(found['user_file'])}"
