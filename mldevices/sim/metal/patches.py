"""What a Mac's Python does otherwise than Linux's, and that packages go by."""

import multiprocessing
import platform
from typing import Any

import torch

from mldevices.sim.torch.native import set_build


def patch() -> None:
    set_build("")
    platform.processor = lambda: "arm"  # Lightning asks this before it will use Metal.
    # `set_start_method` would leave the program no choice of its own.
    contexts: Any = multiprocessing.context
    contexts._default_context._default_context = multiprocessing.get_context("spawn")
    if torch.distributed.is_available():
        torch.distributed.distributed_c10d._NCCL_AVAILABLE = False

    share = torch.UntypedStorage._share_fd_cpu_

    def share_as_a_mac_does(storage: torch.UntypedStorage) -> object:
        return storage._share_filename_cpu_() if storage.device.type == "mps" else share(storage)

    torch.UntypedStorage._share_fd_cpu_ = share_as_a_mac_does
