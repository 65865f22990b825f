"""A GPU's operators. Most check their arguments by its rules, and run the CPU's kernel."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from mldevices.sim import recorder
from mldevices.sim.torch import HOST, Gpu, on_kernel_of, rules

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.chalf: torch.cfloat}


class _Facts(NamedTuple):
    # With no overload, and no "_" for "in place".
    name: str
    arguments: list[rules.Argument]
    named: dict[str, rules.Argument]
    # The position and name of its generator.
    generator: tuple[int, str] | None


@cache
def _facts(op: OpOverload) -> _Facts:
    schema = op._schema.arguments
    arguments = [
        rules.Argument(a.name, bool(a.alias_info and a.alias_info.is_write)) for a in schema
    ]
    generator = next(
        ((i, a.name) for i, a in enumerate(schema) if "Generator" in str(a.type)), None
    )
    name = op._schema.name.partition("::")[2]
    name = name if name.endswith("__") else name.removesuffix("_")
    name = "convolution" if name == "_convolution" else name
    return _Facts(name, arguments, {a.name: a for a in arguments}, generator)


class _Call:
    """The tensors of one call."""

    __slots__ = ("device", "exposed", "gpu", "name", "on_host", "written")

    def __init__(self, gpu: Gpu, name: str) -> None:
        self.gpu, self.name = gpu, name
        self.device: torch.device | None = None
        # By the id of each face: that, and the tensor on the GPU.
        self.exposed: dict[int, tuple[Tensor, Tensor]] = {}
        self.written: list[tuple[Tensor, Tensor]] = []
        self.on_host: list[tuple[rules.Argument, Tensor]] = []

    def inward(self, argument: rules.Argument, value: Any) -> object:
        if isinstance(value, Tensor):
            if value.is_cpu or value.is_meta:
                self.on_host.append((argument, value))
                return value
            device = value.device
            if self.device is None:
                self.device = device
            elif device != self.device:
                raise self.gpu.rules.mixed(self.name, argument, value, self.device)
            host = self.gpu.expose(value)
            self.exposed[id(host)] = host, value
            if argument.is_written:
                self.written.append((value, host))
            return host
        if type(value) is list and value and type(value[0]) is not int:
            return [self.inward(argument, item) for item in value]
        if type(value) is torch.device and value.type == self.gpu.type:
            self.device = self.gpu.place(value)
            return HOST
        return value

    def outward(self, value: Any) -> object:
        if isinstance(value, Tensor):
            known = self.exposed.get(id(value))
            return known[1] if known else self.gpu.adopt(value, self.device)
        return type(value)(map(self.outward, value)) if type(value) in (list, tuple) else value


def run(gpu: Gpu, op: OpOverload, /, *args: object, **kwargs: object) -> Any:
    name, arguments, named, generator = _facts(op)
    call = _Call(gpu, name)
    hosts = list(map(call.inward, arguments, args))
    options = {key: call.inward(named[key], value) for key, value in kwargs.items()}
    if call.device is None:
        call.device = gpu.place(torch.device(gpu.type))
    for argument, value in call.on_host:
        gpu.rules.check_host_tensor(name, argument, value, call.device)
        if value.dim():  # Unlike a scalar, it is uploaded, and the host waits for that.
            gpu.wait(call.device)
    if name in gpu.rules.checks:
        waits = recorder.process.waits
        gpu.rules.check(name, dict(zip(named, args)) | kwargs, call.device)
        if recorder.process.waits != waits:
            gpu.wait(call.device)

    try:
        if generator:
            result = _draw(call, op, generator, hosts, options)
        else:
            result = _compute(call, op, hosts, options)
    finally:  # It may have resized them before it failed.
        for x, host in call.written:
            gpu.follow(x, host)
    return call.outward(result)


def _draw(
    call: _Call, op: OpOverload, at: tuple[int, str], args: list[object], kwargs: dict[str, object]
) -> object:
    position, name = at
    given = args[position] if position < len(args) else kwargs.get(name)
    generator = call.gpu.generator(given, call.device)
    if generator is not None and generator.device.type != call.gpu.type:
        raise call.gpu.rules.wrong_generator(call.name, generator, call.device)
    with nullcontext() if generator is None else call.gpu.drawing(generator) as host:
        if position < len(args):
            args[position] = host
        else:
            kwargs[name] = host
        return _compute(call, op, args, kwargs)


def _compute(call: _Call, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> object:
    try:
        return op._op(*args, **kwargs)
    except RuntimeError as error:
        first = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)), None)
        if first is not None and call.gpu.rules.takes_more(call.name, first.dtype, error):
            return _in_wider_types(op, args, kwargs)
        if "Expected a value of type 'Tensor'" in str(error):  # torch has unwrapped a number.
            return op.overloadpacket(*args, **kwargs)
        if "Error code 12 (" in str(error):
            problem = f"{call.device} is out of memory, as the host is: {error}"
            raise call.gpu.memory_error(problem) from None
        if isinstance(error, NotImplementedError) and "Could not run" in str(error):
            raise lacking(call.gpu, op) from None
        raise


def lacking(gpu: Gpu, op: OpOverload) -> Exception:
    return NotImplementedError(f"{gpu.title} lacks {op.name()}, which has no CPU kernel.")


def narrowed(dtype: torch.dtype, x: Tensor) -> Tensor:
    """Return what a result in 32 bits is for an input of the 16-bit `dtype`."""
    real = torch.float16 if dtype == torch.chalf else dtype
    return x.to({torch.float32: real, torch.cfloat: torch.chalf}.get(x.dtype, x.dtype))


def widened(x: Tensor) -> Tensor:
    return x.to(_WIDER.get(x.dtype, x.dtype))


def _in_wider_types(op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> object:
    """Compute what the CPU lacks in the dtype of the first tensor, and narrow the result."""
    dtype = next(x.dtype for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    wider = {dtype: torch.uint8 if dtype == torch.bool else torch.float64} if is_exact else _WIDER
    # By the id of each wide tensor: that, and the tensor that it was made from.
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def widen(x: Any) -> object:
        if isinstance(x, torch.dtype):
            return wider.get(x, x)
        wide = x.to(wider.get(x.dtype, x.dtype))
        originals[id(wide)] = wide, x
        return wide

    def back(result: Tensor) -> Tensor:
        if id(result) in originals:  # It was written to.
            return originals[id(result)][1].resize_(result.shape).copy_(result)
        if is_exact:
            return result.to(dtype) if result.dtype == wider[dtype] else result
        return narrowed(dtype, result)

    wide_args, wide_kwargs = tree_map_only((Tensor, torch.dtype), widen, (args, kwargs))
    return tree_map_only(Tensor, back, op._op(*wide_args, **wide_kwargs))


aten = torch.ops.aten


def _note_copy(to_device: bool, x: Tensor, non_blocking: bool) -> None:
    if not x.numel():
        return
    if not non_blocking:
        recorder.note_sync() if to_device else recorder.note_wait("wait for a copy")
    recorder.note_transfer(to_device, x.numel() * x.itemsize)


def _copy(gpu: Gpu, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    crosses = isinstance(source, Tensor) and target.is_cpu != source.is_cpu and not target.is_meta
    host, there = (target, source) if target.is_cpu else (source, target)
    if crosses:
        _before_copy(gpu, host, there.device, non_blocking, is_upload=host is source)
        _note_copy(host is source, target, non_blocking)
    face = gpu.face(target)
    face.copy_(gpu.face(source))
    if face is not target and target.layout != torch.strided:
        gpu.follow(target, face)
    if crosses and non_blocking and target.is_cpu:
        gpu.arriving(target, there.device, is_new=False)
    return target


def _before_copy(
    gpu: Gpu, host: Tensor, device: torch.device, non_blocking: bool, is_upload: bool
) -> None:
    if device.type == gpu.type:
        gpu.before_using(host)
        if not non_blocking:
            gpu.wait(device)
        elif is_upload:
            gpu.before_sending(host, device)


def _to_copy(
    gpu: Gpu,
    x: Tensor,
    *,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **options: object,
) -> Tensor:
    device = device or x.device
    if x.is_cpu and device.type == gpu.type:
        _before_copy(gpu, x, gpu.place(device), non_blocking, is_upload=True)
    if device.type != gpu.type:
        result = aten._to_copy.default(gpu.face(x), device=device, **options)
        if result.is_cpu and non_blocking:
            result = gpu.arriving(result, x.device, is_new=True)
        elif result.is_cpu:
            gpu.wait(x.device)
    else:
        result = gpu.adopt(
            aten._to_copy.default(gpu.face(x), device=HOST, **options), gpu.place(device)
        )
    if x.is_cpu or result.is_cpu:
        _note_copy(x.is_cpu, result, non_blocking)
    return result


def _pack(gpu: Gpu, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if not lengths.is_cpu:
        raise RuntimeError(
            f"pack_padded_sequence: lengths must be on cpu, but is on {lengths.device}."
        )
    data, batch_sizes = aten._pack_padded_sequence(gpu.face(x), lengths, batch_first)
    return gpu.adopt(data.clone(), x.device), batch_sizes


def _dropout(gpu: Gpu, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel takes no generator. This draws as the CPU's own dropout does."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    noise = torch.empty_like(x).bernoulli_(1 - p)
    mask = noise.bool()
    return (noise.div_(1 - p) if p < 1 else noise).mul_(x), mask


def _softmax(op: OpOverload, gpu: Gpu, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return run(gpu, op, x.float() if half_to_float else x, dim, False)


def _softmax_backward(
    op: OpOverload, gpu: Gpu, grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    return run(gpu, op, grad, output, dim, output.dtype).to(dtype)


def _product(name: str, gpu: Gpu, *args: Any, **options: object) -> Tensor:
    """A product of 16-bit matrices, whose last argument is the dtype of the result."""
    *tensors, dtype = args
    return getattr(aten, name)(*(x.to(dtype) for x in tensors), **options)


_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_WOULD_USE_A_LIBRARY = [
    f"aten::_use_{library}_ctc_loss{overload}"
    for library in ("cudnn", "miopen")
    for overload in ("", ".Tensor")
]
# The operators that are more than the CPU's kernel: copies, and those that only GPUs are asked.
# Each takes the GPU, and then the operator's own arguments.
SPECIAL: dict[str, Callable[..., object]] = {
    "aten::copy_": _copy,
    "aten::_to_copy": _to_copy,
    "aten::_pack_padded_sequence": _pack,
    "aten::native_dropout": _dropout,
    "aten::_softmax": partial(_softmax, aten._softmax.default),
    "aten::_log_softmax": partial(_softmax, aten._log_softmax.default),
    "aten::_softmax_backward_data": partial(_softmax_backward, aten._softmax_backward_data.default),
    "aten::_log_softmax_backward_data": partial(
        _softmax_backward, aten._log_softmax_backward_data.default
    ),
    "aten::record_stream": lambda *_: None,
    **dict.fromkeys(_WOULD_USE_A_LIBRARY, lambda *_: False),
    **{f"aten::{name}.dtype": partial(_product, name) for name in _PRODUCTS},
    # This keeps a transformer off its fast path, which needs nested tensors.
    "aten::_nested_tensor_from_mask_left_aligned": lambda *_: False,
    "aten::is_set_to": lambda _, x, other: on_kernel_of("CPU", aten.is_set_to.default, x, other),
}


_FLASH = int(torch._C._SDPBackend.FLASH_ATTENTION)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    gpu: Gpu,
    gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    both = _biased(gates, bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, new, show = both.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, both


def _gru(
    gpu: Gpu,
    gates: Tensor,
    hidden_gates: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    own, hidden = _biased(gates, bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    new = torch.tanh(own[2] + torch.sigmoid(own[0] + hidden[0]) * hidden[2])
    return (state - new) * torch.sigmoid(own[1] + hidden[1]) + new, new


def attention(
    gpu: Gpu,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Use the CPU's flash kernel where it can serve. Like CUDA's, it keeps no table of scores."""
    tensors, options = (query, key, value), {"scale": scale, "enable_gqa": enable_gqa}
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(
            ~attn_mask, -torch.inf
        )
    if attn_mask is not None and attn_mask.dtype not in (torch.float32, query.dtype):
        raise RuntimeError(f"Expected attn_mask dtype to be bool, float32 or {query.dtype}.")
    is_plain = gpu.fuses_attention and all(
        type(x) is torch.Tensor and x.device.type == gpu.type and x.dim() == 4 for x in tensors
    )
    # CUDA has no fused kernel for float64, and so can differentiate that twice.
    if (
        is_plain
        and torch.backends.cuda.math_sdp_enabled()  # Without it, the CPU's choice may raise.
        and query.dtype != torch.float64
        and not torch._C._are_functorch_transforms_active()
    ):
        choice = aten._fused_sdp_choice(*tensors, attn_mask, dropout_p, is_causal, **options)
        if choice == _FLASH and not (attn_mask is not None and attn_mask.requires_grad):
            flash = aten._scaled_dot_product_flash_attention_for_cpu
            return flash(*tensors, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    math = aten._scaled_dot_product_attention_math
    return math(*tensors, attn_mask, dropout_p, is_causal, **options)[0]


# What a GPU has fused kernels for, made of other operators. Autograd differentiates the parts.
# Each takes the GPU first. The cells' last results stand for their workspaces.
FUSED: dict[str, Callable[..., object]] = {
    "aten::_thnn_fused_lstm_cell": _lstm,
    "aten::_thnn_fused_gru_cell": _gru,
    "aten::scaled_dot_product_attention": attention,
}
