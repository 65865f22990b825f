"""torch's and CuPy's own calls for streams and pinned memory, on a real GPU or the stand-in."""

import contextlib

import numpy as np

import mldevices as md
from support import CUDA_STANDIN, GPU_TARGETS, device_or_skip, need

torch = need("torch")
if CUDA_STANDIN:
    import cuda_standin


def settle():
    for target in GPU_TARGETS:
        if target.startswith("torch@cuda"):
            torch.cuda.synchronize(target.partition("@")[2])


@contextlib.contextmanager
def logged():
    """Yield a list that holds, after the block, what the stand-in did during it."""
    entries = []
    cuda_standin.take_log()
    yield entries
    entries += cuda_standin.take_log()


def count(log, action, what=None):
    return sum(entry.action == action and what in (None, entry.what) for entry in log)


class Gpu:
    """In its `with` block the GPU is current, as CuPy's own calls need."""

    def __init__(self, spec):
        self.dev = device_or_skip(f"{self.library}@{spec}")
        self.index = self.dev.index
        self.home = md.cpu_device()

    def __enter__(self):
        self._block = self._device_block()
        self._block.__enter__()
        return self

    def __exit__(self, *error):
        self._block.__exit__(*error)

    def queue_compute(self):
        """Keep the current stream busy: for half a second, or on the stand-in until a wait."""
        if CUDA_STANDIN:
            return cuda_standin.queue_compute(self.stream_handle())
        handle = self.stream_handle()
        stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)

    def read_elsewhere(self, x):
        """Return the values of a contiguous array, on a stream that waits for no other."""
        with self.new_stream():
            return self.read(x)


class Torch(Gpu):
    library = "torch"

    def _device_block(self):
        return torch.cuda.device(self.index)

    def stream_handle(self):
        return torch.cuda.current_stream().cuda_stream

    def is_busy(self):
        return not torch.cuda.current_stream().query()

    def new_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    def host(self, a, pinned=False):
        x = torch.from_numpy(a.copy(order="K"))
        return torch.empty_like(x, pin_memory=True).copy_(x) if pinned else x

    def put(self, a):
        return torch.from_numpy(a).cuda()

    def read(self, x):
        return x.cpu().numpy()

    def copy_later(self, target, source):
        target.copy_(source)

    def address(self, x):
        return x.data_ptr()


class CuPy(Gpu):
    library = "cupy"

    def _device_block(self):
        self.cupy = need("cupy")
        return self.cupy.cuda.Device(self.index)

    def stream_handle(self):
        return self.cupy.cuda.get_current_stream().ptr

    def is_busy(self):
        return not self.cupy.cuda.get_current_stream().done

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def host(self, a, pinned=False):
        x = need("cupyx").empty_pinned(a.size, a.dtype) if pinned else np.empty(a.size, a.dtype)
        x = np.ndarray(a.shape, a.dtype, x, strides=a.copy(order="K").strides)
        x[...] = a
        return x

    def put(self, a):
        return self.cupy.asarray(a, blocking=True)

    def read(self, x):
        return self.cupy.asnumpy(x)

    def copy_later(self, target, source):
        target.data.copy_from_device_async(source.data, source.nbytes)

    def address(self, x):
        return x.data.ptr


LIBRARIES = {"torch": Torch, "cupy": CuPy}
