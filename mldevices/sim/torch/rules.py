"""What CUDA refuses, and what makes the host wait."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mldevices.sim import recorder
from mldevices.sim.torch import tables

_INDEXING = frozenset(("index", "index_put", "_index_put_impl", "_unsafe_index"))
# A call's arguments, by name. Those at their defaults may be missing.
Given = dict[str, Any]


class Argument(NamedTuple):
    name: str
    is_written: bool


def mixed(name: str, argument: Argument, here: Any, there: Any) -> Exception:
    return RuntimeError(
        f"{name}: Expected all tensors to be on the same device, but its argument "
        f"{argument.name} is on {here} and others are on {there}."
    )


def check_host_tensor(name: str, argument: Argument, x: Any, device: Any) -> None:
    """Refuse a CPU tensor in an operation on `device`, unless CUDA takes it there."""
    if name in _INDEXING and argument.name == "indices":
        if x.dtype != torch.bool:  # torch sends the positions of a mask without waiting.
            recorder.note_wait("a host index")
        return recorder.note_transfer(True, x.nbytes)
    if name in _INDEXING and argument.name == "self":
        raise RuntimeError(
            f"{name}: a tensor on cpu can't be indexed by, or filled from, one on {device}. Move "
            "them to one device."
        )
    # Metal's own rule is not known here, so any scalar is let through.
    may_be_scalar = argument.name in tables.HOST_SCALARS.get(name, ()) or recorder.is_like_metal()
    is_allowed = argument.name in tables.ON_HOST.get(name, ()) or (may_be_scalar and not x.dim())
    if argument.is_written or not is_allowed:
        raise mixed(name, argument, x.device, device)


def check_generator(name: str, generator: Any, device: Any) -> None:
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(
            f"{name}: Expected a generator on {device}, but found one on {generator.device}. Make "
            "it with torch.Generator(tensor.device)."
        )


def check(name: str, given: Given, device: Any) -> None:
    for rule in CHECKS[name]:
        if rule in _WAITING or not recorder.is_like_metal():
            rule(name, given, device)


def _waits(name: str, given: Given, device: Any) -> None:
    recorder.note_wait(tables.WAITS[name])


def _waits_for_its_size(name: str, given: Given, device: Any) -> None:
    if given.get("output_size") is None:
        recorder.note_wait(name)


def _waits_for_a_mask(name: str, given: Given, device: Any) -> None:
    indices, value = [i for i in given["indices"] if i is not None], given.get("values")
    if any(i.dtype == torch.bool and not i.is_cpu for i in indices):
        # torch makes a Python number a host tensor for CUDA, and a 0-d one for a plug-in.
        is_number = value is not None and (
            value.is_cpu or (device.type != "cuda" and not value.dim())
        )
        if not (is_number and len(indices) == 1):  # That is a `masked_fill`.
            recorder.note_wait("indexing by a mask")


def _is_lacking(name: str, given: Given, device: Any) -> None:
    raise NotImplementedError(
        f"{name} is not implemented on {device}, as on CUDA, though it is on cpu. "
        "Call .cpu() first."
    )


def _needs_floats(name: str, given: Given, device: Any) -> None:
    x = next(iter(given.values()))
    if not (x.is_floating_point() or x.is_complex()):
        raise NotImplementedError(
            f"{name} is not implemented for {x.dtype} on {device}, as on CUDA, though it is on "
            "cpu. Cast to a float type."
        )


def _needs_one_dtype(name: str, given: Given, device: Any) -> None:
    for key in ("weight", "bias"):
        if given.get(key) is not None and given[key].dtype != given["input"].dtype:
            raise RuntimeError(
                f"{name}: expected scalar type {given['input'].dtype} but found {given[key].dtype} "
                f"for {key} on {device}, as on CUDA, though cpu mixes them. "
                "Cast one, or use autocast."
            )


def _needs_powers_of_two(name: str, given: Given, device: Any) -> None:
    x, dims = given["self"], given["dim"]
    sizes = [x.shape[d] for d in dims[:-1]] + [given.get("last_dim_size", x.shape[dims[-1]])]
    if x.dtype in (torch.float16, torch.chalf) and any(n & (n - 1) for n in sizes):
        raise RuntimeError(
            f"{name}: on {device}, as on CUDA, an FFT in half precision needs sizes that are "
            f"powers of two, but got {sizes}."
        )


# The operators that are only barred with some arguments.
_NONDETERMINISTIC_IF: dict[str, Callable[[Given], Any]] = {
    "bincount": lambda given: given.get("weights") is not None,
    "histc": lambda given: given["self"].is_floating_point(),
    "median": lambda given: "dim" in given,
    "nanmedian": lambda given: "dim" in given,
    "nll_loss2d_forward": lambda given: given["reduction"],
    "put": lambda given: given.get("accumulate"),
    "scatter_reduce": lambda given: given["reduce"] == "prod",
}


def _is_nondeterministic(name: str, given: Given, device: Any) -> None:
    if torch.are_deterministic_algorithms_enabled() and _NONDETERMINISTIC_IF.get(name, bool)(given):
        problem = (
            f"{name} does not have a deterministic implementation on {device}, as on CUDA, but you "
            "set torch.use_deterministic_algorithms(True)."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(problem)
        warnings.warn(problem, stacklevel=1)


_WAITING = (_waits, _waits_for_its_size, _waits_for_a_mask)
CHECKS: dict[str, list[Callable[[str, Given, Any], None]]] = {}
for _rule, _operators in (
    (_is_lacking, tables.NOT_ON_CUDA),
    (_needs_floats, tables.MATRIX_PRODUCTS | tables.ONLY_FLOATS),
    (_needs_one_dtype, ("native_layer_norm", "native_group_norm")),
    (_needs_powers_of_two, ("_fft_r2c", "_fft_c2r", "_fft_c2c")),
    (_is_nondeterministic, (*tables.NONDETERMINISTIC, *_NONDETERMINISTIC_IF)),
    (_waits, tables.WAITS),
    (_waits_for_its_size, ("repeat_interleave",)),
    (_waits_for_a_mask, _INDEXING),
):
    for _name in _operators:
        CHECKS.setdefault(_name, []).append(_rule)
