"""What all simulated GPUs share in torch.

This module has what the kernels ask of each kind of GPU, and how a kernel is called.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mldevices.sim import recorder
from mldevices.sim.torch.rules import Rules

HOST = torch.device("cpu")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


class Gpu:
    """A tensor on the GPU and one on the CPU can be two faces of the same memory."""

    # Its type of device, and its dispatch key.
    type: str
    key: str
    # Its name in our messages.
    title: str
    rules: Rules
    # Whether it trains attention without keeping the table of scores.
    fuses_attention = True
    # Its error when it has no memory left, and the first words of that for `simulate(memory=)`.
    full = recorder.FULL
    memory_error: Callable[[str], Exception] = torch.OutOfMemoryError

    def place(self, device: torch.device) -> torch.device:
        """Return a device of this type with its index, or raise if there is no such GPU."""
        raise NotImplementedError

    def adopt(self, host: Tensor, device: torch.device) -> Tensor:
        """Return a tensor on `device` that takes over the memory of `host`."""
        raise NotImplementedError

    def expose(self, x: Tensor) -> Tensor:
        """Return a CPU tensor over the memory of a tensor on the GPU."""
        raise NotImplementedError

    def follow(self, x: Tensor, host: Tensor) -> None:
        """Give `x` the memory and shape that a kernel has given its exposed face."""
        raise NotImplementedError

    def generator(
        self, given: torch.Generator | None, device: torch.device
    ) -> torch.Generator | None:
        """Return the generator that a kernel is to draw from, or None for the CPU's default one.

        For one of the host's, it returns that.
        """
        raise NotImplementedError

    # A GPU whose copies are complete on return needs none of the next four.

    def wait(self, device: torch.device) -> None:
        """Have the host wait for the current stream of `device`."""

    def before_using(self, host: Tensor) -> None:
        """Finish the copies to a host tensor that the GPU is about to read or write."""

    def before_sending(self, host: Tensor, device: torch.device) -> None:
        """An upload with `non_blocking` is about to start."""

    def arriving(self, host: Tensor, device: torch.device, is_new: bool) -> Tensor:
        """Return the target of a copy from `device` that nothing has waited for."""
        return host

    def drawing(self, generator: torch.Generator) -> AbstractContextManager[torch.Generator]:
        """Give a CPU generator that draws for the GPU's, as the CPU's kernels take no other."""
        return drawing_on_host(generator)

    def face(self, x: Any) -> Any:
        is_here = isinstance(x, torch.Tensor) and not (x.is_cpu or x.is_meta)
        return self.expose(x) if is_here else x

    def counted(self, size: int) -> recorder.Allocation:
        """Return what counts against the open blocks of `simulate`, for as long as it is kept."""
        try:
            return recorder.Allocation(size, self.full)
        except MemoryError as error:
            raise self.memory_error(str(error)) from None


def with_flags_of(x: Tensor, host: Tensor) -> Tensor:
    host = host.conj() if x.is_conj() else host
    return host._neg_view() if x.is_neg() else host


def without_flags(host: Tensor) -> Tensor:
    """A lazy conjugate, negation or zero has no such values in its memory."""
    return host.clone() if host.is_conj() or host.is_neg() or host._is_zerotensor() else host


def operator(name: str) -> OpOverload:
    space, _, name = name.partition("::")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a kernel, and all that it calls, after a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@untraced
def as_kernel(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Call `function` out of the reach of the caller's modes. Its errors end at the user's line."""
    try:
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return function(*args, **kwargs)
    except Exception as error:
        recorder.end_at_user(error.with_traceback(None))
        raise


@untraced
def on_kernel_of(key: str, op: OpOverload, /, *args: object, **kwargs: object) -> Any:
    """Run another key's kernel on the tensors as they are. It must only call other operators, or
    edit sizes and strides."""
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return op._handle.redispatch_boxed(keys, *args, **kwargs)


# The state of the `sim` device's generator is a CPU generator's and this many bytes, so the two
# can't be mixed up.
MARK = 8
_drawing = threading.RLock()


def marked(state: Tensor) -> Tensor:
    return torch.cat([state, state.new_zeros(MARK)])


@contextmanager
def drawing_on_host(generator: torch.Generator) -> Iterator[torch.Generator]:
    host = torch._C.Generator()
    with _drawing:
        host.set_state(generator.get_state()[:-MARK])
        yield host
        generator.set_state(marked(host.get_state()))
