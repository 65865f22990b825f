"""Which devices live processes have claimed.

A claim is a lock on an empty file in the temporary folder, so the system ends it with its process.
A device has a numbered file for each claim. Nothing is ever written to one, or removed.
"""

import itertools
import os
import re
import stat
import tempfile
from typing import NamedTuple

from mldevices.devices.hardware.places import Place

# By path: the process that locked a file. Closing any descriptor of it would drop that lock.
_mine: dict[str, int] = {}
# The places that `gpu_device("free")` has given to this process.
chosen: set[Place] = set()


class Claims(NamedTuple):
    """A device's live claims, and the file for the next."""

    live: int
    vacancy: str | None


def _open(path: str, flags: int = 0) -> int:
    file = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | flags, 0o666)
    if not stat.S_ISREG(os.fstat(file).st_mode):
        os.close(file)
        raise PermissionError(path)
    return file


def _is_locked(file: int) -> bool:
    try:
        os.lockf(file, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(file)
    return False


def look(key: str) -> Claims:
    """Count the claims on the device that has this name in every process."""
    if not hasattr(os, "lockf"):
        return Claims(0, None)
    stem = os.path.join(
        tempfile.gettempdir(), f"mldevices-claim-{re.sub(r'[^0-9A-Za-z]', '-', key)}"
    )
    live, vacancy = 0, None
    for slot in itertools.count():
        path = f"{stem}.{slot}"
        if not os.path.lexists(path):
            break
        try:
            locked = _mine.get(path) == os.getpid() or _is_locked(_open(path))
        except OSError:
            continue  # It is somebody else's, and no claim.
        live += locked
        vacancy = vacancy or (None if locked else path)
    return Claims(live, vacancy or path)


def take(path: str) -> bool:
    """Claim a vacancy for the life of this process. Return False if another was first."""
    try:
        if os.path.lexists(path):
            file = _open(path)
        else:
            file = _open(path, os.O_CREAT | os.O_EXCL)
            os.fchmod(file, 0o666)  # Other users must be able to lock it after us.
    except FileExistsError:
        return False
    try:
        os.lockf(file, os.F_TLOCK, 0)
    except OSError as error:
        os.close(file)
        if isinstance(error, BlockingIOError | PermissionError):
            return False
        raise
    _mine[path] = os.getpid()
    return True
