"""NumPy's private names. Where one is missing, a masked array's move raises a `DeviceError`."""

from typing import Any

from mldevices.devices.drivers import lacking


def _attribute(masked: object, name: str) -> Any:
    try:
        return getattr(masked, name)
    except AttributeError:
        raise lacking("NumPy", f"MaskedArray.{name}", "move a masked array") from None


def fill_value(masked: object) -> Any:
    """Return the fill value that was set, or None.

    The public one stores a default on the array, and that of floats is too big for float16.
    """
    return _attribute(masked, "_fill_value")


def extra_attributes(masked: object) -> dict[str, Any]:
    """Return the attributes of a masked array: the user's, and those of its data's class."""
    own = {name: value for name, value in vars(masked).items() if not name.startswith("_")}
    return {**_attribute(masked, "_optinfo"), **own}
