"""The GPUs that ``mldevices sim --like`` can be, as their drivers describe them."""

from typing import NamedTuple

from mldevices.devices.places import TORCH_TYPES

MOST_GPUS = 16  # As in runtime.cpp.
# By backend: its name in our messages, and in torch's.
_NAMES = {"cuda": ("CUDA", "CUDA"), "rocm": ("ROCm", "HIP"), "metal": ("Metal", "MPS backend")}


class Chip(NamedTuple):
    """Those fields of `torch.cuda.get_device_properties` that differ between models."""

    major: int
    minor: int
    multi_processor_count: int
    max_threads_per_multi_processor: int
    shared_memory_per_block: int
    shared_memory_per_block_optin: int
    shared_memory_per_multiprocessor: int
    L2_cache_size: int
    clock_rate: int
    memory_clock_rate: int
    memory_bus_width: int
    warp_size: int


class Profile(NamedTuple):
    backend: str
    name: str
    memory: int
    # What kernels are compiled for.
    architecture: str = ""
    chip: Chip | None = None
    # The kind of float8 that `torch._scaled_mm` takes, if any.
    float8: tuple[str, ...] = ()

    @property
    def type(self) -> str:
        return TORCH_TYPES[self.backend]

    @property
    def title(self) -> str:
        return _NAMES[self.backend][0]

    @property
    def runtime(self) -> str:
        return _NAMES[self.backend][1]

    @property
    def capability(self) -> tuple[int, int]:
        return (self.chip.major, self.chip.minor) if self.chip else (0, 0)


K, M, G = 1 << 10, 1 << 20, 1 << 30
_A100 = Chip(8, 0, 108, 2048, 48 * K, 163 * K, 164 * K, 40 * M, 1_410_000, 1_593_000, 5120, 32)
_T4 = Chip(7, 5, 40, 1024, 48 * K, 64 * K, 64 * K, 4 * M, 1_590_000, 5_001_000, 256, 32)
_H100 = Chip(9, 0, 132, 2048, 48 * K, 227 * K, 228 * K, 50 * M, 1_980_000, 2_619_000, 5120, 32)
_MI300X = Chip(9, 4, 304, 2048, 64 * K, 64 * K, 64 * K, 4 * M, 2_100_000, 1_300_000, 8192, 64)
PROFILES = {
    "cuda": Profile("cuda", "Simulated GPU", 80 * G, "sm_80", _A100),
    "t4": Profile("cuda", "Tesla T4", 15 * G, "sm_75", _T4),
    "h100": Profile(
        "cuda", "NVIDIA H100 80GB HBM3", 80 * G, "sm_90", _H100, ("float8_e4m3fn", "float8_e5m2")
    ),
    "rocm": Profile(
        "rocm",
        "AMD Instinct MI300X",
        192 * G,
        "gfx942",
        _MI300X,
        ("float8_e4m3fnuz", "float8_e5m2fnuz"),
    ),
    "metal": Profile("metal", "Apple M2", 16 * G),
}
