"""CPU results for the few of torch's CUDA kernels that a move, or a test of one, needs.

Copies, casts and concatenations run late, like all work on a stream. Arithmetic, which no
move does, lets its stream catch up and runs at once. Any other kernel raises.
"""

import ctypes
import functools
import warnings

import torch
from torch.utils._pytree import tree_map_only

from cuda_standin import lib

_ARITHMETIC = "add.Tensor add_.Tensor mul.Tensor mul_.Tensor bitwise_or.Tensor fill_.Scalar"
_ARITHMETIC += " conj_physical_.default neg_.default"
_library = torch.library.Library("aten", "IMPL")
_own_copy = torch.library.get_kernel("aten::copy_", "CUDA")


def _stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def _name(x):
    return str(x.dtype).removeprefix("torch.").encode()


def _strided_copy(target, source):
    source = source.expand_as(target)
    steps = [[n * x.itemsize for n in x.stride()] for x in (target, source)]
    axes = [n for axis in zip(target.shape, *steps, strict=True) for n in axis]
    with torch.cuda.device(source.device):
        known = lib.standin_strided_copy(
            ctypes.c_void_p(target.data_ptr()),
            _name(target),
            ctypes.c_void_p(source.data_ptr()),
            _name(source),
            ctypes.c_size_t(target.itemsize),
            (ctypes.c_int64 * len(axes))(*axes),
            target.ndim,
            _stream(),
        )
    if not known:
        raise NotImplementedError(f"the stand-in has no cast from {source.dtype} to {target.dtype}")
    return target


def _is_one_block(target, source):
    """Return whether torch makes this copy with `cudaMemcpyAsync`."""
    alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    order = sorted(range(target.ndim), key=target.stride, reverse=True)
    return alike and all(x.permute(order).is_contiguous() for x in (target, source))


def _copy(keys, target, source, non_blocking=False):
    plain = not any(x.is_quantized or x.is_conj() or x.is_neg() for x in (target, source))
    if target.is_cuda and source.is_cuda and (source.is_conj() or source.is_neg()):
        return _compute(torch.ops.aten.copy_.default, target, source)
    if not (plain and target.is_cuda and source.is_cuda) or _is_one_block(target, source):
        # Where the host is on one side, torch calls back here for any cast or transposition.
        return _own_copy.call_boxed(keys, target, source, non_blocking)
    # Between two GPUs, torch copies on the source's stream, and makes each wait for the other.
    sender, receiver = (torch.cuda.current_stream(x.device) for x in (source, target))
    sender.wait_stream(receiver)
    _strided_copy(target, source)
    receiver.wait_stream(sender)
    return target


def _cat(tensors, dim=0, *, out=None):
    lengths = [x.shape[dim] for x in tensors]
    if out is None:
        shape = list(tensors[0].shape)
        shape[dim] = sum(lengths)
        out = tensors[0].new_empty(shape)
    _copy_each(out.split(lengths, dim), tensors)
    return out


def _split(flat, sizes, dim=0, *, out):
    pieces = flat.split(sizes, dim)
    _copy_each(out, [piece.view(x.shape) for piece, x in zip(pieces, out, strict=True)])


def _copy_each(targets, sources, non_blocking=False):
    for target, source in zip(targets, sources, strict=True):
        if target.device == source.device:
            _strided_copy(target, source)
        else:
            target.copy_(source, non_blocking)


def _on_host(x):
    """Return a CPU tensor over the memory of `x`."""
    memory = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    )
    view = torch.empty(0, dtype=x.dtype).set_(alias, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(view, x.is_conj())
    torch._C._set_neg(view, x.is_neg())
    return view


def _compute(operator, x, *args, **kwargs):
    with torch.cuda.device(x.device):
        lib.standin_catch_up(_stream())
    result = operator(*tree_map_only(torch.Tensor, _on_host, (x, *args)), **kwargs)
    if operator._schema.is_mutable:
        return x
    there = torch.empty_like(result, device=x.device)
    _on_host(there).copy_(result)
    return there


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels are replaced.
        _library.impl("copy_", _copy, "CUDA", with_keyset=True)
        _library.impl("cat", _cat, "CUDA")
        _library.impl("cat.out", _cat, "CUDA")
        _library.impl("split_with_sizes_copy.out", _split, "CUDA")
        _library.impl("_foreach_copy_", _copy_each, "CUDA")
        for name in _ARITHMETIC.split():
            operator = functools.reduce(getattr, name.split("."), torch.ops.aten)
            _library.impl(operator, functools.partial(_compute, operator), "CUDA")
