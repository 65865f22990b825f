"""NVIDIA's GPUs as NVML sees them, which opens no context and leaves CUDA usable after a fork."""

import os
import subprocess
import sys
from typing import Any

from mldevices.devices.drivers import MemoryInfo

_ASK_CUDA = """
import ctypes, os, uuid
cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
found, index = ctypes.create_string_buffer(16), 0
cuda.cuInit(0)
while not cuda.cuDeviceGetUuid(found, index):
    print(f"GPU-{uuid.UUID(bytes=found.raw)}")
    index += 1
"""


def survey() -> list[tuple[str, MemoryInfo]]:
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


def _is_partitioned(nvml: Any, uuid: str) -> bool:
    """Return whether MIG is on. CUDA then sees an instance, and NVML the whole GPU."""
    try:
        mode, _ = nvml.nvmlDeviceGetMigMode(nvml.nvmlDeviceGetHandleByUUID(uuid))
    except nvml.NVMLError:  # Most GPUs have no MIG.
        return False
    return bool(mode) and not uuid.startswith("MIG-")


def _memory(nvml: Any, uuid: str) -> MemoryInfo:
    info = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(uuid))
    return MemoryInfo(info.free, info.total)


def _visible(nvml: Any) -> list[str]:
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
