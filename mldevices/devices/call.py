"""``dev(x)`` and its like: the only calls from this layer to those above it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mldevices.loaders.iterator import DeviceIterator as DeviceIterator


def apply(dev: Any, x: Any) -> Any:
    import mldevices.dispatch

    return mldevices.dispatch.apply(dev, x)


def apply_policy(adaptor: Any, x: Any) -> Any:
    from mldevices import dispatch

    return dispatch.apply_policy(adaptor, x)


def supports(dev: Any, dtype: Any) -> bool:
    from mldevices import queries

    return queries.supports(dev, dtype)


def read_prefix(tree: Any) -> Any:
    from mldevices.adaptors.move import prefixes

    return prefixes.read(tree)


def interop() -> Any:
    from mldevices import interop

    return interop
