"""Inert objects that take the place of a torch file's unknown classes, so that it can be read."""

import gc
import pickle
import threading
from collections import Counter
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any


class StandIns:
    def __init__(self) -> None:
        # By the name in the file.
        self.classes: dict[str, type] = {}
        # By id: each class and each instance, with that name.
        self._made: dict[int, tuple[Any, str]] = {}

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self.classes[name] = self._note(self._new_class(name), name)

    def _note(self, x: Any, name: str) -> Any:
        self._made[id(x)] = x, name
        return x

    def _new_class(self, name: str) -> type:
        thread = threading.get_ident()

        def new(cls: type, *_: Any) -> Any:
            if threading.get_ident() != thread:  # torch has one list of allowed classes for all.
                raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {name}")
            if name == "builtins.getattr":  # The file may call what this gives.
                return cls
            if name == "collections.deque":
                return self._note([], name)
            # torch's safe reader gives both items and a state only to this very class.
            x: Any = Counter()
            x.__setstate__ = lambda state: None
            return self._note(x, name)

        return type("StandIn", (), {"__new__": new})

    def found_in(self, data: Any) -> list[str]:
        """Return the names of those that `data` refers to, however indirectly."""
        found, seen, pending = set(), {id(data)}, [data] if self._made else []
        while pending:
            x = pending.pop()
            if id(x) in self._made:
                found.add(self._made[id(x)][1])
            elif not isinstance(x, type | ModuleType | FunctionType):
                new = {id(y): y for y in gc.get_referents(x) if id(y) not in seen}
                seen.update(new)
                pending += new.values()
        return sorted(found)
