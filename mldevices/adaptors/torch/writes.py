"""Watching what a loader does to a module's tensors, so that a failure can be undone.

A copy from the file into a tensor that has values is put off until the loader has accepted the
file, or until something else uses either tensor. No hook can tell the difference.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from mldevices.adaptors import batches
from mldevices.adaptors.batches import Progress
from mldevices.adaptors.journal import Journal
from mldevices.adaptors.move import move
from mldevices.adaptors.torch import private
from mldevices.adaptors.torch.tensors import MOVER, elements_of, is_dense, named_tensors, storage_of
from mldevices.adaptors.torch.undo import keep_values
from mldevices.adaptors.transfer import host
from mldevices.devices.values import device_at
from mldevices.errors import DeviceError, caused, quote, summarize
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
            x.copy_(value)  # Onto the same elements, this costs nothing.
            return
        # A move stages pageable memory, which is quicker than the driver's own way.
        dev, count = device_at(MOVER.place(x), {}), _IN_TRANSIT // x.itemsize
        for target, piece in zip(host.chunks(x, count), host.chunks(value, count)):
            target.copy_(move(piece.to(x.dtype), dev))
    except Exception as error:
        raise_if_interrupt(error)
        raise caused(f"{quote(name, 200)} could not be filled: {summarize(error)}", error)
