"""One driver for each array library. Importing a driver does not import its library.

Beside a driver, `private.py` has all that we use of the library's private names, for the driver
and the mover. Each has a fallback, which is slower or refuses that one feature.
"""

import sys
from typing import Any


def find(module: str, name: str) -> Any:
    """Return what a dotted name means in an imported module, or None if this version lacks it."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        found = getattr(found, step, None)
    return found
