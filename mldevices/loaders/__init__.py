"""Loaders whose batches arrive on a device."""


def __getattr__(name: str) -> object:
    """Pickles of format 1 name the class here. It loads late, to keep a first move quick."""
    if name != "DeviceIterator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mldevices.loaders.iterator import DeviceIterator

    return DeviceIterator
