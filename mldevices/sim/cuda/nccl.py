"""NCCL, over gloo: every collective that NCCL has, with its refusals in its own words.

A group's backend is gloo's under NCCL's name, and is registered only for CUDA, so torch itself
refuses host tensors. Each collective is one exchange of bytes, and is complete on return.
"""

import inspect
import socket
import weakref
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial, reduce, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves

from mldevices.sim.settings import lacking, settings
from mldevices.sim.torch import Gpu, as_kernel, kernels, operator, registration

Op = dist.ReduceOp.RedOpType
_COMBINE = {
    Op.SUM: torch.add,
    Op.AVG: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MIN: torch.minimum,
    Op.MAX: torch.maximum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
    Op.BXOR: torch.bitwise_xor,
}
_UNSUPPORTED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


# C++ keeps a backend, but not the Python object that makes it NCCL's. So its group keeps that.
_unclaimed: list["ProcessGroupNCCL"] = []
_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, object] = weakref.WeakKeyDictionary()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    supports_splitting = False

    class Options(SimpleNamespace):
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()
            self._timeout = timedelta(minutes=10)

    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        super().__init__(store, rank, size, timeout=options._timeout)
        _unclaimed.append(self)

    def name(self) -> str:
        return "nccl"


class _Group:
    """One call of a collective. Each method has the name and the arguments of its operator."""

    def __init__(self, gpu: Gpu, group: dist.ProcessGroup, name: str, device: torch.device) -> None:
        self._gpu, self._name, self._device = gpu, name, device
        self._backend, self._is_nccl = group._get_backend(device), group.name() == "nccl"
        self._rank, self._size = group.rank(), group.size()

    # The exchange.

    def _exchange(
        self, sent: Sequence[Tensor | None], wanted: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Send one tensor to each rank, and return one like each of `wanted`, on the host."""
        parts = [_bytes_of(None if x is None else self._gpu.face(x)) for x in sent]
        sizes = [0 if x is None else x.nbytes for x in wanted]
        self._check_ranks_agree([len(part) for part in parts], sizes)
        arrived = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self._all_to_all(arrived, torch.cat(parts), sizes, [len(part) for part in parts])
        return [
            part.clone().view(x.dtype).view(x.shape)
            for part, x in zip(arrived.split(sizes), wanted, strict=True)
            if x is not None
        ]

    def _all_to_all(self, arrived: Tensor, sent: Tensor, *splits: list[int]) -> None:
        self._backend.alltoall_base(arrived, sent, *splits, dist.AllToAllOptions()).wait()

    def _check_ranks_agree(self, sending: list[int], expecting: list[int]) -> None:
        """Where NCCL would hang or give garbage, every rank raises."""
        gpu = settings().visible_gpus()[self._device.index]
        facts = [zlib.crc32(socket.gethostname().encode()), gpu, zlib.crc32(self._name.encode())]
        mine = torch.tensor([[*facts, *sending, *expecting]] * self._size, device="cpu")
        everyones = torch.empty_like(mine)
        self._all_to_all(everyones, mine, [], [])
        rows = everyones.tolist()
        gpus = [row[:2] for row in rows]
        for rank, row in enumerate(rows):
            if self._is_nccl and gpus.index(row[:2]) != rank:
                raise dist.DistBackendError(
                    f"NCCL error: invalid usage. Duplicate GPU detected : rank {rank} and rank "
                    f"{gpus.index(row[:2])} both on CUDA device {row[1]}"
                )
        sends, expects = everyones[:, 3:].chunk(2, dim=1)
        if len({row[2] for row in rows}) > 1 or not sends.equal(expects.T):
            raise dist.DistBackendError(
                f"The ranks disagree on the collective or on its sizes. Rank {self._rank} has "
                f"called {self._name.strip('_')}. NCCL would hang here, or give wrong values."
            )

    def _fill(self, targets: Sequence[Tensor | None], values: list[Tensor]) -> None:
        for x, value in zip((x for x in targets if x is not None), values, strict=True):
            self._gpu.face(x).copy_(value.view(x.shape))

    def _send_and_fill(
        self, sent: Sequence[Tensor | None], targets: Sequence[Tensor | None]
    ) -> None:
        self._fill(targets, self._exchange(sent, targets))

    def _only(self, rank: int, x: Tensor) -> list[Tensor | None]:
        return [x if i == rank else None for i in range(self._size)]

    def _at(self, root: int, xs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        return xs if self._rank == root else [None] * self._size

    # NCCL's rules.

    def _check(self, *xs: Tensor) -> None:
        for x in xs if self._is_nccl else ():
            if not any(x.is_contiguous(memory_format=f) for f in _formats_for(x)):
                raise ValueError("Tensors must be contiguous")
            if x.dtype in _UNSUPPORTED:
                raise TypeError(
                    f"Input tensor data type is not supported for NCCL process group: {x.dtype}"
                )

    def _reduced(self, xs: list[Tensor], op: object) -> Tensor:
        total = reduce(_COMBINE[op], [x.float() if _is_float8(x) else x for x in xs])
        if op == Op.AVG:
            is_exact = not (total.is_floating_point() or total.is_complex())
            total = total.div(self._size, rounding_mode="trunc" if is_exact else None)
        return total.to(xs[0].dtype)

    def _op(self, reduce_op: torch.ScriptObject, x: Tensor) -> Any:
        op = Op(reduce_op.op())
        if op not in _COMBINE:
            lacking(f"ReduceOp.{op.name}")()
        if self._is_nccl and op in (Op.BAND, Op.BOR, Op.BXOR):
            raise ValueError(f"Cannot use ReduceOp.{op.name} with NCCL")
        if op == Op.AVG and x.dtype == torch.bool:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
        return op

    def _whole_and_part(self, whole: Tensor, part: Tensor) -> list[Tensor]:
        """Return a piece of `whole` for each rank."""
        self._check(whole, part)
        if whole.dtype != part.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if whole.numel() != part.numel() * self._size:
            raise ValueError("One tensor's size must be equal to world_size times the other's")
        return list(whole.view(self._size, part.numel()))

    def _split(self, x: Tensor, sizes: list[int]) -> list[Tensor]:
        if not sizes and len(x) % self._size:
            raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
        if sizes and (len(sizes) != self._size or sum(sizes) != len(x)):
            raise RuntimeError("Split sizes doesn't match total dim 0 size")
        return list(x.split(sizes or [len(x) // self._size] * self._size))

    # The collectives.

    def allreduce_(self, tensors: list[Tensor], reduce_op: torch.ScriptObject) -> None:
        for x in tensors:
            self._check(x)
            op, each = self._op(reduce_op, x), [x] * self._size
            self._fill([x], [self._reduced(self._exchange(each, each), op)])

    allreduce_coalesced_ = allreduce_

    def reduce_(self, tensors: list[Tensor], reduce_op: torch.ScriptObject, root_rank: int) -> None:
        (x,) = tensors
        self._check(x)
        op = self._op(reduce_op, x)
        arrived = self._exchange(self._only(root_rank, x), self._at(root_rank, [x] * self._size))
        if arrived:
            self._fill([x], [self._reduced(arrived, op)])

    def broadcast_(self, tensors: list[Tensor], root_rank: int) -> None:
        (x,) = tensors
        self._check(x)
        self._send_and_fill(self._at(root_rank, [x] * self._size), self._only(root_rank, x))

    def allgather_(self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor]) -> None:
        self._check(*input_tensors)
        self._send_and_fill(input_tensors * self._size, output_tensors[0])

    def allgather_coalesced_(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor]
    ) -> None:
        if self._is_nccl:
            raise NotImplementedError("ProcessGroupNCCL does not support allgather_coalesced")
        for x, outputs in zip(input_list, zip(*output_lists)):
            self.allgather_([list(outputs)], [x])

    def _allgather_base_(self, output_tensor: Tensor, input_tensor: Tensor) -> None:
        pieces = self._whole_and_part(output_tensor, input_tensor)
        self._send_and_fill([input_tensor] * self._size, pieces)

    def allgather_into_tensor_coalesced_(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        for output, x in zip(outputs, inputs, strict=True):
            self._allgather_base_(output, x)

    def reduce_scatter_(
        self,
        output_tensors: list[Tensor],
        input_tensors: list[list[Tensor]],
        reduce_op: torch.ScriptObject,
    ) -> None:
        (x,) = output_tensors
        self._check(x)
        op = self._op(reduce_op, x)
        self._fill([x], [self._reduced(self._exchange(input_tensors[0], [x] * self._size), op)])

    def _reduce_scatter_base_(
        self, output_tensor: Tensor, input_tensor: Tensor, reduce_op: torch.ScriptObject
    ) -> None:
        pieces = self._whole_and_part(input_tensor, output_tensor)
        self.reduce_scatter_([output_tensor], [pieces], reduce_op)

    def reduce_scatter_tensor_coalesced_(
        self, outputs: list[Tensor], inputs: list[Tensor], reduce_op: torch.ScriptObject
    ) -> None:
        for output, x in zip(outputs, inputs, strict=True):
            self._reduce_scatter_base_(output, x, reduce_op)

    def gather_(
        self, output_tensors: list[list[Tensor]], input_tensors: list[Tensor], root_rank: int
    ) -> None:
        (x,) = input_tensors
        self._check(x)
        outputs = self._at(root_rank, output_tensors[0] if output_tensors else [])
        self._send_and_fill(self._only(root_rank, x), outputs)

    def scatter_(
        self, output_tensors: list[Tensor], input_tensors: list[list[Tensor]], root_rank: int
    ) -> None:
        inputs = self._at(root_rank, input_tensors[0] if input_tensors else [])
        self._send_and_fill(inputs, self._only(root_rank, output_tensors[0]))

    def alltoall_(self, output_tensors: list[Tensor], input_tensors: list[Tensor]) -> None:
        self._check(*output_tensors, *input_tensors)
        self._send_and_fill(input_tensors, output_tensors)

    def alltoall_base_(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
    ) -> None:
        self._check(output, input)
        self._send_and_fill(
            self._split(input, input_split_sizes), self._split(output, output_split_sizes)
        )

    def barrier(self) -> None:
        self._exchange([None] * self._size, [None] * self._size)
        torch.cuda.current_stream(self._device).synchronize()

    # These return before the other rank has come. NCCL ignores a tag.

    def _memory_of(self, x: Tensor) -> Tensor:
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        if not x.permute(order).is_contiguous():
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
        return self._gpu.face(x).permute(order).view(-1).view(torch.uint8)

    def send(self, tensors: list[Tensor], dst: int) -> dist.Work:
        return self._backend.send([self._memory_of(tensors[0])], dst, 0)

    def recv_(self, tensors: list[Tensor], src: int) -> dist.Work:
        return self._backend.recv([self._memory_of(tensors[0])], src, 0)

    def recv_any_source_(self) -> None:
        raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")


def _bytes_of(x: Tensor | None) -> Tensor:
    if x is None or not x.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return (
        x.detach()
        .resolve_conj()
        .clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
    )


def _is_float8(x: Tensor) -> bool:
    return bool(x.is_floating_point() and x.itemsize == 1)


def _formats_for(x: Tensor) -> list[torch.memory_format]:
    others = {4: [torch.channels_last], 5: [torch.channels_last_3d]}
    return [torch.contiguous_format, *others.get(x.dim(), [])]


def _run(gpu: Gpu, name: str, /, *args: object, **kwargs: object) -> object:
    op = operator(f"c10d::{name}")
    given: dict[str, Any] = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    group = dist.ProcessGroup.unbox(given["process_group"])
    tensors = [x for x in tree_leaves(given) if isinstance(x, Tensor)]
    # gloo's own kernels for the CPU would take a strided tensor for a contiguous one.
    if group.name() != "nccl" and all(x.is_contiguous() for x in tensors):
        return kernels.run(gpu, op, *args, **kwargs)
    if not all(x.is_cuda for x in tensors):
        raise ValueError("Tensors must be CUDA and dense")
    if len({x.device for x in tensors}) > 1:
        raise ValueError("Tensors must be on the same device")
    collective = getattr(_Group(gpu, group, name, tensors[0].device), name)
    with torch.no_grad():
        work = collective(**{key: given[key] for key in inspect.signature(collective).parameters})
    if work is None:
        future = torch.futures.Future()
        future.set_result(tree_leaves(args[0]))
        work = _create_work_from_future(future)
    return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()


def _keeping_backends(make: Callable[..., Any]) -> Callable[..., object]:
    @wraps(make)
    def make_and_keep(*args: object, **kwargs: object) -> object:
        group, store = make(*args, **kwargs)
        if _unclaimed:
            _backends[group] = _unclaimed.pop()
        return group, store

    return make_and_keep


def install(gpu: Gpu) -> None:
    for name in registration.with_kernel("CUDA"):
        space, _, name = name.partition("::")
        if space == "c10d" and hasattr(_Group, name):
            registration.implement(f"c10d::{name}", partial(as_kernel, _run, gpu, name), "CUDA")
    c10d = dist.distributed_c10d
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, ProcessGroupNCCL.Options()._timeout
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._new_process_group_helper = _keeping_backends(c10d._new_process_group_helper)
    # From torch 2.16, this makes the backend that "nccl" names.
    c10d._create_nccl2_process_group = getattr(c10d, "_create_nccl_process_group", None)
