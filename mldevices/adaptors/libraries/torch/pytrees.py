"""Types that are registered with torch's pytrees."""

import sys

from mldevices.adaptors.walk.containers import structure_for
from mldevices.adaptors.walk.kinds import Node
from mldevices.adaptors.walk.registry import Registered


def node_for(cls: type, builtin: type | None) -> Node | None:
    # The registry has no public reader.
    entry = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(cls)
    if entry is None:
        return None
    if builtin is not None:  # Its attributes are enough, and no `__init__` runs again.
        return structure_for(cls, builtin, declared=True)
    return Registered(entry.flatten_fn, lambda aux, children: entry.unflatten_fn(children, aux))
