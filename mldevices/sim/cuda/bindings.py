"""What lies under `torch.cuda`: a CUDA build's names in `torch._C`, and a few changes to Python.

This is imported while torch is, so at first only `torch._C` can be used.
"""

from __future__ import annotations

import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from ctypes import PyDLL
from functools import wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, Self

from mldevices.devices.hooks import when_imported
from mldevices.sim import recorder
from mldevices.sim.cuda import settings

if TYPE_CHECKING:
    from torch import Tensor

torch: Any = sys.modules["torch"]
_C: Any = sys.modules["torch._C"]
_SETTINGS = settings()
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


def lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"Simulated CUDA has no {what}.")

    return refuse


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
    """Those of an A100."""

    def __init__(self, gpu: int) -> None:
        super().__init__(
            name="Simulated GPU",
            gcnArchName="Simulated GPU",
            major=8,
            minor=0,
            total_memory=_SETTINGS.memory,
            multi_processor_count=108,
            max_threads_per_multi_processor=2048,
            regs_per_multiprocessor=65536,
            shared_memory_per_block=48 << 10,
            shared_memory_per_multiprocessor=164 << 10,
            shared_memory_per_block_optin=163 << 10,
            max_threads_per_block=1024,
            clock_rate=1_410_000,
            memory_clock_rate=1_593_000,
            memory_bus_width=5120,
            pci_bus_id=gpu,
            pci_device_id=0,
            pci_domain_id=0,
            warp_size=32,
            L2_cache_size=40 << 20,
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
            raise RuntimeError("No CUDA GPUs are available")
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

    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    names = {
        "_has_cuda": True,
        "_has_cudnn": True,
        "_cudnn": SimpleNamespace(
            is_cuda=True,
            getVersionInt=lambda: 91500,
            getRuntimeVersion=lambda: (9, 15, 0),
            getCompileVersion=lambda: (9, 15, 0),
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
        "_cuda_getArchFlags": lambda: "sm_80",
        "_cuda_getCompiledVersion": lambda: 13000,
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
            cudaGetErrorString=lambda code: f"CUDA error {code}",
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


def patch_python() -> None:
    """Change what is needed in torch's Python, and in Triton's, once torch is imported."""
    if not torch.version.cuda:
        torch.version.cuda = "13.0"  # Code parses it once CUDA is available.
        for name in "Float Double Half BFloat16 Byte Char Short Int Long Bool".split():  # noqa: SIM905
            setattr(torch.cuda, f"{name}Tensor", _OldType.like(f"{name}Tensor"))
    torch.set_default_tensor_type = _with_cudas_types(torch.set_default_tensor_type)
    _profile_only_the_host(torch.autograd.profiler.profile)
    torch.cuda._device_count_nvml = lambda: -1  # It means that NVML doesn't know.
    torch.cuda._get_pynvml_handler = lacking("sensors, and no other figures of NVML")
    torch.cuda.list_gpu_processes = torch.cuda.memory.list_gpu_processes = lacking("NVML")
    for name in {"MemPool", "GreenContext", "LocalizedAllocator"} & set(vars(torch.cuda)):
        getattr(torch.cuda, name).__new__ = lacking(name)
    torch.cuda.nccl.is_available = lambda tensors: False
    torch.UntypedStorage._share_cuda_ = lacking("sharing of tensors between processes")
    when_imported("torch._inductor.compile_fx", _replace_inductor)
    when_imported("torch.utils.cpp_extension", _refuse_extensions)
    when_imported("triton.runtime.jit", _refuse_triton)


def _profile_only_the_host(profile: Any) -> None:
    """There are no kernels to time, and torch would complain of that at each operator."""
    start = profile.__init__

    @wraps(start)
    def start_on_host(self: Any, *args: object, **kwargs: object) -> None:
        start(self, *args, **{**kwargs, "use_cpu": True})
        activities = torch.profiler.ProfilerActivity
        if getattr(self, "use_device", None) == "cuda":
            self.profiler_kind = torch.autograd.ProfilerState.KINETO
            self.kineto_activities = self.kineto_activities - {activities.CUDA}

    profile.__init__ = start_on_host


def _with_cudas_types(set_type: Callable[[object], None]) -> Callable[[object], None]:
    is_on_cuda = False

    @wraps(set_type)
    def set_default_tensor_type(cls: Any) -> None:
        nonlocal is_on_cuda
        name = cls if isinstance(cls, str) else cls.__name__
        is_cudas = name.startswith("torch.cuda.") or getattr(cls, "is_cuda", False) is True
        set_type(f"torch.{name.rpartition('.')[2]}" if is_cudas else cls)
        if is_cudas or is_on_cuda:
            torch.set_default_device("cuda" if is_cudas else None)
        is_on_cuda = is_cudas

    return set_default_tensor_type


class _OldType(type):
    """`torch.cuda.FloatTensor` and its like, which a CPU build refuses to call."""

    @classmethod
    def like(cls, name: str) -> type:
        on_host = getattr(torch, name)
        facts = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True}
        return cls(f"torch.cuda.{name}", (), facts)  # `Tensor.type` goes by this name.

    def __call__(cls: Any, *args: object, device: object = None) -> Tensor:
        return cls.on_host(*args).cuda(device)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.type() == cls.__name__


def _replace_inductor() -> None:
    """Dynamo and AOTAutograd trace as they always do. The graphs that they give run eagerly."""
    from torch._dynamo.backends.debugging import aot_eager, boxed_nop
    from torch._inductor.virtualized import V

    def as_it_is(graph: Any, inputs: object) -> object:
        # The trace has CUDA's strides, and the CPU's kernels may give others.
        aten = torch.ops.aten
        for node in graph.graph.nodes:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        graph.recompile()
        return boxed_nop(graph, inputs)

    def compile_fx(graph: object, inputs: object, *args: object, **options: object) -> object:
        if V.aot_compilation is True:
            lacking("AOTInductor")()
        return aot_eager(graph, inputs, fw_compiler=as_it_is, bw_compiler=as_it_is)

    inductor: Any = sys.modules["torch._inductor.compile_fx"]
    inductor.compile_fx = compile_fx


def _refuse_extensions() -> None:
    extensions: Any = sys.modules["torch.utils.cpp_extension"]
    extensions._join_cuda_home = lacking("CUDA extensions")


def _refuse_triton() -> None:
    sys.modules["triton.runtime.jit"].JITFunction.run = lacking("Triton kernels")
