"""What lies under `torch.cuda`: a CUDA or ROCm build's names in `torch._C`.

This is imported while torch is, so only `torch._C` can be used.
"""

from __future__ import annotations

import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from ctypes import PyDLL
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from mldevices.sim import recorder
from mldevices.sim.settings import lacking, settings

if TYPE_CHECKING:
    from torch import Tensor

torch: Any = sys.modules["torch"]
_C: Any = sys.modules["torch._C"]
_SETTINGS = settings()
_PROFILE = _SETTINGS.profile
_IS_ROCM = _PROFILE.backend == "rocm"
_COUNT = len(_SETTINGS.visible_gpus())
# The process in which CUDA was started. As with the real one, a fork can't use it.
_started_in: list[int] = []

_DOING_NOTHING = """_cuda_emptyCache _cuda_ipc_collect _cuda_sleep _cuda_clearCublasWorkspaces
    _cuda_set_cudnn_benchmark_limit _host_emptyCache _accelerator_emptyHostCache
    _cuda_resetPeakHostMemoryStats _cuda_resetAccumulatedHostMemoryStats
    _set_cached_tensors_enabled"""
# By name: what needs it.
_LACKING = {
    "_graph_pool_handle": "CUDA graphs",
    "_cuda_memorySnapshot": "memory snapshots",
    "_cuda_record_memory_history": "memory snapshots",
    "_cuda_record_memory_history_legacy": "memory snapshots",
    "_cuda_getCurrentBlasHandle": "cuBLAS",
    "_cuda_getStreamFromExternal": "streams of other libraries",
    "_cuda_cudaCachingAllocator_raw_alloc": "raw allocations",
    "_cuda_getCurrentSolverHandle": "cuSOLVER",
    "_cuda_cudaCachingAllocator_enable": "allocator without a cache",
    "_cuda_changeCurrentAllocator": "pluggable allocators",
    "_cuda_cudaCachingAllocator_raw_delete": "raw allocations",
    "_cuda_customAllocator": "pluggable allocators",
    "_cuda_jiterator_compile_and_launch_kernel": "kernels that are written in CUDA",
}


def is_in_bad_fork() -> bool:
    return bool(_started_in) and _started_in[0] != os.getpid()


class Stream(_C.Stream):
    def __new__(cls, priority: int = 0, **identity: object) -> Self:
        if "stream_ptr" in identity:
            lacking("streams of other libraries")()
        stream: Self = super().__new__(cls, **identity or {"device": "cuda"})
        stream.priority = priority
        return stream

    @property
    def cuda_stream(self) -> int:
        return int(self.stream_id)

    def synchronize(self) -> None:
        super().synchronize()
        recorder.note_wait("synchronize")

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


def _plain(stream: Any) -> object:
    """`torch.Event` takes only `torch.Stream` itself."""
    stream = torch.cuda.current_stream() if stream is None else stream
    return _C.Stream(stream.stream_id, stream.device_index, stream.device_type)


def _synchronize() -> None:
    _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex())
    recorder.note_wait("synchronize", is_asked_for=True)


class Event(_C.Event):
    _at: float | None

    def __new__(cls, enable_timing: bool = False, **options: object) -> Self:
        event: Self = super().__new__(cls, device="cuda")
        event._is_timed, event._at = enable_timing, None
        return event

    def record(self, stream: object = None) -> None:
        self._at = time.perf_counter()
        super().record(_plain(stream))

    def wait(self, stream: object = None) -> None:
        super().wait(_plain(stream))

    def elapsed_time(self, end: Event) -> float:
        """torch's own takes no subclass."""
        if not (self._is_timed and end._is_timed and self._at and end._at):
            raise ValueError("Both events must have enable_timing=True, and have been recorded.")
        return float(1000 * (end._at - self._at))

    @property
    def cuda_event(self) -> int:
        return int(self.event_id)

    def synchronize(self) -> None:
        super().synchronize()
        recorder.note_wait("synchronize", is_asked_for=True)


class Properties(SimpleNamespace):
    def __init__(self, gpu: int) -> None:
        assert _PROFILE.chip
        super().__init__(
            name=_PROFILE.name,
            gcnArchName=f"{_PROFILE.architecture}:sramecc+:xnack-" if _IS_ROCM else _PROFILE.name,
            total_memory=_SETTINGS.memory,
            **_PROFILE.chip._asdict(),
            regs_per_multiprocessor=65536,
            max_threads_per_block=1024,
            pci_bus_id=gpu,
            pci_device_id=0,
            pci_domain_id=0,
            is_integrated=0,
            is_multi_gpu_board=0,
            uuid=uuid.UUID(int=gpu),
        )


def _set_device(gpu: int) -> None:
    if gpu >= 0:
        _C._accelerator_setDeviceIndex(gpu)


def _exchange_device(gpu: int) -> int:
    return -1 if gpu < 0 else int(_C._accelerator_exchangeDevice(gpu))


def _current_stream(gpu: int) -> tuple[int, int, int]:
    stream = _C._accelerator_getStream(gpu)
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    identity = {"stream_id": stream_id, "device_index": device_index, "device_type": device_type}
    _C._accelerator_setStream(_C.Stream(**identity))


def _memory_stats(gpu: int) -> dict[str, object]:
    stats = _C._accelerator_getDeviceStats(gpu)
    none = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    by_pool = dict.fromkeys(("all", "small_pool", "large_pool"), none)
    unused = dict.fromkeys(("segment", "active", "inactive_split", "inactive_split_bytes"), by_pool)
    sizes = {"allocation": by_pool, "requested_bytes": stats["allocated_bytes"]}
    return {**unused, "oversize_allocations": none, "oversize_segments": none, **stats, **sizes}


def _set_sync_debug_mode(mode: int) -> None:
    recorder.process.sync_debug_mode = mode


# For `DataParallel`.


def _broadcast(x: Tensor, gpus: list[int]) -> list[Tensor]:
    return [x.detach().cuda(gpu) for gpu in gpus]


def _broadcast_coalesced(xs: list[Tensor], gpus: list[int], size: int) -> list[list[Tensor]]:
    return [[x.detach().cuda(gpu) for x in xs] for gpu in gpus]


def _scatter(
    x: Tensor, gpus: list[int], sizes: Sequence[int] | None, dim: int, streams: object
) -> list[Tensor]:
    pieces = x.split(list(sizes), dim) if sizes else x.chunk(len(gpus), dim)
    return [piece.cuda(gpu, non_blocking=True) for piece, gpu in zip(pieces, gpus)]


def _gather(xs: list[Tensor], dim: int, gpu: int | None) -> Tensor:
    return torch.cat([x.cpu() if gpu == -1 else x.cuda(gpu) for x in xs], dim)


def install(runtime: PyDLL) -> None:
    def start() -> None:
        if not _COUNT:
            raise RuntimeError(f"No {_PROFILE.runtime} GPUs are available")
        _started_in.append(os.getpid())
        # torch asks again whether CUDA has started while it makes a generator.
        torch.cuda._tls.is_initializing = True
        generators = tuple(_C.Generator(f"cuda:{gpu}") for gpu in range(_COUNT))
        for gpu, generator in enumerate(generators):
            generator.seed()
            runtime.set_default_generator(gpu, generator._cdata)
        torch.cuda.default_generators, torch.cuda._get_device_properties = generators, Properties

    def nothing() -> Callable[..., None]:
        return lambda *args, **kwargs: None  # torch.compile can't take one function by two names.

    dnn = (3, 5, 1) if _IS_ROCM else (9, 15, 0)  # The version of MIOpen, or of cuDNN.
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    names = {
        "_has_cuda": True,
        "_has_cudnn": True,
        "_cudnn": SimpleNamespace(
            is_cuda=not _IS_ROCM,
            getVersionInt=lambda: 3_005_001 if _IS_ROCM else 91500,
            getRuntimeVersion=lambda: dnn,
            getCompileVersion=lambda: dnn,
        ),
        "_cuda_get_cudnn_benchmark_limit": lambda: 10,
        "_cuda_setMemoryFraction": lambda fraction, gpu: runtime.set_fraction(gpu, fraction),
        "_cuda_getMemoryFraction": lambda gpu: runtime.get_fraction(gpu),
        "_cuda_init": start,
        "_cuda_isInBadFork": is_in_bad_fork,
        "_cuda_getDeviceCount": lambda: _COUNT,
        "_cuda_getDevice": lambda: _C._accelerator_getDeviceIndex(),
        "_cuda_setDevice": _set_device,
        "_cuda_exchangeDevice": _exchange_device,
        "_cuda_maybeExchangeDevice": lambda gpu: _exchange_device(gpu),
        "_cuda_hasPrimaryContext": lambda gpu: bool(_started_in),
        "_cuda_canDeviceAccessPeer": lambda gpu, other: gpu != other,
        "_cuda_getArchFlags": lambda: _PROFILE.architecture,
        "_cuda_getCompiledVersion": lambda: 702 if _IS_ROCM else 13000,
        "_CudaDeviceProperties": Properties,
        "_CudaStreamBase": Stream,
        "_CudaEventBase": Event,
        "_cuda_getCurrentStream": _current_stream,
        "_cuda_getCurrentRawStream": lambda gpu: _current_stream(gpu)[0],
        "_cuda_getDefaultStream": lambda gpu: (0, *_current_stream(gpu)[1:]),
        "_cuda_setStream": _set_stream,
        "_cuda_isCurrentStreamCapturing": lambda: False,
        "_cuda_synchronize": _synchronize,
        "_cuda_set_sync_debug_mode": _set_sync_debug_mode,
        "_cuda_get_sync_debug_mode": lambda: recorder.process.sync_debug_mode,
        "_cuda_memoryStats": _memory_stats,
        "_cuda_resetPeakMemoryStats": lambda gpu: _C._accelerator_resetPeakStats(gpu),
        "_cuda_resetAccumulatedMemoryStats": lambda gpu: _C._accelerator_resetAccumulatedStats(gpu),
        "_cuda_hostMemoryStats": dict,
        "_nccl_version": lambda: (2 << 32) + (28 << 16) + 9,
        "_nccl_version_suffix": lambda: b"",
        "_cuda_CUDAAllocator_AllocatorState": type("AllocatorState", (), {}),
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cudart": SimpleNamespace(
            cudaMemGetInfo=lambda gpu: _C._accelerator_getMemoryInfo(gpu),
            cudaProfilerStart=lambda: 0,
            cudaProfilerStop=lambda: 0,
            cudaError=type("cudaError", (int,), {"success": 0}),
            cudaGetErrorString=lambda code: f"{_PROFILE.runtime} error {code}",
            cudaHostRegister=lacking("pinning of memory in place"),
        ),
        "_nvtx": SimpleNamespace(**{name: lambda *args: 0 for name in marks}),
        "_CUDAGraph": type("_CUDAGraph", (), {"__new__": lacking("CUDA graphs")}),
        "_broadcast": _broadcast,
        "_broadcast_coalesced": _broadcast_coalesced,
        "_scatter": _scatter,
        "_gather": _gather,
        **{name: nothing() for name in _DOING_NOTHING.split()},
        **{name: lacking(what) for name, what in _LACKING.items()},
    }
    vars(_C).update(names)
