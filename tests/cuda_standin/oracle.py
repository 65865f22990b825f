"""Real torch as the judge of which calls CUDA refuses.

A CUDA kernel of torch's makes its checks before it launches anything. So each call that mixes
devices is first given to the real kernel, whose launch the stand-in turns down. The CPU then
computes the values, which keeps the calls that follow it meaningful.
"""

import re
import warnings
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cuda_standin import lib, torch_kernels

_library = torch.library.Library("aten", "IMPL")
_PAST_THE_CHECKS = re.compile(
    "CUDA error|CUDA driver|cublas|cusolver|cufft|cusparse|magma|nvrtc", re.I
)
_UNTOUCHED = re.compile(r"aten::(empty|resize_|set_|is_set_to|record_stream|_use_cudnn|_fused_sdp)")
# For each call that was let through: its operator, and its arguments that were on the host.
accepted = set()


def _face(x):
    if not x.is_cuda:
        return x
    lib.standin_catch_up(torch_kernels._stream())
    return torch_kernels._on_host(x)


def _copy(target, source, non_blocking=False):
    _face(target).copy_(_face(source) if torch.is_tensor(source) else source)
    return target


def _judge(op, real, keys, args, kwargs):
    given = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    on_host = [
        (op._schema.name, name, x.dim() == 0)
        for name, value in given.items()
        for x in tree_leaves(value)
        if torch.is_tensor(x) and x.is_cpu
    ]
    if on_host:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        try:
            real.call_boxed(keys, *args, **kwargs)
        except RuntimeError as error:
            if not _PAST_THE_CHECKS.search(str(error).partition("\n")[0]):
                raise
        accepted.update(on_host)


def _kernel(op, real, keys, *args, **kwargs):
    _judge(op, real, keys, args, kwargs)
    originals = {}

    def inward(x):
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if torch.is_tensor(x) and x.is_cuda:
            host = _face(x).clone()
            originals[id(host)] = host, x
            return host
        return x

    def outward(host):
        if id(host) not in originals:
            return _copy(torch.empty_like(host, device="cuda"), host)
        x = originals[id(host)][1]
        return _copy(x.resize_(host.shape), host)

    args, kwargs = tree_map(inward, (args, kwargs))
    return tree_map_only(torch.Tensor, outward, op.overloadpacket(*args, **kwargs))


def install():
    torch._C._set_cudnn_enabled(False)
    with_kernel = torch._C._dispatch_get_registrations_for_dispatch_key
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in {*with_kernel("CUDA"), "aten::convolution"}:
            if not name.startswith("aten::") or _UNTOUCHED.match(name):
                continue
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view and (has_kernel(name, "CPU") or packet == "convolution"):
                kernel = partial(_kernel, op, torch.library.get_kernel(name, "CUDA"))
                _library.impl(name, kernel, "CUDA", with_keyset=True, allow_override=True)
        _library.impl("copy_", _copy, "CUDA")
