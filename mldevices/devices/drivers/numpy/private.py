"""NumPy's private names, each with what we do in a version that lacks it."""

from typing import Any


def fill_value(masked: Any) -> Any:
    """Return the fill value that was set, or None. The fallback can't tell it from the default.

    The public one stores a default on the array, and that of floats is too big for float16.
    """
    try:
        return masked._fill_value
    except AttributeError:
        return masked.view().fill_value


def extra_attributes(masked: Any) -> dict[str, Any]:
    """Return the attributes of a masked array: the user's, and those of its data's class."""
    own = {name: value for name, value in vars(masked).items() if not name.startswith("_")}
    return getattr(masked, "_optinfo", {}) | own
