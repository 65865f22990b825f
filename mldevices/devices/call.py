"""``dev(x)`` and its like: the only calls from this layer to those above it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mldevices

if TYPE_CHECKING:
    import mldevices.dispatch
    from mldevices.loaders.iterator import DeviceIterator as DeviceIterator


def apply(dev: Any, x: object) -> Any:
    return mldevices.dispatch.apply(dev, x)  # The package imports it on first use.


def apply_policy(adaptor: Any, x: object) -> Any:
    return mldevices.dispatch.apply_policy(adaptor, x)


def supports(dev: Any, dtype: object) -> bool:
    from mldevices import queries

    return queries.supports(dev, dtype)


def read_prefix(tree: object) -> Any:
    from mldevices.adaptors.jax.shardings import read

    return read(tree)


def interop() -> Any:
    from mldevices import interop

    return interop
