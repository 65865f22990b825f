"""Trainers that make a `DataLoader` anew, to give each rank its share.

None of them can be told of another kind of loader. So the functions that take one are wrapped,
to get the plain loader in place of a piped one, and their result is piped again.
"""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FunctionType
from typing import Any

from mldevices.devices.drivers import find
from mldevices.devices.hooks import when_imported, wrap_in_place
from mldevices.errors import DeviceError

# Lightning passes each loader through this private method, to add its sampler.
_LIGHTNING_ENTRY = "_DataConnector._prepare_dataloader"
# The functions to wrap, by module. Each returns its only loader, or one result for each argument.
_ENTRIES = {
    "accelerate.accelerator": ["Accelerator.prepare", "Accelerator.prepare_data_loader"],
    "accelerate.data_loader": ["prepare_data_loader", "skip_first_batches"],
    "lightning.fabric.fabric": ["Fabric.setup_dataloaders"],
    "lightning_fabric.fabric": ["Fabric.setup_dataloaders"],
    "lightning.pytorch.trainer.connectors.data_connector": [_LIGHTNING_ENTRY],
    "pytorch_lightning.trainer.connectors.data_connector": [_LIGHTNING_ENTRY],
}
# The functions that this version of a trainer lacks. Several ranks then refuse a piped loader.
_missing: list[str] = []


class _Piped:
    """A loader with a pipe around it."""

    _iterable: Any

    def _around(self, loader: Iterable[object]) -> object:
        """Return `loader` with the same pipe."""
        raise NotImplementedError


@cache
def teach() -> None:
    for module in _ENTRIES:
        when_imported(module, partial(_wrap_module, module))


def check(loader: object) -> None:
    """Refuse to give every rank all the samples, beside a trainer that could not be taught."""
    torch = sys.modules.get("torch")
    if _missing and torch and isinstance(_bare(loader), torch.utils.data.DataLoader):
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise DeviceError(
                f"mldevices can't find {_missing[0]}, so this version of that trainer can't give "
                "each rank its share of a piped loader. Pipe each batch, or upgrade mldevices."
            )


def must_keep_step(loader: object) -> bool:
    """Return whether it is accelerate's. Run ahead, such a loader ends the epoch too early."""
    return any(c.__module__.partition(".")[0] == "accelerate" for c in type(_bare(loader)).__mro__)


def _bare(x: object) -> object:
    return _bare(x._iterable) if isinstance(x, _Piped) else x


def _piped_like(old: object, loader: Any) -> Any:
    if not isinstance(old, _Piped):
        return loader
    return old if loader is _bare(old) else old._around(_piped_like(old._iterable, loader))


def _wrap_module(module: str) -> None:
    for path in _ENTRIES[module]:
        function = find(module, path)
        if isinstance(function, FunctionType):
            # To set its name would come too late: `accelerator.prepare(loader | dev)` looks it up
            # before the first loader is piped, and transformers has imported others by then.
            wrap_in_place(function, partial(_wrapped, is_method="." in path))
        else:
            _missing.append(f"{module}.{path}")


def _wrapped(function: Callable[..., object], is_method: bool) -> Callable[..., object]:
    def wrapped(*args: object, **kwargs: object) -> object:
        piped = [x for x in (*args, *kwargs.values()) if isinstance(x, _Piped)]
        if not piped:
            return function(*args, **kwargs)
        result = function(*map(_bare, args), **{key: _bare(x) for key, x in kwargs.items()})
        given = args[is_method:]
        if (type(result) is tuple or type(result) is list) and len(result) == len(given) > 1:
            return type(result)(map(_piped_like, given, result))
        return _piped_like(piped[0], result)

    return wrapped
