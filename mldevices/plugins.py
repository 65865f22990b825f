"""What another package needs to add an array library, or a backend with arrays of its own."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from mldevices import extensions
from mldevices.adaptors.walk import registry

__all__ = ["ArrayLibrary", "register"]


class ArrayLibrary(ABC):
    """One class of arrays. The package that defines ``array`` gives ``library=`` its name.

    A dtype is a name such as ``"float32"``. A place is a spec such as ``"cpu"`` or ``"cuda:0"``,
    and one with a new name, such as ``"npu:0"``, adds a backend.
    """

    #: It must have ``shape``, ``__array__``, ``__dlpack__`` or ``__array_namespace__``.
    array: type

    @abstractmethod
    def dtype(self, x: Any) -> str:
        """Return the dtype of ``x``."""

    @abstractmethod
    def place(self, x: Any) -> str:
        """Return where ``x`` is."""

    @abstractmethod
    def holds(self, dtype: str, place: str) -> bool:
        """Return whether an array at ``place`` can have ``dtype``."""

    @abstractmethod
    def export(self, x: Any) -> Any:
        """Return the values of ``x`` as a NumPy array, which may share its memory."""

    @abstractmethod
    def upload(self, host: Any, place: str) -> Any:
        """Return a complete array at ``place``. The NumPy array ``host`` is yours to keep."""

    def places(self) -> Iterable[str]:
        """Return the places that work now, the best first. An error is shown as the reason."""
        return ["cpu"]

    def cast(self, x: Any, dtype: str) -> Any:
        """Return a cast copy of ``x`` where it is, or ``None`` to have it cast on the host."""
        return None

    def synchronize(self, place: str) -> None:
        """Wait for the work that is queued at ``place``."""
        return None

    def memory_info(self, place: str) -> tuple[int | None, int | None]:
        """Return the free and the total bytes at ``place``, with ``None`` for what is unknown."""
        return None, None


def register(library: ArrayLibrary | type[ArrayLibrary]) -> None:
    """Add a library to this process, in place of any earlier one for its package.

    A package can instead name it in the entry-point group ``mldevices.plugins``.
    """
    extensions.add(library)
    registry.forget()
