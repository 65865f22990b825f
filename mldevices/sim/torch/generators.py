"""A GPU's generator has a CPU generator's state and then a mark, so neither takes the other's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

MARK = 8
_drawing = threading.RLock()


def marked(state: Any) -> Any:
    return torch.cat([state, state.new_zeros(MARK)])


@contextmanager
def on_host(generator: Any) -> Iterator[Any]:
    """Give a CPU generator that draws for a GPU's, as the CPU's kernels take no other."""
    host = torch._C.Generator()
    with _drawing:
        host.set_state(generator.get_state()[:-MARK])
        yield host
        generator.set_state(marked(host.get_state()))
