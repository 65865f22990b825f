"""``gpu_device("free")``: the emptiest device that no other process has claimed.

A claim is a lock on an empty file in the temporary folder, so the system ends it with its process.
A device has a numbered file for each claim. Nothing is ever written to one, or removed.
"""

import itertools
import os
import re
import stat
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from mldevices.devices import detection
from mldevices.devices.drivers import MemoryInfo, claimed
from mldevices.devices.named import device_beside
from mldevices.devices.options import options_of
from mldevices.devices.places import MASKS
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, format_bytes, quote, summarize, warn

# The id of the process that has locked each path. It must not open that file again to test the
# lock, as closing any descriptor of a file drops the process's lock on it.
_mine: dict[str, int] = {}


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
    """Count the claims on a device. `key` names it in the same way in every process."""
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
            continue  # A file that we can't open is neither a claim nor a vacancy.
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


_lock = threading.Lock()
# For the first device of a backend: the index that was chosen, and the bytes that it had to have.
_chosen: dict[Device, tuple[int, int]] = {}


class Candidate(NamedTuple):
    device: Device
    # A name that is the same in every process, whichever devices each can see.
    key: str
    memory: MemoryInfo

    @property
    def room(self) -> float:
        """The free bytes, or the best bound that the driver gives."""
        return next((size for size in self.memory if size is not None), float("inf"))


def parse_size(size: object, name: str = "min_memory") -> int:
    found = re.fullmatch(r"(\d{1,20}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not found:
        raise DeviceError(f'{name}={quote(size)} is not a size. Pass bytes, or such as "8GiB".')
    base = 1024 if found[3] else 1000
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))


def survey(devices: Sequence[Device]) -> list[Candidate]:
    """Return the memory of some devices of one backend."""
    gpus = _survey_nvidia() if devices and devices[0].backend == "cuda" else []
    if all(dev.index < len(gpus) for dev in devices):
        return [Candidate(dev, *gpus[dev.index]) for dev in devices]
    return [Candidate(dev, _key(dev), dev.memory_info()) for dev in devices]


def _key(dev: Device) -> str:
    name = str(dev.index)
    for variables in MASKS.get(dev.backend, ()):
        listed = next(filter(None, map(os.environ.get, variables)), "").split(",")
        if name.isdecimal() and int(name) < len(listed):
            name = listed[int(name)].strip() or name
    return f"{dev._spec.partition(':')[0]}-{name}"


def choose(dev: Device, indices: Sequence[int], min_memory: object, claim: bool) -> Device:
    """Return the freest device of the backend of `dev`, with its options."""
    least = 0 if min_memory is None else parse_size(min_memory)
    if dev.backend == "cpu" or not indices:
        return dev
    if (
        dev._default_library
        and (found := detection.probe(dev._default_library, dev.backend)).automatic
    ):
        indices = found.automatic  # An OpenCL CPU has more memory than the GPUs beside it.
    devices = {i: device_beside(dev, i, options_of(dev.adaptor)) for i in indices}
    with _lock:
        index, checked = _chosen.get(devices[indices[0]], (-1, -1))
        if index in devices and least <= checked:
            return devices[index]
        if index in devices:
            _with_room(survey([devices[index]]), least)
        else:
            index = _least_claimed(_with_room(survey(list(devices.values())), least), claim).index
        if claim:
            _chosen[devices[indices[0]]] = index, least
            claimed.add(devices[index]._place)
    return devices[index]


def _with_room(candidates: list[Candidate], least: int) -> list[Candidate]:
    fitting = [candidate for candidate in candidates if candidate.room >= least]
    if fitting:
        return fitting
    sizes = ", ".join(f"{c.device} has {format_bytes(c.room)}" for c in candidates)
    raise DeviceError(
        f"No device has {format_bytes(least)} free: {sizes}. Wait for one, or lower min_memory."
    )


def _least_claimed(candidates: list[Candidate], claim: bool) -> Device:
    best = max(candidates, key=lambda candidate: candidate.room)
    try:
        while True:
            seen = [(look(candidate.key), candidate) for candidate in candidates]
            found, best = min(seen, key=lambda pair: (pair[0].live, -pair[1].room))
            if not claim or found.vacancy is None or take(found.vacancy):
                break
    except OSError as error:
        warn(
            f"{best.device} could not be claimed, so another job may choose it: {summarize(error)}"
        )
    return best.device


# NVIDIA's GPUs as NVML sees them, which opens no context and leaves CUDA usable after a fork.

_ASK_CUDA = """
import ctypes, os, uuid
cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
found, index = ctypes.create_string_buffer(16), 0
cuda.cuInit(0)
while not cuda.cuDeviceGetUuid(found, index):
    print(f"GPU-{uuid.UUID(bytes=found.raw)}")
    index += 1
"""


def _survey_nvidia() -> list[tuple[str, MemoryInfo]]:
    """Return the UUID and memory of each GPU, in the order of this process's CUDA indices.

    The list is empty if NVML can't tell.
    """
    try:
        import pynvml
    except ImportError:
        return []
    try:
        pynvml.nvmlInit()
        try:
            uuids = _visible(pynvml)
            if any(_is_partitioned(pynvml, uuid) for uuid in uuids):
                return []
            return [(uuid, _memory(pynvml, uuid)) for uuid in uuids]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def _is_partitioned(nvml: ModuleType, uuid: str) -> bool:
    """Return whether MIG is on. CUDA then sees an instance, and NVML the whole GPU."""
    try:
        mode, _ = nvml.nvmlDeviceGetMigMode(nvml.nvmlDeviceGetHandleByUUID(uuid))
    except nvml.NVMLError:  # Most GPUs have no MIG.
        return False
    return bool(mode) and not uuid.startswith("MIG-")


def _memory(nvml: ModuleType, uuid: str) -> MemoryInfo:
    info = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(uuid))
    return MemoryInfo(info.free, info.total)


def _visible(nvml: ModuleType) -> list[str]:
    handles = list(map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())))
    alike = len(set(map(nvml.nvmlDeviceGetName, handles))) < 2
    if not alike and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA puts the fastest first, and must start to say which that is.
        command = [sys.executable, "-I", "-S", "-c", _ASK_CUDA]
        return subprocess.run(command, capture_output=True, text=True).stdout.split()
    uuids = list(map(nvml.nvmlDeviceGetUUID, handles))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return uuids
    visible = []
    for entry in map(str.strip, listed.split(",")):
        named = [u for i, u in enumerate(uuids) if entry == str(i) or u.startswith(entry)]
        if len(named) != 1 and not entry.startswith("MIG-"):
            break  # CUDA also stops at the first entry that names no GPU.
        visible += named or [entry]
    return visible
