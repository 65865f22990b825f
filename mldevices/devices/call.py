"""``dev(x)``, the one call from this layer to those above it. Its first use binds the real one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mldevices.dispatch import DeviceIterator as DeviceIterator


def apply(dev: Any, x: Any) -> Any:
    from mldevices import dispatch

    globals()["apply"] = dispatch.apply
    return dispatch.apply(dev, x)


def apply_policy(adaptor: Any, x: Any) -> Any:
    from mldevices import dispatch

    return dispatch.apply_policy(adaptor, x)
