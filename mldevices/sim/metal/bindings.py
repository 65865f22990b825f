"""What lies under `torch.mps`: the names in `torch._C` that the hooks in runtime.cpp don't serve.

This is imported while torch is, so only `torch._C` can be used.
"""

import itertools
import os
import sys
from ctypes import PyDLL
from typing import Any, Self

from mldevices.sim import recorder
from mldevices.sim.settings import lacking, settings

_C: Any = sys.modules["torch._C"]
# As on a Mac, this is read as torch loads, and setting it later does nothing.
FALLS_BACK = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "") not in ("", "0")
_events: dict[int, Any] = {}
_numbers = itertools.count(1)
_synchronize_device = _C._mps_deviceSynchronize


class Stream(_C.Stream):
    """Newer versions of torch have several. Here all are one, so no wait is missed between them."""

    def __new__(cls, stream_id: int = 0) -> Self:
        stream: Self = super().__new__(cls, device="mps")
        return stream


def _synchronize() -> None:
    _synchronize_device()
    recorder.note_wait("synchronize", is_asked_for=True)


def _acquire_event(enable_timing: bool) -> int:
    number = next(_numbers)
    _events[number] = _C.Event("mps", enable_timing=enable_timing)
    return number


def _synchronize_event(number: int) -> None:
    _events[number].synchronize()
    recorder.note_wait("synchronize", is_asked_for=True)


def install(runtime: PyDLL) -> None:
    if ratio := os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO"):
        runtime.set_fraction(0, float(ratio))
    names = {
        "_has_mps": True,
        "_has_cuda": False,
        "_has_cudnn": False,
        "_mps_get_name": lambda: settings().profile.name,
        "_mps_get_core_count": lambda: 10,
        "_mps_deviceSynchronize": _synchronize,
        "_MPSStreamBase": Stream,
        "_mps_getCurrentStream": lambda: Stream(),
        "_mps_setStream": lambda stream: None,
        "_mps_sleep": lambda cycles: None,
        "_mps_acquireEvent": _acquire_event,
        "_mps_releaseEvent": _events.pop,
        "_mps_recordEvent": lambda number, *stream: _events[number].record(),
        "_mps_waitForEvent": lambda number, *stream: _events[number].wait(),
        "_mps_queryEvent": lambda number: _events[number].query(),
        "_mps_synchronizeEvent": _synchronize_event,
        "_mps_elapsedTimeOfEvents": lambda start, end: _events[start].elapsed_time(_events[end]),
        "_mps_isCaptureEnabled": lambda: False,
        "_mps_isCapturing": lambda: False,
        **dict.fromkeys(("_mps_startCapture", "_mps_stopCapture"), lacking("GPU traces")),
        **dict.fromkeys(
            ("_mps_compileShader", "_mps_loadMetalllib", "_mps_loadMetallibFromPath"),
            lacking("shaders"),
        ),
    }
    vars(_C).update(names)
    vars(_C).pop("_cuda_getDeviceCount", None)  # By this, torch tells a build with CUDA.
