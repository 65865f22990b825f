"""Which operators have a kernel on a Mac. Every build of torch ships the table that says so."""

import re
from functools import cache
from importlib import resources

_TABLE = "packaged/ATen/native/native_functions.yaml"


@cache
def _keys() -> dict[str, set[str]]:
    """Return each operator's dispatch keys. The table is YAML, for which torch needs no parser."""
    table = resources.files("torchgen").joinpath(_TABLE).read_text(encoding="utf-8")
    entries = {entry.partition("(")[0]: entry for entry in table.split("\n- func: ")[1:]}
    keys = {
        name: set(", ".join(re.findall(r"^    ([\w, ]+):", entry, re.MULTILINE)).split(", "))
        for name, entry in entries.items()
    }
    for name, entry in entries.items():
        if delegate := re.search(r"^  structured_delegate: (\S+)", entry, re.MULTILINE):
            keys[name] |= keys[delegate[1]] & {"MPS"}
    return keys


@cache
def on_a_mac(key: str) -> frozenset[str]:
    """Return the operators with a kernel for a dispatch key, such as "MPS" or "SparseMPS"."""
    return frozenset(f"aten::{name}" for name, keys in _keys().items() if key in keys)
