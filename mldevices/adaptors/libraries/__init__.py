"""One module for each array library, with its `MOVER` and the `KINDS` of its classes."""

import sys
from types import ModuleType


def compiler() -> ModuleType | None:
    """Return the module that stands in for the walk while a compiler traces our code."""
    torch = sys.modules.get("torch._dynamo") and sys.modules["torch"]
    # After a graph break torch runs a frame as it is, but still traces those that it calls.
    if torch is not None and (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    ):
        from mldevices.adaptors.libraries.torch import compiled

        return compiled
    return None
