"""A forked process has none of its parent's threads, and hangs if it waits for one.

The user may start a library, and fork, before mldevices is imported. So Linux is asked.
"""

import os
from contextlib import suppress
from functools import cache

from mldevices.errors import DeviceError

_FORKED_WITHOUT_EXEC = 0x40


def _read(name: str) -> bytes:
    with open(f"/proc/self/{name}", "rb") as file:  # pathlib is slow to import.
        return file.read()


def is_forked() -> bool:
    return _is_forked(os.getpid())


@cache
def _is_forked(pid: int) -> bool:
    try:
        fields = _read("stat").rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def has_thread(prefix: bytes) -> bool:
    for task in os.listdir("/proc/self/task"):
        with suppress(OSError):  # It has just ended.
            if _read(f"task/{task}/comm").startswith(prefix):
                return True
    return False


def refusal(library: str) -> DeviceError:
    return DeviceError(
        f"{library} was started before this process forked, and can't work in the child. Start "
        "workers with multiprocessing.get_context('spawn'), or let them return host data and "
        "move it in the parent."
    )
