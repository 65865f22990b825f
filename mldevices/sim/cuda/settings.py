"""What the launcher tells the processes that it starts."""

import json
import os
from typing import NamedTuple

from mldevices.extensions import SIMULATOR

MOST_GPUS = 16  # As in runtime.cpp.


class Settings(NamedTuple):
    gpus: int
    # The bytes of each GPU.
    memory: int
    report: bool
    # The folder for compiled code, and the one in which each process leaves its figures.
    cache: str
    results: str

    def variables(self) -> dict[str, str]:
        return {SIMULATOR.cuda_variable: json.dumps(self)}

    def visible_gpus(self) -> int:
        """The launcher empties this variable, to hide real GPUs. Others may set it to choose."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "")
        if not listed:
            return self.gpus
        count = 0
        for index in listed.split(","):
            if not (index.isdecimal() and int(index) < self.gpus):
                break
            count += 1
        return min(count, self.gpus)


def current() -> Settings:
    return Settings(*json.loads(os.environ[SIMULATOR.cuda_variable]))
