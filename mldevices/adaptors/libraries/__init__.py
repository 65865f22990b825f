"""One module for each array library, with its `MOVER` and the `KINDS` of its classes."""

import sys
from types import ModuleType


def compiler() -> ModuleType | None:
    """Return the module that stands in for the walk while a compiler traces our code."""
    if not sys.modules.get("torch._dynamo"):
        return None
    # After a graph break torch runs a frame as it is, but still traces those that it calls.
    if not sys.modules["torch"].compiler.is_dynamo_compiling():
        import mldevices.devices.libraries.torch.private as private

        if not private.frame_callback():
            return None
    from mldevices.adaptors.libraries.torch import compiled

    return compiled
