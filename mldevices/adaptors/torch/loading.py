"""Running a module's own loader and then a move, as one transaction.

What the loader does to the module's tensors is watched, so that a failure can be undone. A copy
from the file into a tensor that has values is put off until the loader has accepted the file, or
until something else uses either tensor. No hook can tell the difference.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from mldevices.adaptors import batches, history, overrides, transaction
from mldevices.adaptors.batches import Progress
from mldevices.adaptors.journal import Journal
from mldevices.adaptors.move import move
from mldevices.adaptors.plan import Plan, Request
from mldevices.adaptors.planner import Inputs, Planner, tied_to
from mldevices.adaptors.torch import parameters, private, undo
from mldevices.adaptors.torch.parameters import DENSE
from mldevices.adaptors.torch.tensors import (
    DTYPES,
    MOVER,
    elements_of,
    is_dense,
    is_whole,
    named_tensors,
    storage_of,
)
from mldevices.adaptors.torch.undo import keep_values
from mldevices.adaptors.transfer import host
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.graph import Graph, Visit
from mldevices.adaptors.walk.kinds import InPlace
from mldevices.adaptors.walk.rebuild import Slot
from mldevices.devices.places import HOST, NOWHERE, Target
from mldevices.devices.values import Device, device_at
from mldevices.errors import DeviceError, LeafError, caused, listed, quote, summarize
from mldevices.interrupts import raise_if_interrupt

# The most that is on its way to a GPU at once.
_IN_TRANSIT = 32 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# The calls that use no values, and give no way to reach them.
_HARMLESS = {
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_meta", "is_cuda", "requires_grad")
    ),
}


def _tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for x in values:
        if isinstance(x, torch.Tensor):
            yield x
        elif type(x) in (list, tuple):
            yield from _tensors_in(x)


class Writes(torch.overrides.TorchFunctionMode):
    """`blank` is the memory with no values yet, and `files` that which was read from the file."""

    def __init__(
        self,
        model: Module,
        blank: set[Hashable],
        files: set[Hashable],
        check: Callable[[str, Any, Any], None],
        journal: Journal,
        progress: Progress,
    ) -> None:
        super().__init__()
        self.blank, self._was_blank, self.files = set(blank), blank, files
        self._check, self._journal, self._progress = check, journal, progress
        self._tensors = {id(x): (name, x) for name, x in reversed(named_tensors(model).items())}
        self._users: dict[Hashable, list[tuple[str, Any]]] = {}
        for name, x in self._tensors.values():
            self._users.setdefault(storage_of(x), []).append((name, x))
        # By memory: the copies that are put off, and the memories that wait to be copied from it.
        self.pending: dict[Hashable, list[tuple[str, Any, Any]]] = {}
        self._readers: dict[Hashable, list[Hashable]] = {}
        self._last: dict[Hashable, Hashable] = {}
        self._saved: set[Hashable] = set()
        self._room = batches.WHOLE
        # The names of the tensors that have changed for good.
        self.lost: dict[str, None] = {}
        # torch turns an error in a copy into text, so ours is kept here.
        self.error: DeviceError | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _HARMLESS:
            return func(*args, **kwargs)
        try:
            if func is torch.Tensor.copy_ and len(args) == 2 and self._take(*args):
                return args[0]
            used = [(x, storage_of(x)) for x in _tensors_in((*args, *kwargs.values()))]
            for _, memory in used:
                self._touch(memory)
        except DeviceError as error:
            self.error = self.error or error
            raise
        ours = [(x, m, private.count_writes(x)) for x, m in used if m in self._users]
        result = func(*args, **kwargs)
        for x, memory, count in ours:
            if count is None or count != private.count_writes(x):
                self._note_write(memory, [name for name, _ in self._users[memory]])
        return result

    def _take(self, x: Tensor, value: Tensor) -> bool:
        """See to a plain copy into one of the model's tensors. Return False for any other."""
        if id(x) not in self._tensors or type(x) not in _PLAIN or type(value) not in _PLAIN:
            return False
        name, memory, source = self._tensors[id(x)][0], storage_of(x), storage_of(value)
        if not (is_dense(x) and is_dense(value) and x.shape == value.shape):
            return False
        if memory not in self._users or source in self._users:
            # Onto itself, a tensor gets no values, unless it has taken over the file's memory.
            is_itself = elements_of(x) == elements_of(value)
            if is_itself and source in self.files:
                self.blank.discard(memory)
            return is_itself
        what = elements_of(x), elements_of(value)
        if self._last.get(memory) != what:
            self._check(name, x, value)
            self.pending.setdefault(memory, []).append((name, x, value))
            if source in self.files:
                self._readers.setdefault(source, []).append(memory)
            # To keep what a hook has computed would add up to a second model.
            if source not in self.files or memory in self._was_blank:
                self.flush(memory)
            self._last[memory] = what if source in self.files else None
        return True

    def _touch(self, memory: Hashable) -> None:
        for reader in self._readers.pop(memory, ()):
            self.flush(reader)
        if memory in self._users:
            self.flush(memory)

    def flush(self, memory: Hashable) -> None:
        """Bring some memory up to date. While there is room, its old values are kept."""
        self._last.pop(memory, None)
        if memory not in self._saved and memory not in self._was_blank:
            size = sum(_size_of(x) for _, x in self._users[memory])
            if size <= self._room:
                self._room -= size
                self._saved.add(memory)
                for _, x in self._users[memory]:
                    keep_values(x, self._journal)
        for name, x, value in self.pending.pop(memory, ()):
            self._note_write(memory, [name])
            copy(x, value, name)
            self._progress(value.nbytes)

    def can_undo_all(self) -> bool:
        waiting = (self._users[memory] for memory in self.pending if memory not in self._saved)
        return sum(_size_of(x) for users in waiting for _, x in users) <= self._room

    def _note_write(self, memory: Hashable, names: list[str]) -> None:
        self.blank.discard(memory)
        if memory not in self._saved and memory not in self._was_blank:
            self.lost.update(dict.fromkeys(names))

    def release(self) -> None:
        """Let go of the model's memory, which a move frees as it goes."""
        for table in (self._tensors, self._users, self.pending, self._readers, self._last):
            table.clear()
        self._was_blank = self.blank = set()


def _size_of(x: Tensor) -> int:
    return 0 if is_lazy(x) else int(x.numel() * x.element_size())


def copy(x: Tensor, value: Tensor, name: str) -> None:
    x, value = x.detach(), value.detach()
    try:
        if x.is_cpu or not x.numel():
            # Onto the same elements, this costs nothing. Metal can't cast to float64 on the way.
            x.copy_(value.cpu() if value.is_mps else value)
            return
        # A move stages pageable memory, which is quicker than the driver's own way.
        dev, count = device_at(MOVER.place(x), {}), _IN_TRANSIT // x.itemsize
        for target, piece in zip(host.chunks(x, count), host.chunks(value, count)):
            target.copy_(move(piece.to(x.dtype), dev))
    except Exception as error:
        raise_if_interrupt(error)
        raise caused(f"{quote(name, 200)} could not be filled: {summarize(error)}", error)


def is_meta(x: Tensor) -> bool:
    return isinstance(x, torch.Tensor) and x.is_meta


def can_take(x: Tensor, value: Tensor) -> bool:
    """Return whether `value`'s memory would do for `x`. What is mapped can't be resized."""
    is_alike = is_whole(x) and is_whole(value) and x.stride() == value.stride()
    return bool(is_alike and value.untyped_storage().resizable())


def allocate(
    model: Module, planner: Planner, offers: Mapping[int, Tensor], journal: Journal
) -> set[Hashable]:
    """Return the new memory. By a tensor's id, `offers` has tensors whose memory it may take."""
    routes = _plan(planner)
    empty = [visit for visit in planner.graph.leaves if is_meta(visit.obj)]
    _tie_parameters(planner, empty, journal)
    users: dict[Hashable, list[Any]] = {}
    for visit in empty:
        users.setdefault(_typed_memory(visit.obj), []).append(visit.obj)
    made = set()
    for memory, (visit, route) in routes.items():
        flat = _new_memory(visit, route, offers.get(id(visit.obj)))
        made.add(storage_of(flat))
        for x in users[memory]:
            journal.on_failure(parameters.assign, x, x.data, None)
            journal.on_failure(history.note_early, x, model, None)
            # With this note, the move updates attributes such as `self.device`.
            history.note_early(x, model, history.Form(NOWHERE, MOVER.dtype(x)))
            parameters.assign(x, flat.as_strided(x.shape, x.stride(), x.storage_offset()), None)
    return made


def _typed_memory(x: Tensor) -> Hashable:
    return storage_of(x), x.dtype


def _plan(planner: Planner) -> dict[Hashable, tuple[Visit, Route]]:
    """Refuse what the move would, and return where each meta tensor's memory is to be."""
    trial, plan = Plan(dry=True), Plan(dry=True)
    routes: dict[Hashable, tuple[Visit, Route]] = {}
    for visit in planner.graph.leaves:
        if not is_meta(visit.obj):
            planner.plan_leaves(trial, [visit])
        elif not is_dense(visit.obj):
            problem = (
                f"is an empty {type(visit.obj).__name__}, and load can give memory only to plain "
                "tensors. Load the model before you shard or wrap it, or give it memory with "
                "to_empty and fill it by that package's loader."
            )
            raise visit.blame(LeafError(problem))
        elif _typed_memory(visit.obj) not in routes:
            dev, dtype = planner.target_of(visit)
            is_placed = dev is not None and dev._place != NOWHERE
            request = Request(dev._target if dev and is_placed else Target(HOST), dtype)
            blank, plan.visit = torch.empty(0, dtype=visit.obj.dtype, device="cpu"), visit
            try:
                request = tied_to("torch", DENSE, blank, request)
                plan.add_dense(MOVER, blank, request)
            except LeafError as error:
                raise visit.blame(error)
            routes[_typed_memory(visit.obj)] = visit, plan.route(MOVER, blank, request)
    plan.check()
    return routes


def _tie_parameters(planner: Planner, empty: list[Visit], journal: Journal) -> None:
    """accelerate's `init_empty_weights` makes two parameters of one that is assigned twice."""
    first: dict[Hashable, Any] = {}
    for visit in empty:
        x = visit.obj
        if isinstance(x, torch.nn.Parameter):
            same = first.setdefault((elements_of(x), x.requires_grad), x)
            for branch, position in planner.graph.holders(visit):
                if same is not x and isinstance(branch.kind, InPlace):
                    journal.on_failure(Slot(branch, position).put, x)
                    Slot(branch, position).put(same)


def _new_memory(visit: Visit, route: Route, offer: Any) -> Tensor:
    x, dtype, device = visit.obj, DTYPES[route.result or route.dtype], MOVER.native(route.target)
    if offer is not None and can_take(x, offer):
        if (offer.dtype, offer.device) == (dtype, torch.device(device)):
            return offer.detach()
    count = x.untyped_storage().nbytes() // x.itemsize
    try:
        return torch.empty(count, dtype=dtype, device=device)
    except Exception as error:
        problem = (
            f"needs {count * dtype.itemsize} bytes, which {route.target} could not give "
            f"({summarize(error)}). The model is as it was. Free memory there, or pass a smaller "
            'dtype such as "bfloat16".'
        )
        raise visit.fault(problem, error)


# It changes the model's form before the loading, and returns the offers of `allocate`.
Prepare = Callable[[Journal], Mapping[int, Any]]


def fill(
    model: Module,
    dev: Device,
    load: Callable[[], object],
    values: Iterable[Any],
    progress: transaction.Progress,
    prepare: Prepare | None = None,
) -> None:
    """Call `load`, which gives `model` some of the file's `values`, and move the model."""
    dev = dev.with_options(copy=False)
    files = {storage_of(x) for x in values if is_dense(x) and not x.is_meta}
    with Journal() as journal:
        undo.keep_attributes(model.modules(), journal)
        offers = prepare(journal) if prepare else {}
        planner = Planner(model, Inputs(dev))
        check = partial(_check, _casts(planner) if dev.adaptor.strict else {})
        moves_itself = bool(overrides.find(planner.graph))
        blank = allocate(model, planner, offers, journal)
        del planner
        writes = Writes(model, blank, files, check, journal, progress)
        try:
            _start_counters(model, writes)
            try:
                with writes:
                    load()
            finally:
                if writes.error:
                    raise writes.error
            if writes.blank or not prepare:  # Whoever prepares also copies, and runs no hook.
                _check_result(model, writes)
            late = _write_or_put_off(model, writes, moves_itself)
        finally:
            journal.lost += writes.lost
            writes.release()
        transaction.run(model, Inputs(dev), journal)
        journal.commit()
        try:
            _write_after_the_move(model, late, journal, progress)
        except DeviceError as error:
            error.args = (f"{error}. The model had moved by then, and stays on {dev}.",)
            raise


def _start_counters(model: Module, writes: Writes) -> None:
    """Old files lack a batch norm's counter. torch then keeps the model's, or else starts at 0."""
    for module in model.modules() if writes.blank else ():
        if getattr(module, "track_running_stats", False):
            counter = getattr(module, "num_batches_tracked", None)
            if counter is not None and storage_of(counter) in writes.blank:
                writes.blank.discard(storage_of(counter.zero_()))


def _casts(planner: Planner) -> dict[int, tuple[Visit, str | None]]:
    return {id(v.obj): (v, planner.target_of(v).dtype) for v in planner.graph.leaves}


def _check(casts: dict[int, tuple[Visit, str | None]], name: str, x: Tensor, value: Tensor) -> None:
    """Refuse a value that the model would not hold. Floats may round, unless that is `strict`."""
    if value.is_meta:
        raise DeviceError(f"{quote(name, 200)} was saved from the meta device, with no values.")
    rounds = x.is_complex() or (x.is_floating_point() and not value.is_complex())
    if value.dtype != x.dtype and not rounds:
        if value.is_complex() or not torch.equal(value.to(x.dtype).to(value.dtype), value):
            raise DeviceError(
                f"{quote(name, 200)} is {MOVER.dtype(value)} in the file, with values that the "
                f"model's {MOVER.dtype(x)} lacks."
            )
    if id(x) in casts and x.is_floating_point():
        plan = Plan(strict=True, dry=True)
        plan.visit, asked = casts[id(x)]
        plan.add_dense(MOVER, value, Request(Target(NOWHERE), asked or MOVER.dtype(x)))
        plan.check()


def _check_result(model: Module, writes: Writes) -> None:
    """Refuse what has no values, and copy what a hook has kept of the file."""
    unfilled, copies = [], {}
    for visit in Graph(model).leaves:
        x = visit.obj
        memory: Hashable = storage_of(x)
        if memory in writes.blank or is_meta(x):
            unfilled.append(visit.name().removeprefix("x").lstrip("."))
        elif memory in writes.files and not x.untyped_storage().resizable():
            if memory not in copies:
                copies[memory] = x.untyped_storage().clone()
            free = x.new_empty(0).set_(copies[memory], x.storage_offset(), x.shape, x.stride())
            parameters.assign(x, free, None)
    if unfilled:
        raise DeviceError(
            f"The file gives no values to {listed(unfilled)}, which the model has on the meta "
            "device. Build the model with real weights, or under accelerate's "
            "init_empty_weights(), which gives buffers their values."
        )


def _write_or_put_off(
    model: Module, writes: Writes, moves_itself: bool
) -> list[tuple[str, Any, torch.dtype | None]]:
    """Return the names and values for after the move, each with its dtype if it is written.

    A big model is moved first, since that may fail and its old values can't be kept. But a module
    that moves itself may compute from its weights.
    """
    names = {id(x): name for name, x in named_tensors(model).items()} if writes.pending else {}
    now = moves_itself or writes.can_undo_all()
    late: list[tuple[str, Any, torch.dtype | None]] = []
    for memory, copies in list(writes.pending.items()):
        is_written = now or not all(id(x) in names for _, x, _ in copies)
        for _, x, value in copies:
            if id(x) in names:
                late.append((names[id(x)], value, x.dtype if is_written else None))
        if is_written:
            writes.flush(memory)
    return late


def _write_after_the_move(
    model: Module,
    late: list[tuple[str, Any, torch.dtype | None]],
    journal: Journal,
    progress: transaction.Progress,
) -> None:
    tensors = named_tensors(model) if late else {}
    for name, value, written_as in late:
        x = tensors.get(name)
        # What was rounded to the model's old dtype is written again in the new.
        was_rounded = written_as not in (None, value.dtype) and is_dense(x)
        if not written_as or (was_rounded and _is_widened(x, value, written_as)):
            journal.hold_interrupts()
            journal.lost.append(name)
            copy(x, value, name)
            progress(0 if written_as else value.nbytes)


def _is_widened(x: Tensor, value: Tensor, old: torch.dtype) -> bool:
    return bool(x.is_floating_point() and x.dtype != old and x.shape == value.shape) and (
        x.itemsize >= old.itemsize
    )
