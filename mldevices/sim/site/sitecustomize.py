"""Python runs this at the start of each process under ``mldevices sim``.

It imports nothing until torch is looked for, and it runs the `sitecustomize` that it hides.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_NO_REAL_GPU = "GPU-00000000-mldevices"  # As in the package above.
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def _run(spec: Any) -> None:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> ModuleType:
    if "mldevices" not in sys.modules and not importlib.util.find_spec("mldevices"):
        # The command has an environment of its own.
        home = os.path.normpath(os.path.join(_HERE, *[os.pardir] * 3))
        _run(importlib.machinery.PathFinder.find_spec("mldevices", [home]))
    return importlib.import_module("mldevices.sim.start")


class _Finder:
    """It finds nothing itself."""

    has_seen_torch = False

    def find_spec(
        self, name: str, path: Any = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == "torch" and not self.has_seen_torch:
            self.has_seen_torch = True
            _start().follow_the_import()
            return importlib.util.find_spec(name)
        if name == "torch._C":
            _start().load_runtime(path[0])
        return None


if __name__ == "sitecustomize":
    if "_MLDEVICES_SIM" in os.environ:
        sys.meta_path.insert(0, _Finder())
        # The driver gets a mask that hides real GPUs, and Python's code sees none, as is usual.
        for _mask in _MASKS:
            if os.environ.setdefault(_mask, _NO_REAL_GPU) == _NO_REAL_GPU:
                del os.environ[_mask]
                os.putenv(_mask, _NO_REAL_GPU)
    _others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
    if _hidden:
        _run(_hidden)
