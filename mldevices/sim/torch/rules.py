"""What CUDA allows of host tensors, what it lacks, and what makes the host wait.

The facts are those of ATen's TensorIterator, its indexing and its CUDA kernels.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch

from mldevices.sim import recorder

_INDEXING = frozenset(("index", "index_put", "_index_put_impl", "_unsafe_index"))
# The arguments that may be on the host whatever their shape, beside the indices of those.
_ANYWHERE = {"_ctc_loss": ("input_lengths", "target_lengths")}
_ANYWHERE["_ctc_loss_backward"] = _ANYWHERE["_ctc_loss"]
_ONLY_FLOATS = frozenset(("mm", "addmm", "bmm", "baddbmm", "addbmm", "addmv", "dot", "vdot"))
# The host needs their result, or its size.
_WAITS = {
    "_local_scalar_dense": "item",
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), "unique"),
    **{n: n for n in ("nonzero", "masked_select", "equal", "bincount", "repeat_interleave")},
}
# By address, since a kernel is given another Python object for the same generator.
GENERATORS: WeakValueDictionary[int, Any] = WeakValueDictionary()
SPECIAL = _INDEXING | _ONLY_FLOATS | set(_WAITS)


def check_host_tensor(name: str, argument: Any, x: Any) -> None:
    """Refuse a CPU tensor in an operation on the device, unless CUDA takes it there."""
    if name in _INDEXING and argument.name == "indices":
        return recorder.note_transfer(True, x.nbytes)
    written = argument.alias_info is not None and argument.alias_info.is_write
    indexed = name in _INDEXING and argument.name == "self"
    if indexed:
        raise RuntimeError(
            f"{name}: a tensor on cpu can't be indexed by, or filled from, one on sim:0. Move "
            "them to one device."
        )
    if (x.dim() or written) and argument.name not in _ANYWHERE.get(name, ()):
        raise RuntimeError(
            f"{name}: Expected all tensors to be on the same device, but its argument "
            f"{argument.name} is on {x.device} and others are on sim:0."
        )


def check_generator(name: str, generator: Any) -> None:
    if generator._cdata not in GENERATORS:
        raise RuntimeError(
            f"{name}: Expected a generator on sim:0, but found one on {generator.device}. Make it "
            "with torch.Generator(tensor.device)."
        )


def check_special(name: str, args: Any) -> None:
    if name in _WAITS:
        recorder.note_wait(_WAITS[name])
    elif name in _INDEXING:
        if any(i is not None and i.dtype == torch.bool and not i.is_cpu for i in args[1]):
            fills = name != "index" and len(args[1]) == 1 and args[2].is_cpu  # As masked_fill.
            if not fills:
                recorder.note_wait("indexing by a mask")
    elif not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(
            f"{name} is not implemented for {args[0].dtype} on sim:0, as on CUDA, though it is on "
            "cpu. Cast to a float type."
        )
