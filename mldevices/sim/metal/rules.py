"""What Metal refuses of an operator that it has a kernel for."""

from functools import partial

import torch
from torch import Tensor

from mldevices.sim.metal import texts
from mldevices.sim.profiles import Profile
from mldevices.sim.torch.rules import WAITING, Argument, Given, Rule, Rules, by_operator

_HALVES = {torch.float16, torch.bfloat16, torch.chalf}


def _pools_evenly(name: str, given: Given, device: torch.device) -> None:
    sizes = list(zip(given["self"].shape[-2:], given["output_size"]))
    if not all(old and new for old, new in sizes):
        return
    is_down = all(old >= new for old, new in sizes)
    if not is_down and any(old > new for old, new in sizes):
        raise RuntimeError(texts.POOL_OF_TWO_MINDS)
    if name != "adaptive_max_pool2d" and any(max(pair) % min(pair) for pair in sizes):
        raise RuntimeError(texts.POOL_DOWN if is_down else texts.POOL_UP)


def _convolves(name: str, given: Given, device: torch.device) -> None:
    x = given["input"]
    if not (x.is_floating_point() or x.is_complex()):
        raise RuntimeError(texts.CONVOLUTION_OF_INTEGERS)
    if given["transposed"] and x.dim() == 5 and x.dtype in _HALVES:
        raise RuntimeError(texts.CONVOLUTION_OF_HALVES)


def _keeps_halves(name: str, given: Given, device: torch.device) -> None:
    if given["half_to_float"]:
        raise RuntimeError(texts.SOFTMAX_TO_FLOAT)


def _transforms_few_axes(name: str, given: Given, device: torch.device) -> None:
    if len(given["dim"]) > 4:
        raise RuntimeError(texts.FFT_DIMENSIONS.format(len(given["dim"])))


def _is_real(text: str, name: str, given: Given, device: torch.device) -> None:
    if next(iter(given.values())).is_complex():
        raise RuntimeError(text)


# Each rule, with one of its texts and its operators.
_BY_ARGUMENT: list[tuple[str, Rule, tuple[str, ...]]] = [
    (
        texts.POOL_DOWN,
        _pools_evenly,
        ("adaptive_avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d"),
    ),
    (texts.CONVOLUTION_OF_HALVES, _convolves, ("convolution",)),
    (texts.SOFTMAX_TO_FLOAT, _keeps_halves, ("_softmax",)),
    (texts.FFT_DIMENSIONS, _transforms_few_axes, ("_fft_r2c", "_fft_c2r", "_fft_c2c")),
    *(
        (text, partial(_is_real, text), (name,))
        for text, name in (
            (texts.COMPLEX_CHOLESKY_INVERSE, "cholesky_inverse"),
            (texts.COMPLEX_LU, "linalg_lu_factor_ex"),
            (texts.COMPLEX_QR, "linalg_qr"),
            (texts.COMPLEX_TRIANGULAR, "linalg_solve_triangular"),
        )
    ),
]


# These three judge operators that are made of others here, and have a kernel on a Mac.


def check_linear(given: Given) -> None:
    if not (given["input"].is_floating_point() or given["input"].is_complex()):
        raise RuntimeError(texts.LINEAR_OF_INTEGERS)
    for name in ("input", "weight", "bias"):
        if given.get(name) is not None and given[name].is_cpu:
            raise RuntimeError(texts.HOST_IN_LINEAR.format(name, "cpu"))


def check_lstm(given: Given) -> None:
    hidden, cell = given["hx"]
    if hidden.size(2) != cell.size(2):
        raise RuntimeError(texts.LSTM_WITH_PROJECTIONS)


def check_attention(given: Given) -> None:
    """Where no gradient is needed, a Mac uses a kernel of its own."""
    tensors = [given[name] for name in ("query", "key", "value")]
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if given.get("dropout_p") and not (needs_grad or any(x.is_nested for x in tensors)):
        raise NotImplementedError(texts.ATTENTION_WITH_DROPOUT)


def _is_elementwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in op.tags for op in overloads)


class MetalRules(Rules):
    def __init__(self, profile: Profile) -> None:
        current = [
            (rule, names)
            for text, rule, names in _BY_ARGUMENT
            if texts.is_in(torch.__version__, text)
        ]
        self.checks = by_operator(*current, *WAITING.items())

    def takes_more(self, name: str, dtype: torch.dtype, error: RuntimeError) -> bool:
        """No table lists Metal's dtypes. It has CUDA's 16-bit floats, and more."""
        has_halves = name in ("_cdist_forward", "polar") or _is_elementwise(name)
        return dtype in _HALVES and (
            (has_halves and isinstance(error, NotImplementedError))
            or super().takes_more(name, dtype, error)
        )

    def takes_scalar(self, name: str, argument: Argument) -> bool:
        return True

    def mixed(self, name: str, argument: Argument, x: Tensor, device: torch.device) -> Exception:
        """On a Mac the words depend on how each kernel is written, which no table says."""
        if name == "convolution" and argument.name == "input":
            text = texts.HOST_INPUT_OF_CONVOLUTION.format(x.device, device)
        elif name == "convolution":
            there = x.type().replace("torch.", "MPS").replace("Tensor", "Type")
            text = texts.HOST_WEIGHT_OF_CONVOLUTION.format(there, argument.name, x.type())
        elif _is_elementwise(name):
            text = texts.HOST_IN_ELEMENTWISE.format(device, x.device)
        else:
            text = texts.HOST_IN_A_KERNEL if name == "cat" else texts.HOST_IN_A_GRAPH
        error = RuntimeError(text)
        error.add_note(f"In {name}, {argument.name} is on {x.device} and others are on {device}.")
        return error

    def indexed_from(self, name: str, device: torch.device) -> Exception:
        return RuntimeError(texts.HOST_INDEXED.format("cpu", "cpu"))

    def wrong_generator(
        self, name: str, generator: torch.Generator, device: torch.device
    ) -> Exception:
        if name == "randperm":
            return RuntimeError(texts.HOST_GENERATOR_OF_RANDPERM.format(device, generator.device))
        return RuntimeError(texts.HOST_GENERATOR.format(device.type, generator.device.type))
