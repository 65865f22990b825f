"""A GPU's operator: it checks its arguments by CUDA's rules, and runs the CPU's kernel."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from mldevices.sim.torch import generators, rules, tables
from mldevices.sim.torch.gpu import HOST, Gpu

Tensor = torch.Tensor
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
def _facts(op: Any) -> _Facts:
    schema = op._schema.arguments
    arguments = [
        rules.Argument(a.name, bool(a.alias_info and a.alias_info.is_write)) for a in schema
    ]
    generator = next(
        ((i, a.name) for i, a in enumerate(schema) if "Generator" in str(a.type)), None
    )
    name = op._schema.name.partition("::")[2]
    name = name if name.endswith("__") else name.removesuffix("_")
    return _Facts(name, arguments, {a.name: a for a in arguments}, generator)


class _Call:
    """The tensors of one call."""

    __slots__ = ("device", "exposed", "gpu", "name", "on_host", "written")

    def __init__(self, gpu: Gpu, name: str) -> None:
        self.gpu, self.name = gpu, name
        self.device: Any = None
        # By the id of each face: that, and the tensor on the GPU.
        self.exposed: dict[int, tuple[Any, Any]] = {}
        self.written: list[tuple[Any, Any]] = []
        self.on_host: list[tuple[rules.Argument, Any]] = []

    def inward(self, argument: rules.Argument, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu or value.is_meta:
                self.on_host.append((argument, value))
                return value
            device = value.device
            if self.device is None:
                self.device = device
            elif device != self.device:
                raise rules.mixed(self.name, argument, device, self.device)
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

    def outward(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            known = self.exposed.get(id(value))
            return known[1] if known else self.gpu.adopt(value, self.device)
        return type(value)(map(self.outward, value)) if type(value) in (list, tuple) else value


def run(gpu: Gpu, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name, arguments, named, generator = _facts(op)
    call = _Call(gpu, name)
    hosts = list(map(call.inward, arguments, args))
    options = {key: call.inward(named[key], value) for key, value in kwargs.items()}
    if call.device is None:
        call.device = gpu.place(torch.device(gpu.type))
    for argument, value in call.on_host:
        rules.check_host_tensor(name, argument, value, call.device)
    if name in rules.CHECKS:
        rules.check(name, dict(zip(named, args)) | kwargs, call.device)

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
    call: _Call, op: Any, at: tuple[int, str], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    position, name = at
    given = args[position] if position < len(args) else kwargs.get(name)
    generator = call.gpu.generator(given, call.device)
    rules.check_generator(call.name, generator, call.device)
    with nullcontext() if generator is None else generators.on_host(generator) as host:
        if position < len(args):
            args[position] = host
        else:
            kwargs[name] = host
        return _compute(call, op, args, kwargs)


def _compute(call: _Call, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if call.name in tables.IN_16_BITS_ONLY_ON_CUDA and getattr(args[0], "dtype", None) in _WIDER:
        return _in_32_bits(op, args, kwargs)
    try:
        return op._op(*args, **kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" in str(error):  # torch has unwrapped a number.
            return op.overloadpacket(*args, **kwargs)
        if "Error code 12 (" in str(error):
            problem = f"{call.device} is out of memory, as the host is: {error}"
            raise torch.OutOfMemoryError(problem) from None
        if isinstance(error, NotImplementedError) and "Could not run" in str(error):
            raise lacking(call.gpu, op) from None
        raise


def lacking(gpu: Gpu, op: Any) -> Exception:
    who = "sim" if gpu.type == "sim" else "Simulated CUDA"
    return NotImplementedError(f"{who} lacks {op.name()}, which has no CPU kernel.")


def narrowed(dtype: Any, x: Any) -> Any:
    """Return what a result in 32 bits is for an input of the 16-bit `dtype`."""
    real = torch.float16 if dtype == torch.chalf else dtype
    return x.to({torch.float32: real, torch.cfloat: torch.chalf}.get(x.dtype, x.dtype))


def widened(x: Any) -> Any:
    return x.to(_WIDER.get(x.dtype, x.dtype))


def _in_32_bits(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    wide_args, wide_kwargs = tree_map_only(Tensor, widened, (args, kwargs))
    pairs = zip(tree_leaves((wide_args, wide_kwargs)), tree_leaves((args, kwargs)))
    originals = {id(wide): x for wide, x in pairs if isinstance(x, Tensor)}

    def back(result: Any) -> Any:
        if id(result) in originals:  # It was written to.
            return originals[id(result)].resize_(result.shape).copy_(result)
        return narrowed(args[0].dtype, result)

    return tree_map_only(Tensor, back, op._op(*wide_args, **wide_kwargs))
