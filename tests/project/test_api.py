"""The public names and signatures, which later releases must keep."""

import inspect
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, need, succeed

import mldevices as md
from mldevices import testing


def signature(function):
    bare = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in bare.parameters.values()]
    public = [p for p in parameters if not p.name.startswith("_") and p.name != "self"]
    return str(bare.replace(parameters=public, return_annotation=bare.empty))


def public_api():
    named = {name: getattr(md, name) for name in md.__all__}
    named |= {f"plugins.{name}": getattr(md.plugins, name) for name in md.plugins.__all__}
    named |= {f"testing.{name}": getattr(testing, name) for name in testing.__all__}
    for name, value in named.items():
        if not isinstance(value, type):
            yield f"{name}{signature(value)}"
            continue
        base = next(b.__name__ for b in value.__mro__[1:] if not b.__name__.startswith("_"))
        made = "" if issubclass(value, Exception) else signature(value)
        yield f"class {name}{made} < {base}"
        for key, member in vars(value).items():
            if not key.startswith("_") and (callable(member) or isinstance(member, property)):
                yield f"    .{key}{signature(member) if callable(member) else ''}"


def test_the_public_api_is_pinned():
    assert list(public_api()) == (Path(__file__).parent / "api.txt").read_text().splitlines()


def test_type_checkers_and_the_runtime_know_the_same_names():
    imports = (ROOT / "mldevices" / "__init__.py").read_text().split("_HOMES")[0]
    assert all(re.search(rf"\b{name}\b", imports) for name in md.__all__)
    assert sorted(" ".join(md._HOMES.values()).split()) == sorted(md.__all__)


@pytest.mark.slow
def test_a_move_keeps_the_static_type():
    need("mypy")
    Path("user.py").write_text("""
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_type
from mldevices import DeviceIterator, gpu_device

@dataclass
class Batch:
    n: int

def use(
    batch: Batch, table: dict[str, Batch], pair: tuple[Batch, str], loader: Iterator[Batch]
) -> None:
    dev = gpu_device()
    assert_type(batch | dev, Batch)
    assert_type(table | dev, dict[str, Batch])
    assert_type(pair | dev, tuple[Batch, str])
    assert_type([batch] | dev, list[Batch])
    assert_type(dev(table), dict[str, Batch])
    assert_type(loader | dev, DeviceIterator[Batch])
""")
    checker = [sys.executable, "-m", "mypy", "--follow-imports=silent", "user.py"]
    assert "Success" in succeed(*checker, env={"MYPYPATH": str(ROOT), "PYTHONPATH": ""})
