"""Hiding a library's private name from mldevices, as if a new version had renamed it.

The library's own code, which would have been changed too, still finds it.
"""

import contextlib
import functools
import importlib
import re
import sys

import pytest

from support import ROOT, need

# The attributes of objects. The rest are found in the source, so that none is forgotten.
_ATTRIBUTES = {
    "jax": ["jax.sharding:SingleDeviceSharding._device"],
    "numpy": ["numpy.ma:MaskedArray._fill_value", "numpy.ma:MaskedArray._optinfo"],
}
FILES = {
    path.parent.name: path
    for side in ("devices/drivers", "adaptors")
    for path in ROOT.glob(f"mldevices/{side}/*/private.py")
}
NAMES = {
    path.parent.name: [
        *map(":".join, re.findall(r'find\("([\w.]+)", "([\w.]+)"\)', path.read_text())),
        *_ATTRIBUTES.get(path.parent.name, ()),
    ]
    for path in FILES.values()
}


def _refuse_us(name):
    if sys._getframe(2).f_globals.get("__name__", "").startswith("mldevices."):
        raise AttributeError(name)


class _Shy:
    """Stands in for an attribute of a class or of its objects."""

    def __init__(self, cls, name):
        self.name = name
        self.real = next((vars(b)[name] for b in cls.__mro__ if name in vars(b)), None)

    def __get__(self, obj, cls):
        _refuse_us(self.name)
        if self.name in getattr(obj, "__dict__", ()):
            return vars(obj)[self.name]
        if self.real is None:
            raise AttributeError(self.name)
        return self.real.__get__(obj, cls)

    def __set__(self, obj, value):
        if hasattr(self.real, "__set__"):
            self.real.__set__(obj, value)
        else:
            vars(obj)[self.name] = value


@contextlib.contextmanager
def hidden(library, name):
    private = need(".".join(FILES[library].relative_to(ROOT).with_suffix("").parts))
    module, path = name.split(":")
    *steps, last = path.split(".")
    owner = functools.reduce(getattr, steps, importlib.import_module(module))
    with contextlib.ExitStack() as stack:
        stack.callback(importlib.reload, private)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if isinstance(owner, type):
            patch.setattr(owner, last, _Shy(owner, last), raising=False)
        else:

            def get(self, attribute):
                if attribute == last:
                    _refuse_us(last)
                return super(shy, self).__getattribute__(attribute)

            shy = type("Shy", (type(owner),), {"__getattribute__": get, "__slots__": ()})
            stack.callback(object.__setattr__, owner, "__class__", type(owner))
            object.__setattr__(owner, "__class__", shy)
        importlib.reload(private)
        yield
