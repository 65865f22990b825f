"""The device's operators: each checks its arguments, and runs the CPU's kernel."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from mldevices.sim import recorder
from mldevices.sim.torch import rules
from mldevices.sim.torch.memory import HOST, adopt, expose, follow, on_cpu_kernel

Tensor, aten = torch.Tensor, torch.ops.aten
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
# These have a kernel for all devices, which would choose by the device or make several calls.
_WHOLE = ("aten::convolution", "aten::convolution_backward", "aten::clone")
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")


def operator(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _entry(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Return `function` as a kernel, out of the reach of the caller's modes."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
                return function(*first, *args, **kwargs)
        except Exception as error:
            recorder.end_at_user(error.with_traceback(None))
            raise

    return untraced(kernel)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a kernel, and all that it calls, after a graph break."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@cache
def _facts(op: Any) -> tuple[str, list[Any], dict[str, Any], bool]:
    schema = op._schema
    name = schema.name.partition("::")[2].removesuffix("_")
    return name, schema.arguments, {a.name: a for a in schema.arguments}, schema.is_mutable


def _run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, arguments, named, mutates = _facts(op)
    exposed: dict[int, tuple[Any, Any]] = {}

    def inward(argument: Any, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu or value.is_meta:
                rules.check_host_tensor(name, argument, value)
                return value
            host = expose(value)
            exposed[id(host)] = host, value
            return host
        if type(value) is list and value and type(value[0]) is not int:
            return [inward(argument, item) for item in value]
        if isinstance(value, torch._C.Generator):
            rules.check_generator(name, value)
        return _host_for(value) if type(value) is torch.device else value

    def outward(value: Any) -> Any:
        if isinstance(value, Tensor):
            return exposed[id(value)][1] if id(value) in exposed else adopt(value)
        return type(value)(map(outward, value)) if type(value) in (list, tuple) else value

    try:
        hosts = list(map(inward, arguments, args))
        options = {key: inward(named[key], value) for key, value in kwargs.items()}
        if name in rules.SPECIAL:
            rules.check_special(name, args)
        result = _compute(op, hosts, options)
        if mutates:
            for host, original in exposed.values():
                follow(original, host)
        return outward(result)
    finally:
        exposed.clear()  # The two functions are in cycles, and would keep the tensors.


def _compute(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return op._op(*args, **kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" in str(error):  # torch has unwrapped a number.
            return op.overloadpacket(*args, **kwargs)
        if "Error code 12 (" in str(error):
            raise torch.OutOfMemoryError(
                f"sim:0 is out of memory, as the host is: {error}"
            ) from None
        if isinstance(error, NotImplementedError) and not _has_kernel(op.name(), "CPU"):
            raise NotImplementedError(f"sim lacks {op.name()}, which has no CPU kernel.") from None
        raise


def _host_for(device: Any) -> Any:
    if device.type == "sim" and device.index:
        raise RuntimeError(f"{device} does not exist: sim:0 is the only device.")
    return HOST if device.type == "sim" else device


def _lacks(op: Any, /, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"sim has no sparse, nested or quantized tensors, for {op.name()}.")


def _face(x: Any) -> Any:
    return expose(x) if isinstance(x, Tensor) and x.device.type == "sim" else x


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    _face(target).copy_(_face(source))
    if isinstance(source, Tensor) and target.is_cpu != source.is_cpu and not target.is_meta:
        recorder.note_transfer(source.is_cpu, target.nbytes)
    return target


def _to_copy(x: Any, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    leaving = device is not None and device.type != "sim"
    copied = aten._to_copy.default(_face(x), device=_host_for(device or HOST), **options)
    result = copied if leaving else adopt(copied)
    if x.is_cpu or result.is_cpu:
        recorder.note_transfer(x.is_cpu, copied.nbytes)
    return result


def _pack(x: Any, lengths: Any, batch_first: bool) -> tuple[Any, Any]:
    if not lengths.is_cpu:
        raise RuntimeError("pack_padded_sequence: lengths must be on cpu, but is on sim:0.")
    data, batch_sizes = aten._pack_padded_sequence(_face(x), lengths, batch_first)
    return adopt(data.clone()), batch_sizes


def _may_take_data(x: Any, other: Any) -> bool:
    """As with CUDA, `Module.to` then keeps each parameter, and with it ties and optimizers."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", "sim") for t in (x, other))


def register(operators: Any, fallbacks: Any) -> None:
    own: dict[str, Callable[..., Any]] = {
        "aten::copy_": _copy,
        "aten::_to_copy": _to_copy,
        "aten::_pack_padded_sequence": _pack,
        "aten::record_stream": lambda x, stream: None,
        # This keeps a transformer off its fast path, which needs nested tensors.
        "aten::_nested_tensor_from_mask_left_aligned": lambda x, mask: False,
        "aten::is_set_to": lambda x, other: on_cpu_kernel(aten.is_set_to.default, x, other),
    }
    for name in torch._C._dispatch_get_all_op_names():
        if name in own:
            kernel = _entry(own[name])
        elif name in _WHOLE or (name.startswith("aten::") and _has_kernel(name, "CPU")):
            op = operator(name)
            only_points = op.is_view or name.startswith("aten::set_.source")
            kernel = partial(untraced(on_cpu_kernel), op) if only_points else _entry(_run, op)
        else:
            continue
        operators.impl(name, kernel, "PrivateUse1")
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        operators.impl("_has_compatible_shallow_copy_type", _entry(_may_take_data), key)
    fallbacks.fallback(_entry(_run), "PrivateUse1")
    for layout in _OTHER_LAYOUTS:
        fallbacks.fallback(_entry(_lacks), f"{layout}PrivateUse1")
