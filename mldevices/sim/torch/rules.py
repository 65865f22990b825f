"""What CUDA refuses, and what makes the host wait.

In the tables, an operator's name has no overload and no final "_". `make test-cuda` holds them
against torch's own tables, and against its real CUDA build.
"""

import json
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mldevices.sim import recorder
from mldevices.sim.profiles import Profile


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _arguments(text: str) -> dict[str, frozenset[str]]:
    """Read lines such as "self other: add mul", which gives those arguments to both operators."""
    table: dict[str, frozenset[str]] = {}
    for group in text.split(";"):
        arguments, _, operators = group.partition(":")
        for operator in operators.split():
            table[operator] = table.get(operator, frozenset()) | _names(arguments)
    return table


# The inputs that may be 0-d tensors on the host. Each operator opts in.
HOST_SCALARS = _arguments("""
    self other: add sub rsub mul div floor_divide fmod remainder eq ne lt le gt ge maximum minimum
        fmax fmin atan2 copysign hypot xlogy special_xlog1py special_zeta bitwise_and bitwise_or
        bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ __ilshift__
        __irshift__ logical_and logical_or logical_xor where;
    condition: where;
    self exponent: pow;
    self values: heaviside;
    values: index_put _index_put_impl;
    value: fill masked_fill index_fill;
    weight: lerp;
    tensor2: addcmul;
    lr: _fused_adam _fused_adamw _fused_sgd _fused_adagrad;
    x n: special_chebyshev_polynomial_t special_chebyshev_polynomial_u
        special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_hermite_polynomial_h
        special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p
        special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u
        special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
""")
# The inputs that may be on the host, whatever their shape.
ON_HOST = _arguments("p: bernoulli")
# The dtypes for which CUDA and the CPU differ. tests/support/dtypes.py derives them from torch.
DTYPES = Path(__file__).with_name("dtypes.json")
LACKING, ONLY_ON_CUDA = (
    {name: {getattr(torch, dtype) for dtype in text.split()} for name, text in table.items()}
    for table in json.loads(DTYPES.read_text(encoding="utf-8")).values()
)
for _dtypes in LACKING.values():
    if torch.int64 in _dtypes:  # For some operators, torch lists only this one of the CPU's.
        _dtypes |= {torch.int32, torch.int16, torch.int8, torch.uint8}
# torch's samples never get as far as these.
for _name in ("_histogramdd_from_bin_cts", "_histogramdd_from_bin_tensors"):
    LACKING[_name] = LACKING["histogram"]
for _name in ("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward"):
    ONLY_ON_CUDA[_name] = {torch.float16, torch.bfloat16}
# Operators that `torch.use_deterministic_algorithms(True)` bars on CUDA alone.
NONDETERMINISTIC = _names("""
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward
    adaptive_max_pool2d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward
    upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward
    upsample_trilinear3d_backward reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward _ctc_loss_backward grid_sampler_2d_backward grid_sampler_3d_backward
""")
# The host needs their result, or its size. Each has its name in a report.
WAITS = {
    "_local_scalar_dense": "item",
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique"),
    **{name: name for name in ("nonzero", "masked_select", "equal", "bincount")},
}


_INDEXING = frozenset(("index", "index_put", "_index_put_impl", "_unsafe_index"))
# A call's arguments, by name. Those at their defaults may be missing.
Given = dict[str, Any]
Rule = Callable[[str, Given, torch.device], None]


class Argument(NamedTuple):
    name: str
    is_written: bool


def _waits(name: str, given: Given, device: torch.device) -> None:
    recorder.note_wait(WAITS[name])


def _waits_for_its_size(name: str, given: Given, device: torch.device) -> None:
    if given.get("output_size") is None:
        recorder.note_wait(name)


def _waits_for_a_mask(name: str, given: Given, device: torch.device) -> None:
    indices, value = [i for i in given["indices"] if i is not None], given.get("values")
    if any(i.dtype == torch.bool and not i.is_cpu for i in indices):
        # torch makes a Python number a host tensor for CUDA, and a 0-d one for a plug-in.
        is_number = value is not None and (
            value.is_cpu or (device.type != "cuda" and not value.dim())
        )
        if not (is_number and len(indices) == 1):  # That is a `masked_fill`.
            recorder.note_wait("indexing by a mask")


def _needs_another_dtype(name: str, given: Given, device: torch.device) -> None:
    dtype = next((x.dtype for x in given.values() if isinstance(x, torch.Tensor)), None)
    if dtype in LACKING.get(name, ()):
        raise NotImplementedError(
            f"{name} is not implemented for {dtype} on {device}, as on CUDA, though it is on "
            "cpu. Cast to another dtype, or call .cpu() first."
        )


def _reduces_no_booleans(name: str, given: Given, device: torch.device) -> None:
    if given["self"].dtype == torch.bool and given["reduce"] in ("prod", "amin", "amax"):
        raise NotImplementedError(f"{name} is not implemented for bool on {device}, as on CUDA.")


def _has_one_driver(name: str, given: Given, device: torch.device) -> None:
    if given.get("driver") not in (None, "gels"):
        raise RuntimeError(
            f"torch.linalg.lstsq: `driver` other than `gels` is not supported on {device}, as on "
            "CUDA."
        )


def _needs_one_dtype(name: str, given: Given, device: torch.device) -> None:
    for key in ("weight", "bias"):
        if given.get(key) is not None and given[key].dtype != given["input"].dtype:
            raise RuntimeError(
                f"{name}: expected scalar type {given['input'].dtype} but found {given[key].dtype} "
                f"for {key} on {device}, as on CUDA, though cpu mixes them. "
                "Cast one, or use autocast."
            )


def _needs_powers_of_two(name: str, given: Given, device: torch.device) -> None:
    x, dims = given["self"], given["dim"]
    sizes = [x.shape[d] for d in dims[:-1]] + [given.get("last_dim_size", x.shape[dims[-1]])]
    if x.dtype in (torch.float16, torch.chalf) and any(n & (n - 1) for n in sizes):
        raise RuntimeError(
            f"{name}: on {device}, as on CUDA, an FFT in half precision needs sizes that are "
            f"powers of two, but got {sizes}."
        )


# The operators that are only barred with some arguments.
_NONDETERMINISTIC_IF: dict[str, Callable[[Given], object]] = {
    "bincount": lambda given: given.get("weights") is not None,
    "histc": lambda given: given["self"].is_floating_point(),
    "median": lambda given: "dim" in given,
    "nanmedian": lambda given: "dim" in given,
    "nll_loss2d_forward": lambda given: given["reduction"],
    "put": lambda given: given.get("accumulate"),
    "scatter_reduce": lambda given: given["reduce"] == "prod",
}


def _is_nondeterministic(name: str, given: Given, device: torch.device) -> None:
    if torch.are_deterministic_algorithms_enabled() and _NONDETERMINISTIC_IF.get(name, bool)(given):
        problem = (
            f"{name} does not have a deterministic implementation on {device}, as on CUDA, but you "
            "set torch.use_deterministic_algorithms(True)."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(problem)
        warnings.warn(problem, stacklevel=1)


def _needs_float8(profile: Profile, name: str, given: Given, device: torch.device) -> None:
    if not profile.float8:
        major, minor = profile.capability
        raise RuntimeError(
            f"{name} needs a compute capability of 8.9 or more, and {device} has {major}.{minor}."
        )
    for x in (given["self"], given["mat2"]):
        if str(x.dtype).removeprefix("torch.") not in profile.float8:
            kinds = " and ".join(profile.float8)
            raise RuntimeError(f"{name} takes only {kinds} on the {profile.name}, not {x.dtype}.")


def by_operator(*pairs: tuple[Rule, Iterable[str]]) -> dict[str, list[Rule]]:
    table: dict[str, list[Rule]] = {}
    for rule, names in pairs:
        for name in names:
            table.setdefault(name, []).append(rule)
    return table


WAITING: dict[Rule, Iterable[str]] = {
    _waits: WAITS,
    _waits_for_its_size: ("repeat_interleave",),
    _waits_for_a_mask: _INDEXING,
}


class Rules:
    """Those of CUDA, which ROCm shares. Metal's replace some."""

    def __init__(self, profile: Profile) -> None:
        self.checks = by_operator(
            (_needs_another_dtype, LACKING),
            (_reduces_no_booleans, ("scatter_reduce",)),
            (partial(_needs_float8, profile), ("_scaled_mm", "_scaled_mm_v2")),
            (_has_one_driver, ("linalg_lstsq",)),
            (_needs_one_dtype, ("native_layer_norm", "native_group_norm")),
            (_needs_powers_of_two, ("_fft_r2c", "_fft_c2r", "_fft_c2c")),
            (_is_nondeterministic, (*NONDETERMINISTIC, *_NONDETERMINISTIC_IF)),
            *WAITING.items(),
        )

    def check(self, name: str, given: Given, device: torch.device) -> None:
        for rule in self.checks[name]:
            rule(name, given, device)

    def check_host_tensor(
        self, name: str, argument: Argument, x: torch.Tensor, device: torch.device
    ) -> None:
        """Refuse a CPU tensor in an operation on `device`, unless the GPU takes it there."""
        if name in _INDEXING and argument.name == "indices":
            if x.dtype != torch.bool:  # torch sends the positions of a mask without waiting.
                recorder.note_wait("a host index")
            return recorder.note_transfer(True, x.nbytes)
        if name in _INDEXING and argument.name == "self":
            raise self.indexed_from(name, device)
        is_scalar = not x.dim() and self.takes_scalar(name, argument)
        if argument.is_written or not (is_scalar or argument.name in ON_HOST.get(name, ())):
            raise self.mixed(name, argument, x, device)

    def takes_more(self, name: str, dtype: torch.dtype, error: RuntimeError) -> bool:
        """Return whether the GPU has a dtype in which the CPU's kernel has failed."""
        return dtype in ONLY_ON_CUDA.get(name, ())

    def takes_scalar(self, name: str, argument: Argument) -> bool:
        return argument.name in HOST_SCALARS.get(name, ())

    def mixed(
        self, name: str, argument: Argument, x: torch.Tensor, device: torch.device
    ) -> Exception:
        return RuntimeError(
            f"{name}: Expected all tensors to be on the same device, but its argument "
            f"{argument.name} is on {x.device} and others are on {device}."
        )

    def indexed_from(self, name: str, device: torch.device) -> Exception:
        return RuntimeError(
            f"{name}: a tensor on cpu can't be indexed by, or filled from, one on {device}. Move "
            "them to one device."
        )

    def wrong_generator(
        self, name: str, generator: torch.Generator, device: torch.device
    ) -> Exception:
        return RuntimeError(
            f"{name}: Expected a generator on {device}, but found one on {generator.device}. Make "
            "it with torch.Generator(tensor.device)."
        )
